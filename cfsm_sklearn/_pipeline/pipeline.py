"""``IncrementalPipeline``: its part of the call path, which reads raw rows and makes features."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Literal, Self

from sklearn.base import clone, is_classifier
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.utils import Bunch
from sklearn.utils.metadata_routing import MethodMapping

from cfsm_sklearn._data.blocks import is_lazy
from cfsm_sklearn._estimators.base import CSVRGEstimator
from cfsm_sklearn._estimators.params import NONE, POSITIVE, check_params, one_of
from cfsm_sklearn._pipeline import routing
from cfsm_sklearn._pipeline.raw import form, reading
from cfsm_sklearn._pipeline.raw.alike import read_alike
from cfsm_sklearn._pipeline.raw.held import RawRows, read_raw
from cfsm_sklearn._pipeline.raw.search import find_raw
from cfsm_sklearn._pipeline.serving import ServingPipeline
from cfsm_sklearn._pipeline.steps import clone_steps
from cfsm_sklearn._pipeline.update import Update
from cfsm_sklearn._training import held
from cfsm_sklearn._training.calls import Result
from cfsm_sklearn._training.commits import Assignment
from cfsm_sklearn._training.lazy import compute_together
from cfsm_sklearn._training.plans import Plan
from cfsm_sklearn._training.removal import Removal
from cfsm_sklearn._training.state import Fitted
from cfsm_sklearn._training.trainable import Trainable
from cfsm_sklearn._training.turns import lock_of, lock_to_train
from cfsm_sklearn._typing import Array

#: The router knows the last step by its name for ``fit``, and by this one for ``partial_fit``.
_LAST = "last step"
_RULES = {"refit_fraction": one_of("auto") | NONE | POSITIVE}


class IncrementalPipeline(ServingPipeline, Trainable):
    """A ``Pipeline`` that adds and removes raw rows.

    After every call, each transformer is what a fresh fit on the rows held would give, and a linear
    model predicts as a fresh fit would. Encoders, scalers, imputers and vectorizers follow the rows
    that change, so a category or a word comes with its first row and goes with its last. Any other
    transformer is fitted again.

    A call may replace any step, so look them up in ``named_steps`` after it.

    Parameters
    ----------
    steps : list of (str, estimator)
        Any transformers, and then a ``CSVRGClassifier`` or ``CSVRGRegressor``.
    refit_fraction : "auto", float or None, default="auto"
        "auto" is as above. With a number, the transformers stay fixed until the rows added, or
        those removed, reach that share of the rows held at the last fit, or until they refuse a
        batch. With None, they stay fixed until :meth:`refit`. Fixed transformers keep what they
        learnt from removed rows.
    transform_input : None
        Must be None, since the last step takes no argument that could be transformed.
    memory, verbose
        As in ``Pipeline``. They apply when every step is fitted from the start.

    Attributes
    ----------
    n_samples_, sample_ids_, history_, gap_bound_
        Those of the last step.

    Examples
    --------
    >>> from sklearn.feature_extraction.text import TfidfVectorizer
    >>> from cfsm_sklearn import CSVRGClassifier, make_incremental_pipeline
    >>> model = make_incremental_pipeline(TfidfVectorizer(), CSVRGClassifier())
    >>> model = model.partial_fit(["good film", "bad film", "bad secret"], [1, 0, 0])
    >>> model = model.partial_unfit(["bad secret"], [0])
    >>> sorted(model[0].vocabulary_), model.predict(["so good"]).tolist()
    (['bad', 'film', 'good'], [1])
    """

    def __init__(
        self,
        steps: list[tuple[str, Any]],
        *,
        refit_fraction: Literal["auto"] | float | None = "auto",
        transform_input: list[str] | None = None,
        memory: Any = None,
        verbose: bool = False,
    ) -> None:
        super().__init__(steps, transform_input=transform_input, memory=memory, verbose=verbose)
        self.refit_fraction = refit_fraction

    def fit(self, X: Any, y: Any = None, **params: Any) -> Self:
        """Drop all rows and state, and fit every step on these rows.

        ``params`` are ``sample_weight``, ``classes``, ``sample_ids`` and ``timestamps``, with or
        without the last step's name and two underscores in front. Under metadata routing, they may
        also be what a transformer has requested, with one value a row.
        """
        return self._add("fit", X, routing.share_out(self.steps, "fit", y, params))

    def partial_fit(
        self,
        X: Any,
        y: Any = None,
        classes: Any = None,
        sample_weight: Any = None,
        *,
        sample_ids: Any = None,
        timestamps: Any = None,
        if_held: Literal["add", "skip", "replace"] = "add",
        **params: Any,
    ) -> Self:
        """Add raw rows. The arguments are those of the last step's ``partial_fit``."""
        given = {"classes": classes, "sample_weight": sample_weight, "sample_ids": sample_ids}
        given |= {"timestamps": timestamps, "if_held": if_held}
        shared = routing.share_out(self.steps, "partial_fit", y, given | params)
        return self._add("partial_fit", X, shared)

    def partial_unfit(
        self,
        X: Any = None,
        y: Any = None,
        *,
        sample_ids: Any = None,
        before: Any = None,
        missing: Literal["raise", "ignore"] = "raise",
    ) -> Self:
        """Remove rows by raw value, id or time, as the last step's ``partial_unfit`` does."""
        return self._remove(X, y, sample_ids, before, missing)

    def refit(self) -> Self:
        """Fit every step afresh on the rows now held, under today's parameters."""
        return self._refit()

    def held_rows(self, sample_ids: Any = None) -> Bunch:
        """Copies of the rows held, as from the last step's ``held_rows``, with ``X`` raw."""
        with lock_of(self):
            rows = self._get_raw_rows()
            with self._holder._reading() as state:
                slots = held.slots_with(state, sample_ids)
                raw = rows.all() if slots is None else rows.take(slots)
                return held.as_bunch(state, slots, raw.native())

    def get_metadata_routing(self) -> Any:
        mapping = MethodMapping().add(caller="partial_fit", callee="partial_fit")
        return (
            super().get_metadata_routing().add(method_mapping=mapping, **{_LAST: self.steps[-1][1]})
        )

    @contextmanager
    def _take_turn(self) -> Iterator[None]:
        with lock_to_train(self), lock_of(self._holder):
            yield

    def _begin(self, method: str) -> tuple[Any, Fitted | None]:
        last, holder = self._check_params(), self._trained
        if method == "fit":
            return last, None
        if holder is None and last._state is not None:
            raise ValueError(
                "The last step was fitted outside the pipeline. Call fit, or clone it."
            )
        if holder is None:
            return last, None
        self._get_raw_rows()
        return last, holder._settle(may_change_kind=method == "refit" or holder is not last)

    def _read(
        self, state: Fitted, X: Any, y: Any, metadata: Mapping[str, Any]
    ) -> tuple[Fitted, form.Raw]:
        if state.front is None:
            reading.check_texts(X, self.steps[0][1])
            # The labels of a multi-label frame must be kept only where they leave with their rows.
            has_labels = is_classifier(self) and len(getattr(y, "columns", ())) > 1
            raw = reading.encode(X, metadata, None if has_labels else y)
        else:
            known = state.front.form
            alike = None if metadata else read_alike(known, X)
            raw = alike or reading.conform(known, X, metadata, self.steps[0][1])
        if not raw.size:
            raise ValueError("X has 0 samples, and at least 1 is required.")
        return state, raw

    def _find(self, state: Fitted, X: Any, y: Any, ids: Any, missing: str) -> Removal:
        if is_lazy(X):
            X, (y, _, ids, _) = compute_together(X, (y, None, ids, None))
        return find_raw(state, X, y, ids, missing)

    def _update(self, state: Fitted, plan: Plan, rows: form.Raw | None) -> Result:
        return Result(None) if plan.empties else Update(self, state, plan, rows).run()

    def _assign(self, method: str, attributes: dict[str, Any]) -> list[Assignment]:
        state, (name, last) = attributes["_state"], self.steps[-1]
        if state is None or state.front.why:
            steps = clone_steps(self.steps)
            holder = steps[-1][1] if state is None else type(last)()
        else:  # the user's own instance is never fitted
            holder = last if last is self._trained and method != "fit" else clone(last)
            steps = [*state.front.steps, (name, holder)]
        trained = None if state is None else holder
        return [(holder, attributes), (self, {"steps": steps, "_trained": trained})]

    def _rows_held(self) -> tuple[Any, Array]:
        """Return the raw ``X`` and ``y`` of the rows that have weight."""
        with lock_of(self):
            rows, bunch = self._get_raw_rows(), self.held_rows()
        weighs = bunch.sample_weight.nonzero()[0]
        return rows.all().take(weighs).to_input(), bunch.y[weighs]

    def _count_held(self, X: Any, y: Any, sample_ids: Any = None) -> int:
        with lock_of(self), self._holder._reading() as state:
            self._get_raw_rows()
            return len(self._find(state, X, y, sample_ids, "ignore").slots)

    def _retrain(self, **params: Any) -> Self:
        """Refit a copy on the rows held, with these parameters for its last step."""
        with lock_of(self):
            twin = self._copy_with(steps=clone_steps(self.steps))
            twin.steps[-1][1].set_params(**params)
            return twin.refit()

    def _check_params(self) -> CSVRGEstimator:
        """Return the last step."""
        if self.refit_fraction != "auto":
            check_params(self, _RULES)
        if self.transform_input is not None:
            raise ValueError(
                "transform_input must be None. It transforms arguments such as a validation set, "
                "and the last step takes none. Transform them with model[:-1].transform instead."
            )
        front, last = self._front, self.steps[-1][1]
        if front is None or front.steps != self.steps[:-1]:
            self._validate_steps()
        if not isinstance(last, CSVRGEstimator):
            raise ValueError(
                "The last step must be a CSVRGClassifier or CSVRGRegressor, got "
                f"{type(last).__name__}. {_advise(last)}"
            )
        last._check_params()
        if last.storage is not None:
            raise ValueError(
                "A refit needs every raw row in one process, so the last step cannot have a "
                "storage. Fit the transformers once, and give the estimator their output."
            )
        return last

    def _get_raw_rows(self) -> RawRows:
        if self._trained is None:
            raise NotFittedError("This IncrementalPipeline holds no rows.")
        if self._front is None or (rows := read_raw(self._trained._state)) is None:
            raise ValueError(
                "This pipeline has no raw rows: it came from without_data(), or its last step was "
                "trained directly. Use the original, or call fit to start afresh."
            )
        return rows


