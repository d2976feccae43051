"""``IncrementalPipeline``: its training calls check their arguments, and plan an ``Update``."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, Literal, Self

from sklearn.exceptions import NotFittedError
from sklearn.pipeline import make_pipeline
from sklearn.utils import Bunch
from sklearn.utils.metadata_routing import MethodMapping

from cfsm_sklearn._data.inputs import has_no_rows
from cfsm_sklearn._estimators.last_step import Given, LastStep
from cfsm_sklearn._estimators.params import NONE, POSITIVE, check_params, one_of
from cfsm_sklearn._estimators.removal import asks_for_nothing
from cfsm_sklearn._estimators.turns import lock_of, lock_to_train
from cfsm_sklearn._pipeline import routing
from cfsm_sklearn._pipeline.fitting import clones
from cfsm_sklearn._pipeline.held import Held
from cfsm_sklearn._pipeline.raw import form
from cfsm_sklearn._pipeline.raw.search import matches
from cfsm_sklearn._pipeline.serving import ServingPipeline
from cfsm_sklearn._pipeline.update import Update
from cfsm_sklearn._typing import Array

#: The router knows the last step by its name for ``fit``, and by this one for ``partial_fit``.
_LAST = "last step"
_RULES = {"refit_fraction": one_of("auto") | NONE | POSITIVE}


class IncrementalPipeline(ServingPipeline):
    """A ``Pipeline`` that adds and removes raw rows.

    With a linear model, it predicts after every call as a fresh fit on the rows held would.
    ``OneHotEncoder``, ``StandardScaler``, ``SimpleImputer``, ``CountVectorizer``,
    ``TfidfVectorizer`` and ``DictVectorizer`` follow the rows, so a category or a word comes with
    its first row and goes with its last. Any other transformer is fitted again when it is stale,
    and **keeps what it learnt from a removed row until then**, or until :meth:`refit`.

    A call may replace any step, so look them up in ``named_steps`` after it.

    Parameters
    ----------
    steps : list of (str, estimator)
        Any transformers, and then a ``CSVRGClassifier`` or ``CSVRGRegressor``.
    refit_fraction : "auto", float or None, default="auto"
        "auto" is as above for a linear model, and None for a network. With a number, the
        transformers stay fixed until the rows added, or those removed, reach that share of the
        rows held at the last fit, or until they refuse a batch. With None, they stay fixed until
        :meth:`refit`.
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
        with lock_to_train(self):
            return self._add("fit", X, y, params)

    def partial_fit(
        self,
        X: Any,
        y: Any,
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
        with lock_to_train(self):
            return self._add("partial_fit", X, y, given | params)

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
        with lock_to_train(self), (last := self._last()).lock:
            held = self._to_go_on_from(last)
            if asks_for_nothing(X, y, sample_ids, missing, before):
                return self
            if held is None and missing == "ignore":
                return self
            held = _holding(held)
            X, given = Given(y, sample_ids=sample_ids).computed(X)
            equal = None if X is None else matches(held.raw_rows(), X)
            edit = last.removing(
                equal, given.y, given.sample_ids, before, missing, bool(held.n_fitted)
            )
            return Update(self, last, held, edit).apply()

    def refit(self) -> Self:
        """Fit every step afresh on the rows now held, so that no removed row is left in any."""
        with lock_to_train(self), (last := self._last()).lock:
            held = _holding(self._held).in_step_with(last)
            held.raw_rows()
            return Update(self, last, held, last.refitting()).apply()

    def held_rows(self, sample_ids: Any = None) -> Bunch:
        """Copies of the rows held, as from the last step's ``held_rows``, with ``X`` raw."""
        with lock_of(self), (last := LastStep(self.steps[-1][1], self._holder)).lock:
            rows = _holding(self._held).in_step_with(last).raw_rows()
            serials, bunch = last.held_rows(sample_ids)
            bunch.X = (rows.all() if serials is None else rows.at(serials)).native()
            return bunch

    def get_metadata_routing(self) -> Any:
        mapping = MethodMapping().add(caller="partial_fit", callee="partial_fit")
        return (
            super().get_metadata_routing().add(method_mapping=mapping, **{_LAST: self.steps[-1][1]})
        )

    def _add(self, method: str, X: Any, y: Any, params: dict[str, Any]) -> Self:
        with (last := self._last()).lock:
            held = None if method == "fit" else self._to_go_on_from(last)
            if method != "fit" and has_no_rows(X) and has_no_rows(y):
                return self
            given, metadata = routing.shared_out(self.steps, method, y, params)
            X, given = given.computed(X)
            if held is None:
                raw = form.encode(X, metadata)
            else:
                raw = form.joining(held.raw_rows().form, X, metadata, self.steps[0][1])
            if not raw.size:
                raise ValueError("X has 0 samples, and at least 1 is required.")
            edit = last.adding(raw.size, given, method, bool(held and held.n_fitted))
            return Update(self, last, held, edit, raw).apply()

    def _rows_held(self) -> tuple[Any, Array]:
        """The raw ``X`` and ``y`` of the rows that have weight."""
        with lock_of(self):
            rows, bunch = self._in_step(_holding(self._held)).raw_rows(), self.held_rows()
        weighs = bunch.sample_weight.nonzero()[0]
        return rows.all().take(weighs).native(), bunch.y[weighs]

    def _count_held(self, X: Any, y: Any, sample_ids: Any = None) -> int:
        with lock_of(self):
            rows = self._in_step(_holding(self._held)).raw_rows()
            return self._last().count(matches(rows, X), y, sample_ids)

    def _retrained(self, **params: Any) -> Self:
        """A copy that is refitted on the rows held, with these parameters for its last step."""
        with lock_of(self):
            held = replace(_holding(self._held), holder=self._holder)
            twin = self._with(steps=clones(self.steps), _held=held)
            twin.steps[-1][1].set_params(**params)
            return twin.refit()

    def _last(self) -> LastStep:
        check_params(self, _RULES)
        if self.transform_input is not None:
            raise ValueError(
                "transform_input must be None. It transforms arguments such as a validation set, "
                "and the last step takes none. Transform them with model[:-1].transform instead."
            )
        held = self._held
        if not (held and held.followers and held.followers.follow(self.steps[:-1])):
            self._validate_steps()
        return LastStep.checked(self.steps[-1][1], self._holder)

    def _to_go_on_from(self, last: LastStep) -> Held | None:
        held = self._held
        if held is None:
            if last.estimator.__sklearn_is_fitted__():
                raise ValueError(
                    "The last step was fitted outside the pipeline. Call fit, or clone it."
                )
            return None
        is_network = self.refit_fraction == "auto" and last.estimator.module is not None
        if (self.refit_fraction is None or is_network) and not held.n_fitted and not held.why:
            raise ValueError("A step was changed, which takes a refit. Call refit() to allow one.")
        held = held.in_step_with(last)
        held.raw_rows()
        return held


def _holding(held: Held | None) -> Held:
    if held is None:
        raise NotFittedError("This IncrementalPipeline holds no rows.")
    return held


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
