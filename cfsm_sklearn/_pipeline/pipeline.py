"""``IncrementalPipeline``. The raw rows live in the last step's store, beside their features."""

from __future__ import annotations

import copy
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Literal, Self

import numpy as np
from sklearn import get_config
from sklearn.exceptions import NotFittedError
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.utils import get_tags
from sklearn.utils.metadata_routing import MethodMapping, process_routing

from cfsm_sklearn._data.inputs import has_no_rows
from cfsm_sklearn._estimators import calls, plans
from cfsm_sklearn._estimators.base import CSVRGEstimator
from cfsm_sklearn._estimators.contents import Contents
from cfsm_sklearn._estimators.params import NONE, POSITIVE, check_params, one_of
from cfsm_sklearn._estimators.removal import Removal, Request, asks_for_nothing, find
from cfsm_sklearn._feedback import warn
from cfsm_sklearn._pipeline import raw
from cfsm_sklearn._pipeline.serving import Held, ServingPipeline, is_step
from cfsm_sklearn._rows.base import NO_SLOTS
from cfsm_sklearn._typing import Array, Plain

#: Transformers that cannot be fitted on this many rows are not waiting for more.
MAX_WAITING = 1000
_NOT_FOR_LACK_OF_ROWS = re.compile("NaN|infinity|column|convert|parameter")
#: The router knows the last step by its name for ``fit``, and by this one for ``partial_fit``.
_LAST = "last step"
_RULES = {"refit_fraction": one_of("auto") | NONE | POSITIVE}