def _advise(estimator: Any) -> str:
    if isinstance(estimator, TransformedTargetRegressor):
        return (
            "End the pipeline with the CSVRGRegressor itself. Transform y before each call, and "
            "the predictions back. For positive targets, loss='gamma' or 'poisson' has a log link."
        )
    if hasattr(estimator, "steps"):
        return "List the inner pipeline's steps in this one."
    if hasattr(estimator, "estimator"):
        return (
            "A wrapper hides the rows that its estimator holds. Put it around the pipeline, as in "
            f"{type(estimator).__name__}(make_incremental_pipeline(...))."
        )
    return "Only they can add and remove rows. For another estimator, use scikit-learn's Pipeline."


def make_incremental_pipeline(*steps: Any, **params: Any) -> IncrementalPipeline:
    """An :class:`IncrementalPipeline` whose steps are named after their classes.

    Parameters
    ----------
    *steps : estimators
        Any transformers, and then a ``CSVRGClassifier`` or ``CSVRGRegressor``.
    **params
        The pipeline's own, such as ``refit_fraction``.

    Returns
    -------
    IncrementalPipeline

    Examples
    --------
    >>> from sklearn.preprocessing import StandardScaler
    >>> from cfsm_sklearn import CSVRGRegressor, make_incremental_pipeline
    >>> list(make_incremental_pipeline(StandardScaler(), CSVRGRegressor()).named_steps)
    ['standardscaler', 'csvrgregressor']
    """
    return IncrementalPipeline(make_pipeline(*steps).steps, **params)
