"""The estimator under inspection: its objective, and its rows as the user knows them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import softmax

from cfsm_sklearn._data.blocks import is_lazy
from cfsm_sklearn._data.classes import coefficients_of
from cfsm_sklearn._data.ids import kinds_by_name
from cfsm_sklearn._data.inputs import check_length, check_magnitude, has_no_rows
from cfsm_sklearn._data.label_sets import LabelSets
from cfsm_sklearn._data.targets import Labels
from cfsm_sklearn._estimators.holder import RowHolder
from cfsm_sklearn._family import INDICATOR_SQUARES
from cfsm_sklearn._linear.objective import LinearObjective
from cfsm_sklearn._linear_model.model import LinearModel
from cfsm_sklearn._pipeline.pipeline import IncrementalPipeline
from cfsm_sklearn._pipeline.raw.held import read_raw
from cfsm_sklearn._rows import Batch
from cfsm_sklearn._rows.ids import id_field
from cfsm_sklearn._training import lazy
from cfsm_sklearn._training.held import ids_of
from cfsm_sklearn._training.turns import lock_of
from cfsm_sklearn._typing import Array, Table
from cfsm_sklearn.inspection._supervision import find_supervised_step


class Subject:
    def __init__(
        self,
        last: RowHolder,
        names: Array | None,
        transform: Callable[[Any], Any],
        caller: str,
        reads_labels: bool,
    ) -> None:
        self.state, self._transform, self._caller = last._get_fitted(), transform, caller
        model, self.problem = last._current(self.state)
        if not isinstance(model, LinearModel):
            raise ValueError(
                f"{caller} is for the linear model, and this estimator has a module or a "
                "criterion. To inspect a network's features, fit a linear model on its embeddings."
            )
        is_unusual = (
            isinstance(self.problem.targets, LabelSets) or model.family == INDICATOR_SQUARES
        )
        if reads_labels and is_unusual:
            raise ValueError(
                f"{caller} takes a classifier only with loss='log_loss' and one label a row. "
                "Inspect a classifier for one label, or a CSVRGRegressor on targets of -1 and 1."
            )
        self.model, self.targets, self.rows = model, self.problem.targets, self.problem.rows
        self.labels = self.targets if isinstance(self.targets, Labels) else None
        #: Whether the penalty keeps its weight against the sum of the losses, and not their mean.
        self.has_C = last.C is not None
        self.has_decay = last.half_life is not None
        self.is_balanced = isinstance(getattr(last, "class_weight", None), str)
        self.gap = last._proven_gap(model, self.problem)
        assert model.features is not None
        names = model.features.names if names is None else names
        self._names, self._width = names, model.features.width

    @cached_property
    def supervised_step(self) -> str | None:
        """The name of a pipeline's step that learns from ``y``, if there is one."""
        if (rows := read_raw(self.state)) is None:  # a last step passed on its own has them too
            return None
        return find_supervised_step(self.state.front.steps, lambda: rows.all().to_input())

    def refuse_supervised_steps(self, instead: str) -> None:
        if self.supervised_step is not None:
            raise ValueError(
                f"{self._caller} keeps the transformers as they are, and {self.supervised_step} "
                f"has learnt from the y of every row, so the losses would be too low. {instead}"
            )

    @property
    def has_class_weights(self) -> bool:
        by_class = self.problem.class_weight
        return by_class is not None and bool(np.ptp(by_class[list(self.model.active)]))

    @property
    def has_unit_weights(self) -> bool:
        weights = self.weight[self.weight > 0] * self.problem.weight_scale
        return bool((weights == 1).all())

    @property
    def feature_names(self) -> list[str]:
        if self._names is None:
            return [f"x{column}" for column in range(self._width)]
        return list(map(str, self._names))

    def objectives(self) -> list[tuple[LinearObjective, Array]]:
        """One for a classifier, or one for each target, with its weights."""
        if not (parts := self.model.objectives(self.problem, separately=True)):
            raise ValueError(
                f"{self._caller} has nothing to work on: the rows that have weight are all of one "
                "class, or there are none."
            )
        return parts

    @cached_property
    def y(self) -> Array:
        """Class codes, or a column for each target."""
        return self.rows.values("y")

    @cached_property
    def serials(self) -> Array:
        return self.rows.values("serial")

    @cached_property
    def weight(self) -> Array:
        weight, by_class = self.rows.values("weight"), self.problem.class_weight
        return weight if by_class is None else weight * by_class[self.y]

    def ids(self) -> dict[str, Array]:
        """Each column of ids, under the name that a table gives it."""
        ids = ids_of(self.state, self.rows)
        return {} if ids is None else ids if isinstance(ids, dict) else {"sample_id": ids}

    def has_repeated_ids(self) -> bool:
        kinds = kinds_by_name(self.state.id_kind)
        groups = (self.groups(name or True) for name in kinds)
        return any(one is not None and one.max() + 1 < len(one) for one in groups)

    def groups(self, by: Any) -> Array | None:
        """A number for each row, which those of one id share. A row with no id has its own."""
        if by is None or by is False:
            return None
        names = list(kinds_by_name(self.state.id_kind))
        if not names:
            raise ValueError(f"by={by!r} needs ids, and no row was added with sample_ids.")
        if by is True and len(names) == 1:
            by = names[0]
        elif not isinstance(by, str) or by not in names:
            wanted = "True, since these ids have no name" if names == [None] else f"one of {names}"
            raise ValueError(f"by must be {wanted}. Got {by!r}.")
        ids = self.rows.values(id_field(by))
        if ids.dtype != object:
            return np.unique(ids, return_inverse=True)[1]
        numbers: dict[Any, int] = {}
        keys = (object() if one is None else one for one in ids)
        return np.fromiter((numbers.setdefault(key, len(numbers)) for key in keys), np.intp)

    def predictions(self, scores: Array, is_last: Array) -> Array:
        """From the linear predictor. ``is_last`` marks rows whose class would leave with them."""
        if self.labels is None:
            return self.targets.decode(self.model.family.mean(scores.T))
        by_class, inactive = coefficients_of(
            scores, scores.shape[1], self.model.active, self.labels
        )
        by_class = by_class + inactive[:, None]
        own = (self.labels.order[:, None] == self.y[is_last]).argmax(axis=0)
        by_class[own, np.flatnonzero(is_last)] = -np.inf
        return softmax(by_class, axis=0).T

    def check_features(self, X: Any) -> Table:
        """Put rows that are not held through the transformers, and in the store's form."""
        if is_lazy(X):
            X = lazy.compute_together(X, (None, None, None, None))[0]
        if has_no_rows(X):
            raise ValueError(f"X has no rows, and {self._caller} needs at least one.")
        x = self.model.check_rows(self._transform(X), self._caller, predicting=True)[1]
        check_magnitude(x, "X")
        return x

    def other_rows(self, X: Any, y: Any) -> Batch:
        """Rows that are not held, in the store's form."""
        if is_lazy(X):
            X, (y, *_) = lazy.compute_together(X, (y, None, None, None))
        x = self.check_features(X)
        codes = self.targets.encode(y)
        check_length(codes, x.shape[0], "y")
        if self.labels is None:
            self.model.family.check_targets(codes)
        elif len(unknown := np.flatnonzero(~np.isin(codes, self.model.active))):
            raise ValueError(
                f"Row {unknown[0]} of y has a label that no held row of positive weight has, so "
                "its loss is infinite. Leave such rows out."
            )
        return Batch(x, codes, np.ones(len(codes)), np.arange(len(codes)))


@contextmanager
def inspecting(estimator: Any, caller: str, reads_labels: bool = True) -> Iterator[Subject]:
    """No training call comes in between. Without ``reads_labels``, any classifier will do."""
    if not isinstance(estimator, RowHolder | IncrementalPipeline):
        raise TypeError(
            f"{caller} takes a CSVRGClassifier, a CSVRGRegressor or an IncrementalPipeline, not a "
            f"{type(estimator).__name__}. For a plain Pipeline, fit IncrementalPipeline(its.steps)."
        )
    with lock_of(estimator):
        is_plain = isinstance(estimator, RowHolder)
        last, names, transform = (
            (estimator, None, lambda X: X) if is_plain else estimator._inspected()
        )
        with last._reading(), np.errstate(all="ignore"):
            yield Subject(last, names, transform, caller, reads_labels)
