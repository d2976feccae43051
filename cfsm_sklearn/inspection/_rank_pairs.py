"""``rank_pairs``."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import numpy as np

from cfsm_sklearn._pipeline.pipeline import IncrementalPipeline
from cfsm_sklearn._typing import Array
from cfsm_sklearn.inspection._subject import Subject, inspecting
from cfsm_sklearn.inspection._tables import Table, counted, new_axes, shown
from cfsm_sklearn.preprocessing import AdditiveFeatures
from cfsm_sklearn.preprocessing._search import Output, search_pairs

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_LINES = 20


def rank_pairs(pipeline: Any) -> RankedPairs:
    """Rank the pairs of columns by how much a surface on each would lower the loss.

    The ranking starts from the curves alone, whatever ``pairs`` the pipeline has now, and each
    pair's score allows for those before it. It reads ``y``, so judge the pairs on other rows.

    Parameters
    ----------
    pipeline : IncrementalPipeline
        A fitted pipeline that holds its rows, and ends in an
        :class:`~cfsm_sklearn.preprocessing.AdditiveFeatures` and a linear model.

    Returns
    -------
    RankedPairs

    Examples
    --------
    >>> import numpy as np
    >>> from cfsm_sklearn import CSVRGRegressor, make_incremental_pipeline
    >>> from cfsm_sklearn.inspection import rank_pairs
    >>> from cfsm_sklearn.preprocessing import AdditiveFeatures
    >>> X = np.random.default_rng(0).normal(size=(300, 4))
    >>> model = make_incremental_pipeline(AdditiveFeatures(), CSVRGRegressor(C=1))
    >>> rank_pairs(model.fit(X, X[:, 0] + X[:, 1] * X[:, 3])).pairs[0]
    ('x1', 'x3')
    """
    steps = pipeline.steps if isinstance(pipeline, IncrementalPipeline) else []
    if len(steps) < 2 or not isinstance(steps[-2][1], AdditiveFeatures):
        raise TypeError(
            "rank_pairs takes an IncrementalPipeline whose last transformer is an "
            "AdditiveFeatures, as from make_incremental_pipeline(AdditiveFeatures(), model)."
        )
    name, step = steps[-2]
    if step.pairs is not None:
        pipeline = copy.deepcopy(pipeline).set_params(**{f"{name}__pairs": None}).refit()
    with inspecting(pipeline, "rank_pairs", reads_labels=False) as subject:
        X, outputs = pipeline.held_rows().X, _differentiate(subject)
        *others, step = (one for _, one in pipeline.steps[:-1] if one not in (None, "passthrough"))
    for other in others:
        X = other.transform(X)
    scores = search_pairs(step._read(step._convert(X, reset=False)), step._columns, outputs)
    return RankedPairs(list(scores), np.array(list(scores.values())))


def _differentiate(subject: Subject) -> list[Output]:
    """Return the loss's derivatives in each output, with 0 for a row that has no weight."""
    outputs, serials = [], subject.serials
    for objective, w in subject.objectives():
        loss, total = objective.loss, objective.total_weight
        gradient, curvature = np.zeros((2, loss.n_outputs, len(serials)))
        for terms in objective.blocks():
            residual, hessian = terms.derivatives(loss, w)
            places = serials.searchsorted(terms.serial)
            gradient[:, places] = residual * terms.weight
            curvature[:, places] = loss.diagonal(hessian) * terms.weight
        # Each class's step is taken on its own, and together they count one direction too many.
        share = (1 - loss.is_shift_invariant / loss.n_outputs) / total
        outputs += [
            Output(
                gradient=first,
                curvature=second,
                ridge=(objective.penalty.l2 or 1 / total) * total,
                dispersion=first @ first / max(second.sum(), 1e-300),
                share=share,
            )
            for first, second in zip(gradient, curvature, strict=True)
        ]
    return outputs


class RankedPairs(Table):
    """The result of :func:`rank_pairs`.

    Attributes
    ----------
    pairs : list of (str, str)
        Every pair of columns, best first, in the form that ``AdditiveFeatures`` takes.
    scores : ndarray
        The fall in the mean loss that each would bring, beyond what noise would give. A pair
        whose score is not above 0 is of no use.

    Examples
    --------
    >>> model.set_params(additivefeatures__pairs=rank_pairs(model).pairs[:20])  # doctest: +SKIP
    """

    def __init__(self, pairs: list[tuple[str, str]], scores: Array) -> None:
        self.pairs, self.scores = pairs, scores
        first, second = np.array(pairs, object).reshape(-1, 2).T
        self._index, self._columns = {"first": first, "second": second}, {"score": scores}

    def plot(self) -> Figure:
        """Draw the scores of the best pairs."""
        names = [" × ".join(map(shown, pair)) for pair in self.pairs[:MAX_LINES]]
        axes = new_axes(1.4 + 0.22 * len(names), 5 + 0.08 * max(map(len, names), default=0))
        axes.barh(range(len(names)), self.scores[:MAX_LINES])
        axes.set_yticks(range(len(names)), names, parse_math=False)
        axes.set(xlabel="fall in the mean loss")
        axes.invert_yaxis()
        return axes.figure

    def _summary(self) -> tuple[str, Array, list[str]]:
        count, notes = len(self.pairs), []
        if count > MAX_LINES:
            notes.append(f"And {count - MAX_LINES:,} more: see to_frame().")
        title = f"{counted(count, 'pair')}, by the fall in the mean loss that a surface would bring"
        return title, np.arange(min(count, MAX_LINES)), notes
