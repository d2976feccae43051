"""What ``audit_removal`` returns."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cfsm_sklearn._extras import require

if TYPE_CHECKING:
    from matplotlib.figure import Figure

REFERENCE, SECOND_SEED = "retrained", "retrained, second seed"
#: Under a tolerance of more points than this, a pass says next to nothing.
TOO_WIDE = 10


class Line(NamedTuple):
    """One model's figures, in points."""

    removed: float
    kept: float
    test: float
    membership_auc: float
    agreement_removed: float
    agreement_test: float

    def gap(self, other: Line) -> float:
        return float(np.abs(np.subtract(self[:4], other[:4])).mean())


class RemovalAudit:
    """What :func:`audit_removal` returns, and the only way to make one. It prints as a table.

    Attributes
    ----------
    mean_gap : float
        The mean absolute difference from the retrained model, in points, over the scores on the
        removed, kept and test rows, and the membership AUC.
    noise : float
        The same for the second seed.
    tolerance : float
        The most that chance is taken to explain.
    passed : bool
        Whether ``mean_gap`` is within ``tolerance``, and that is 10 points at most.

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> from cfsm_sklearn import CSVRGClassifier
    >>> from cfsm_sklearn.forgetting import audit_removal
    >>> X, y = load_iris(return_X_y=True)
    >>> model = CSVRGClassifier().fit(X[::2], y[::2]).partial_unfit(X[::10], y[::10])
    >>> audit_removal(model, X[::10], y[::10], X[1::2], y[1::2]).to_frame().index.tolist()
    ['estimator', 'retrained', 'retrained, second seed']
    """

    def __init__(self, lines: dict[str, Line], score: str, tolerance: float) -> None:
        self._lines, self._score = {name: tuple(line) for name, line in lines.items()}, score
        self.mean_gap = lines["estimator"].gap(lines[REFERENCE])
        self.noise = lines[SECOND_SEED].gap(lines[REFERENCE])
        self.tolerance = tolerance
        self.passed = self.mean_gap <= tolerance <= TOO_WIDE

    def to_frame(self) -> Any:
        """A pandas frame with one line a model."""
        frame = require("pandas").DataFrame.from_dict(self._table(), orient="index")
        return frame.rename_axis("model")

    def plot(self) -> Figure:
        """Each model's three scores and membership AUC, with the retrained model's as a line."""
        figure, panels = require("matplotlib.pyplot").subplots(
            1, 4, sharey=True, figsize=(10, 2.4), layout="constrained"
        )
        titles = [f"{self._score}, {rows} rows" for rows in Line._fields[:3]] + ["membership AUC"]
        columns = zip(*self._lines.values(), strict=True)
        for axes, title, values, reference in zip(
            panels, titles, columns, self._lines[REFERENCE], strict=False
        ):
            axes.axvline(reference, color="grey", linestyle=":")
            axes.scatter(values, list(self._lines), c=[f"C{i}" for i in range(len(values))])
            axes.set(title=title, xlabel="points", xlim=(min(values) - 2, max(values) + 2))
        panels[0].set_ylim(len(self._lines) - 0.5, -0.5)
        return figure

    def __repr__(self) -> str:
        table = self._table()
        header = ["", *table[REFERENCE]]
        cells = [[name, *(f"{v:.1f}" for v in line.values())] for name, line in table.items()]
        first, *widths = (max(map(len, column)) for column in zip(header, *cells, strict=True))
        lines = [
            "  ".join([name.ljust(first), *map(str.rjust, rest, widths)])
            for name, *rest in [header, *cells]
        ]
        verdict = "Passed: within" if self.passed else "Flagged: above"
        if not self.passed and self.mean_gap <= self.tolerance:
            verdict = "Inconclusive, since the retrained models differ so much: within"
        return "\n".join(
            [
                f"In points. Scores are {self._score}, and agreement is with the retrained model.",
                *lines,
                f"{verdict} the {self.tolerance:.2f} points allowed for chance, with a mean gap of "
                f"{self.mean_gap:.2f}.",
            ]
        )

    def _table(self) -> dict[str, dict[str, float]]:
        lines = {name: Line(*values) for name, values in self._lines.items()}
        return {k: {**v._asdict(), "mean_gap": v.gap(lines[REFERENCE])} for k, v in lines.items()}
