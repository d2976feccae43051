"""All that a pipeline has learnt besides its steps, as one record that is replaced whole."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
from sklearn.base import BaseEstimator

from cfsm_sklearn._estimators.base import CSVRGEstimator
from cfsm_sklearn._estimators.last_step import LastStep, Mark
from cfsm_sklearn._pipeline.following.tree import Chain, followers_of
from cfsm_sklearn._pipeline.raw.form import Form
from cfsm_sklearn._pipeline.raw.serving import Conformer
from cfsm_sklearn._pipeline.raw.store import RawRows
from cfsm_sklearn._typing import Plain

Steps: TypeAlias = list[tuple[str, Any]]
_NESTED = ("steps", "transformers", "transformers_", "transformer_list")


@dataclass(frozen=True)
class Followers:
    """Those of some fitted transformers. They are made when first needed, so a load needs none."""

    steps: Steps
    _chain: Chain | None = None
    _saved: list[Plain | None] | None = None
    #: The largest share by which a scaler's variance is off.
    lag: float = 0.0
    _attributes: list[Any] = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "_attributes", list(_attributes_of(self.steps)))

    @classmethod
    def of(cls, chain: Chain, lag: float) -> Followers:
        return cls(chain.step.steps, chain, None, lag)

    def chain(self) -> Chain:
        return self._chain or followers_of(self.steps, self._saved)

    def summaries(self) -> list[Plain | None] | None:
        return self._chain.summaries() if self._chain else self._saved

    def follow(self, steps: Steps) -> bool:
        """Whether these are the very transformers, and nobody has set or fitted one since."""
        return list(map(id, _attributes_of(steps))) == list(map(id, self._attributes))


def _attributes_of(steps: Iterable[tuple[Any, ...]]) -> Iterator[Any]:
    """The steps and their parameters, and all that scikit-learn's own have learnt.

    Others may change the rest in ``transform``.
    """
    for _, step, *_ in steps:
        yield step
        is_known = type(step).__module__.startswith("sklearn.")
        if not (is_known or isinstance(step, BaseEstimator)):
            continue
        params = () if is_known else step.get_params(deep=False)
        for name, value in vars(step).items():
            if not (name[0] != "_" if is_known else name in params):
                continue
            if is_known and name in _NESTED:
                yield from _attributes_of(value)
            elif isinstance(value, BaseEstimator):
                yield from _attributes_of([(name, value)])
            else:
                yield value


@dataclass(frozen=True)
class Held:
    #: That of the rows that the transformers take.
    form: Form | None
    #: None in a copy that only predicts, or once they no longer go with the last step's rows.
    rows: RawRows | None
    #: The last step's state that ``rows`` go with.
    mark: Mark | None
    #: How many rows there were at the last fit, or 0 if the steps have to be fitted again.
    n_fitted: int
    #: How many have come and gone since.
    n_added: int = 0
    n_removed: int = 0
    #: Set while the transformers are fitted to the very rows held.
    followers: Followers | None = None
    #: The estimator that has the rows, if it may not be the last step.
    holder: CSVRGEstimator | None = None
    #: The fitted steps, if ``set_params`` has since replaced them.
    serving: Steps | None = None
    #: What keeps the transformers from being fitted.
    why: str | None = None

    @cached_property
    def conformer(self) -> Conformer:
        return Conformer(self.form)

    def in_step_with(self, last: LastStep) -> Held:
        """Without the raw rows that were removed from the last step behind the pipeline's back."""
        if self.rows is None or self.mark is None or last.is_at(self.mark):
            return self
        if (serials := last.serials_since(self.mark)) is None:
            return replace(self, rows=None, mark=None, followers=None)
        gone = np.setdiff1d(self.rows.serials(), serials, assume_unique=True)
        rows = self.rows.without(gone).pruned(self.rows.at(gone))
        counts = {"n_removed": self.n_removed + len(gone), "mark": last.mark()}
        return replace(self, form=rows.form, rows=rows, followers=None, **counts)  # type: ignore[arg-type]

    def raw_rows(self) -> RawRows:
        if self.rows is None:
            raise ValueError(
                "This pipeline has no raw rows: it came from without_data(), or its last step was "
                "trained directly. Use the original, or call fit to start afresh."
            )
        return self.rows


def is_step(step: Any) -> bool:
    return step is not None and not isinstance(step, str)