class IncrementalPipeline(ServingPipeline):
    """A ``Pipeline`` that adds and removes raw rows.

    The transformers stay fixed between refits, so the last step's promise holds in their feature
    space. **A removed row stays in what they learnt from it**, such as a vocabulary or a list of
    categories, until the next refit. Call :meth:`refit`, or give the last step ``forget="retrain"``
    to refit at every removal.

    It fits clones of its steps, so look them up in ``named_steps`` after a call.

    Parameters
    ----------
    steps : list of (str, estimator)
        Any transformers, and then a ``CSVRGClassifier`` or ``CSVRGRegressor``.
    refit_fraction : "auto", float or None, default="auto"
        Refit once the rows added, or those removed, reach this share of the rows held at the last
        fit. A batch that the transformers refuse, as for a new category, also brings a refit. None
        never refits. "auto" is 1 for a linear model, and None for a network.
    transform_input, memory, verbose
        As in ``Pipeline``.

    Attributes
    ----------
    n_samples_, sample_ids_, history_
        Those of the last step.

    Examples
    --------
    >>> from sklearn.feature_extraction.text import TfidfVectorizer
    >>> from cfsm_sklearn import CSVRGClassifier, make_incremental_pipeline
    >>> model = make_incremental_pipeline(TfidfVectorizer(), CSVRGClassifier())
    >>> model = model.partial_fit(["good film", "bad film", "bad secret"], [1, 0, 0])
    >>> model = model.partial_unfit(["bad secret"], [0]).refit()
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

        ``params`` are ``sample_weight``, ``classes`` and ``sample_ids``, with or without the last
        step's name and two underscores in front.
        """
        last = self._checked_last()
        new, form = _new_rows(last._blank(), None, X, y, **self._for_last("fit", params))
        return self._refit(plans.adding(last, None, new, "fit"), form)

    def partial_fit(
        self,
        X: Any,
        y: Any,
        classes: Any = None,
        sample_weight: Any = None,
        *,
        sample_ids: Any = None,
        **params: Any,
    ) -> Self:
        """Add raw rows. The arguments are those of the last step's ``partial_fit``."""
        last, state, held = self._checked_last(), self._settled(), self._held
        if has_no_rows(X) and has_no_rows(y):
            return self
        given = {"classes": classes, "sample_weight": sample_weight, "sample_ids": sample_ids}
        given |= self._for_last("partial_fit", params)
        new, form = _new_rows(state or last._blank(), held and held["form"], X, y, **given)
        plan = plans.adding(last, state, new)
        if state is None or held is None:
            return self._refit(plan, form, may_wait=True)

        def refit() -> Any:
            return self._refit(plan, form, state, may_wait=bool(held["why"]))

        def carry_on() -> Any:
            # In the column types of all the rows: a batch's own may be a guess from its gaps.
            assert plan.new is not None
            features = self._front(self.steps).transform(raw.decode(plan.new.raw, form))
            model, x = calls.checked(last, state.model, features)
            result = calls.run(last, replace(state, model=model), plan, x)
            last._commit(result, (self, {"_held": {**held, "form": form}}))
            return self

        excess = max(state.training.rows.size + len(new.y) - (last.max_samples or np.inf), 0)
        if not held["n_fitted"]:
            return refit()
        if self._is_due(state, len(new.y), excess):
            return _first_that_works(refit, carry_on)
        return carry_on() if self._fraction is None else _first_that_works(carry_on, refit)

    def partial_unfit(
        self,
        X: Any = None,
        y: Any = None,
        *,
        sample_ids: Any = None,
        missing: Literal["raise", "ignore"] = "raise",
    ) -> Self:
        """Remove rows by raw value or by id, as the last step's ``partial_unfit`` does."""
        last, state, held = self._checked_last(), self._settled(), self._held
        if asks_for_nothing(X, y, sample_ids, missing) or (state is None and missing == "ignore"):
            return self
        if state is None or held is None:
            raise NotFittedError("This IncrementalPipeline holds no rows.")
        rows = None if X is None else raw.encode(X, held["form"])[0]
        training = state.training
        removal = find(state, [Request(rows, y, sample_ids)], missing, "raw")
        plan = plans.removing(last, state, removal)
        if len(removal.slots) == training.rows.size:
            self.__dict__.update(steps=self._clones(), _held=None)
            return self

        def refit(may_wait: bool = False) -> Any:
            return self._refit(plan, held["form"], state, may_wait)

        def carry_on() -> Any:
            self._holder._commit(calls.run(self._holder, state, plan, None))
            return self

        if not len(removal.slots):
            return carry_on()
        if last.forget == "retrain" or not held["n_fitted"]:
            return refit(may_wait=True)
        return (
            _first_that_works(refit, carry_on)
            if self._is_due(state, 0, len(removal.slots))
            else carry_on()
        )

    def refit(self) -> Self:
        """Fit every step afresh on the rows now held, so that no removed row is left in any."""
        self._checked_last()
        if self._held is None:
            raise NotFittedError("This IncrementalPipeline holds no rows.")
        state = self._holder._settled(same_kind=False)
        assert state is not None
        plan = plans.removing(self.steps[-1][1], state, Removal(NO_SLOTS, 0), "refit")
        return self._refit(plan, self._held["form"], state)

    def without_data(self) -> Self:
        """A copy that predicts, and holds no rows.

        The transformers are copied whole, with any vocabulary, categories or rows that they keep.
        Call :meth:`refit` first if rows have been removed since the last one.
        """
        *front, (name, last) = self._snapshot()[0].steps
        stripped = copy.copy(self)
        stripped.steps = [*copy.deepcopy(front), (name, last.without_data())]
        form = raw.without_categories(self._held["form"]) if self._held else {}
        stripped._held = Held(form=form, n_fitted=1, holder=None, serving=None, why=None)
        return stripped

    def get_metadata_routing(self) -> Any:
        mapping = MethodMapping().add(caller="partial_fit", callee="partial_fit")
        return (
            super().get_metadata_routing().add(method_mapping=mapping, **{_LAST: self.steps[-1][1]})
        )

    @property
    def _fraction(self) -> float | None:
        if not isinstance(self.refit_fraction, str):
            return self.refit_fraction
        learns = any(get_tags(step).requires_fit for _, step in self.steps[:-1] if is_step(step))
        return 1 if self.steps[-1][1].module is None and learns else None

    def _rows_held(self) -> tuple[Any, Array]:
        """The raw ``X`` and ``y`` of the rows that have weight."""
        rows = Contents.of(self._holder._fitted())
        assert self._held is not None
        assert rows.raw is not None
        weighs = rows.weight > 0
        return raw.decode(rows.raw[weighs], self._held["form"]), rows.targets.decode(rows.y[weighs])

    def _count_held(self, X: Any, y: Any) -> int:
        assert self._held is not None
        self._holder._training().rows.erase_dropped()
        request = Request(raw.encode(X, self._held["form"])[0], y, None)
        return len(find(self._holder._fitted(), [request], "ignore", "raw").slots)

    def _retrained(self, **params: Any) -> Self:
        """A copy that is refitted on the rows held, with these parameters for its last step."""
        twin = copy.copy(self)
        assert self._held is not None
        twin.steps, twin._held = self._clones(), {**self._held, "holder": self._holder}
        twin.steps[-1][1].set_params(**params)
        return twin.refit()

    def _is_due(self, state: Any, n_added: int, n_removed: float) -> bool:
        assert self._held is not None
        rows, n_fitted = state.training.rows, self._held["n_fitted"]
        before = max(rows.next_serial - n_fitted, rows.next_serial - rows.size)
        after = max(rows.next_serial - n_fitted + n_added, rows.next_serial - rows.size + n_removed)
        keeps_network = self.refit_fraction == "auto" and self.steps[-1][1].module is not None
        if keeps_network and before < 10 * n_fitted <= after and len(self.steps) > 1:
            warn(
                f"The transformers were fitted on only {n_fitted} rows. refit() would fit them on "
                "all that are held, and train the network afresh.",
            )
        return self._fraction is not None and after >= self._fraction * n_fitted

    def _checked_last(self) -> CSVRGEstimator:
        check_params(self, _RULES)
        self._validate_steps()
        last = self.steps[-1][1]
        if not isinstance(last, CSVRGEstimator):
            raise ValueError(
                f"The last step must be a CSVRGClassifier or CSVRGRegressor, got {last!r}."
            )
        last._check_params()
        if last.storage is not None:
            raise ValueError(
                "A refit needs every raw row in one process, so the last step cannot have a "
                "storage. Fit the transformers once, and give the estimator their output."
            )
        return last

    def _settled(self) -> Any:
        held = self._held
        if held is None:
            if self.steps[-1][1].__sklearn_is_fitted__():
                raise ValueError(
                    "The last step was fitted outside the pipeline. Call fit, or clone it."
                )
            return None
        keeps = self.refit_fraction is None or (
            self.refit_fraction == "auto" and self.steps[-1][1].module is not None
        )
        if keeps and not held["n_fitted"] and not held["why"]:
            raise ValueError("A step was changed, which takes a refit. Call refit() to allow one.")
        return self._holder._settled(same_kind=bool(held["n_fitted"]))

    def _for_last(self, method: str, params: dict[str, Any]) -> dict[str, Any]:
        name = self.steps[-1][0]
        params = {key.removeprefix(f"{name}__"): value for key, value in params.items()}
        unknown = set(params) - {"sample_weight", "classes", "sample_ids"}
        if unknown and get_config()["enable_metadata_routing"]:  # aliases
            return dict(
                process_routing(self, method, **params)[name if method == "fit" else _LAST][method]
            )
        if unknown:
            raise ValueError(
                f"{method} takes sample_weight, classes and sample_ids, got {sorted(unknown)}. "
                "Anything else could not be given again at a refit."
            )
        return params

    def _front(self, steps: list[tuple[str, Any]]) -> Pipeline:
        return Pipeline(
            steps[:-1] or [("none", "passthrough")], memory=self.memory, verbose=self.verbose
        )

    def _refit(
        self, plan: plans.Plan, form: Plain, before: Any = None, may_wait: bool = False
    ) -> Self:
        """Fit clones of the steps on the rows that ``plan`` leaves, and commit them all at once."""
        rows, call = plan.remaining(before), plan.call
        if rows.raw is None or (form["kind"] != "items" and any(row is None for row in rows.raw)):
            raise ValueError("Rows were added to the last step directly, and have no raw form.")
        if before and call.method != "refit":
            plan = plan._replace(call=call._replace(method=f"{call.method} and refit"))
        steps, rows = self._clones(), rows.relearnt()
        front, last = self._front(steps), steps[-1][1]
        X, y = raw.decode(rows.raw, form), rows.targets.decode(rows.y)
        held = Held(form=form, n_fitted=len(y), holder=None, serving=None, why=None)
        routed = get_config()["enable_metadata_routing"] and (rows.weight != 1).any()
        wanted = routed and front.get_metadata_routing().consumes(
            "fit_transform", ["sample_weight"]
        )
        try:
            features = front.fit_transform(
                X, y, **({"sample_weight": rows.weight} if wanted else {})
            )
            if getattr(features, "shape", ())[1:] == (0,):
                raise ValueError("The transformers give no features.")
            steps[:-1] = front.steps[: len(steps) - 1]
        except ValueError as error:
            faulty = isinstance(error, TypeError) or _NOT_FOR_LACK_OF_ROWS.search(str(error))
            if faulty or not may_wait or len(y) >= MAX_WAITING:
                raise
            message = (
                f"The rows are held, but the transformers cannot be fitted on {len(y)}: {error}"
            )
            warn(message)
            # An estimator with no features to learn from keeps the rows meanwhile.
            steps, last, features = self._clones(), type(last)(), np.zeros((len(y), 1))
            held |= {"n_fitted": 0, "holder": last, "why": str(error)}
        model, x = calls.checked(last, last._new_model(), features)
        result = calls.restart(last, model, before and before.training, plan, x, rows)
        last._commit(result, (self, {"steps": steps, "_held": held}))
        return self


def _new_rows(
    state: Any,
    form: Plain | None,
    X: Any,
    y: Any,
    classes: Any = None,
    sample_weight: Any = None,
    sample_ids: Any = None,
) -> tuple[Contents, Plain]:
    rows, form = raw.encode(X, form)
    if not len(rows):
        raise ValueError("X has 0 samples, and at least 1 is required.")
    new = Contents.checked(state, len(rows), y, classes, sample_weight, sample_ids)
    return new._replace(raw=rows), form


def _first_that_works(first: Callable[[], Any], second: Callable[[], Any]) -> Any:
    try:
        return first()
    except ValueError as error:
        try:
            return second()
        except ValueError:
            raise error from None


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
