"""What ``audit_removal`` returns."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from cfsm_sklearn._extras import require

if TYPE_CHECKING:
    from matplotlib.figure import Figure

REFERENCE, SECOND_SEED = "retrained", "retrained, second seed"


class Line(NamedTuple):
    """One model's figures, in points."""

    removed: float
    kept: float
    test: float
    membership_auc: float
    agreement_removed: float
    agreement_test: float
    attack_auc: float = math.nan

    def gap(self, other: Line) -> float:
        return float(np.abs(np.subtract(self[:4], other[:4])).mean())


class Allowed(NamedTuple):
    """The most that chance is taken to explain in each figure, in points."""

    removed: float
    membership_auc: float
    attack_auc: float


class RemovalAudit:
    """What :func:`audit_removal` returns, and the only way to make one. It prints as a table.

    Attributes
    ----------
    forgot : bool
        Whether the removed rows' score and the membership AUC are within the noise of retraining's,
        and the per-row attack does no better than on a retrained model. It is never true while
        the removed rows are still held.
    test_change : float
        The score on the test rows less the retrained model's, in points.
    mean_gap : float
        The mean absolute difference from the retrained model, in points, over the scores on the
        removed, kept and test rows, and the membership AUC.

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

    def __init__(
        self, lines: dict[str, Line], score: str, allowed: Allowed, are_held: bool
    ) -> None:
        self._allowed, self._are_held = tuple(allowed), are_held
        self._lines, self._score = {name: tuple(line) for name, line in lines.items()}, score
        self.mean_gap = lines["estimator"].gap(lines[REFERENCE])

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Format 1 has one tolerance for all three figures."""
        self._allowed = state.get("_allowed") or (state["tolerance"],) * 3
        self._are_held = state.get("_are_held", False)
        self._lines, self._score = state["_lines"], state["_score"]
        self.mean_gap = state["mean_gap"]

    @property
    def forgot(self) -> bool:
        return bool(self._table()["estimator"]["forgot"])

    @property
    def test_change(self) -> float:
        return self._table()["estimator"]["test_change"]

    def to_frame(self) -> Any:
        """A pandas frame of floats with one line a model. ``forgot`` is 1 or 0."""
        frame = require("pandas").DataFrame.from_dict(self._table(), orient="index")
        return frame.astype(float).rename_axis("model")

    def plot(self) -> Figure:
        """Each model's three scores and two AUCs, with the retrained model's as a line.

        A grey band shows what ``forgot`` allows.
        """
        figure, panels = require("matplotlib.pyplot").subplots(
            1, 5, sharey=True, figsize=(12, 2.7), layout="constrained"
        )
        titles = {rows: f"{self._score}, {rows} rows" for rows in Line._fields[:3]}
        titles |= {"membership_auc": "membership AUC", "attack_auc": "per-row attack's AUC"}
        table, bands = self._table(), self._bands()
        for axes, (column, title) in zip(panels, titles.items(), strict=True):
            values = [line[column] for line in table.values()]
            if column in bands:
                axes.axvspan(*bands[column], color="0.9")
            axes.axvline(table[REFERENCE][column], color="grey", linestyle=":")
            axes.scatter(values, list(table), c=[f"C{i}" for i in range(len(values))])
            axes.set(title=title, xlabel="points")
            axes.margins(x=0.15)
        panels[0].set_ylim(len(table) - 0.5, -0.5)
        figure.suptitle(f"forgot: {self.forgot}, test_change: {self.test_change:+.1f}")
        return figure

    def __repr__(self) -> str:
        table = self._table()
        header = ["", *table[REFERENCE]]
        cells = [
            [name, *(str(v) if isinstance(v, bool) else f"{v:.1f}" for v in line.values())]
            for name, line in table.items()
        ]
        first, *widths = (max(map(len, column)) for column in zip(header, *cells, strict=True))
        lines = [
            "  ".join([name.ljust(first), *map(str.rjust, rest, widths)])
            for name, *rest in [header, *cells]
        ]
        bands = (f"{k} from {low:.1f} to {high:.1f}" for k, (low, high) in self._bands().items())
        reason = f"chance explains {', '.join(bands)}"
        if self._are_held:
            reason = "removed rows are still held"
        verdict = f"{'Forgot' if self.forgot else 'Did not forget'}: {reason}."
        title = f"In points. Scores are {self._score}, and agreement is with the retrained model."
        return "\n".join([title, *lines, verdict])

    def _bands(self) -> dict[str, tuple[float, float]]:
        """The range of each figure in which a model counts as having forgotten."""
        first, second = (Line(*self._lines[name]) for name in (REFERENCE, SECOND_SEED))
        allowed, bands = Allowed(*self._allowed), {}
        for name, margin in allowed._asdict().items():
            ours, theirs = getattr(first, name), getattr(second, name)
            margin = max(margin, abs(ours - theirs))
            bands[name] = (ours - margin - 1e-9, ours + margin + 1e-9)
        # Removed rows of a kind of their own may stand out under a retrained model too.
        typical = min(first.attack_auc, second.attack_auc)
        bands["attack_auc"] = 50, max(typical + allowed.attack_auc, first[-1], second[-1])
        lowest = {"removed": 0 if self._score == "accuracy" else -math.inf}
        return {k: (max(a, lowest.get(k, 0)), min(b, 100 + 1e-9)) for k, (a, b) in bands.items()}

    def _table(self) -> dict[str, dict[str, float]]:
        lines, bands = {name: Line(*values) for name, values in self._lines.items()}, self._bands()
        table = {}
        for name, line in lines.items():
            figures = line._asdict()
            outside = [figures[k] < low or figures[k] > high for k, (low, high) in bands.items()]
            table[name] = {
                **{column: figures[column] for column in Line._fields[:-1]},
                "mean_gap": line.gap(lines[REFERENCE]),
                "attack_auc": line.attack_auc,
                "test_change": line.test - lines[REFERENCE].test,
                "forgot": not any(outside) and not self._are_held,
            }
        return table
