"""Train a pipeline's last step on what the transformers have made."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

from cfsm_sklearn._data.inputs import Features, check_table
from cfsm_sklearn._frozen import evolve
from cfsm_sklearn._pipeline import bounds
from cfsm_sklearn._pipeline.cloning import are_alike
from cfsm_sklearn._pipeline.following.data import to_matrix
from cfsm_sklearn._pipeline.following.flow import Call, Flow, Selection
from cfsm_sklearn._pipeline.raw.form import Raw
from cfsm_sklearn._pipeline.raw.held import RawRows
from cfsm_sklearn._pipeline.steps import Steps, name_features, transform_rows
from cfsm_sklearn._rows.batch import stack_batches
from cfsm_sklearn._training import calls
from cfsm_sklearn._training.calls import Result
from cfsm_sklearn._training.contents import Contents
from cfsm_sklearn._training.plans import Plan
from cfsm_sklearn._training.rewriting import (
    ColumnMap,
    Scaling,
    detach,
    edit_features,
    get_memory_rows,
    replace_features,
    replace_rows,
)
from cfsm_sklearn._training.state import Fitted
from cfsm_sklearn._typing import Table


class NewFeatures(NamedTuple):
    """What a call's followers give, in the form that the store holds."""

    #: The state from before the call, with the held rows' new features and a model that suits them.
    state: Fitted
    added: Table | None
    #: Whether every held row was given new features.
    is_whole: bool = False


class LastStep:
    def __init__(self, estimator: Any, state: Fitted, plan: Plan, rows: RawRows) -> None:
        """``rows`` are the raw rows held after the call."""
        self.estimator, self.state, self.plan, self.rows = estimator, state, plan, rows
        #: Whether the features are held unscaled, with the model applying a scaler.
        self.is_scaled = getattr(state.model, "scaling", None) is not None

    @cached_property
    def remaining(self) -> Contents:
        return self.plan.remaining(self.state)

    def read_stored(self, selection: Selection) -> Table:
        """Read the features of those of these rows that were held. They must not be changed."""
        rows = get_memory_rows(self.state)
        if selection.is_stored:
            x = rows.columns["x"].take(rows.slots_of(selection.serials))
        else:
            x = (rows.without(self.plan.leaving) if len(self.plan.leaving) else rows).values("x")
        return self.state.model.as_given(x)

    def hold(self, X: Any, scaling: Scaling | None) -> None:
        """Hold ``X`` in place of the features from before the call, which are ``X`` scaled."""
        rows = get_memory_rows(self.state)
        model, x = check_features(self.estimator, self.state.model, X, rows.size)
        if not (self.is_scaled and scaling and _are_equal(x, rows.values("x"))):
            model = model.with_scaling(None, None).with_scaling(*(scaling or (None, None)))
            self.state = replace_features(self.state, model.without_solver_state(), None, x)
        self.is_scaled = scaling is not None

    def read_flow(self, steps: Steps, flow: Flow, call: Call) -> NewFeatures:
        state, added = self.state, None
        if flow.edited is None or (flow.columns and not self.estimator._is_tuned_linear):
            return self._rewrite_all(steps, flow, call)
        if flow.columns or len(flow.edited):
            state = self._rewrite_some(steps, flow, call)
        if call.added:
            X = flow.after[call.added]
            model, added = check_features(self.estimator, state.model, X, call.added.size)
            if model is not state.model:
                state = evolve(state, model=model)
        return NewFeatures(state, added)

    def follow(
        self, steps: Steps, new: NewFeatures, scaling: Scaling | None, is_refitted: bool
    ) -> Result | None:
        """Train on, with new features. Give None if the weights cannot carry over to them."""
        state = new.state
        model: Any = state.model
        has_new_meaning = new.is_whole and (is_refitted or model.features is None)
        if has_new_meaning and not self.estimator._is_tuned_linear:
            return None
        if scaling or self.is_scaled:
            state = evolve(state, model=model.with_scaling(*(scaling or (None, None))))
        return self._run(
            steps, state, _mark_refit(self.plan) if is_refitted else self.plan, new.added
        )

    def keep(self, steps: Steps, X: Any, defers: bool) -> Result:
        """Train on, with the features held as they are, and ``X`` as those of the added rows."""
        state, x = self.state, None
        if self.is_scaled and not defers:
            state = detach(state)
        if X is not None:
            model, x = check_features(self.estimator, state.model, X, self.plan.n_entering)
            state = evolve(state, model=model)
        return self._run(steps, state, self.plan, x)

    def restart(self, steps: Steps, X: Any, raw: Raw) -> Result:
        """Train as ``fit`` does, on ``X`` as the features of all the rows."""
        model, before = self.estimator._new_model(), self.state.training
        old: Any = self.state.model
        if before is not None and _have_same_module(model, old):
            model = replace(old.restart(), layout=None)
            if old.features is not None:  # a module of fixed width keeps each column's input
                features = check_table(X, None, type(self.estimator).__name__)[1]
                source = ColumnMap.keep(features.width).limit(old.features.width, features.width)
                model = old.with_columns(features, source.source).restart()
        model, x = check_features(self.estimator, model, X, self.rows.size)
        model, plan = self._label(model, steps), _mark_refit(self.plan) if before else self.plan
        held = self.remaining.relearnt()._replace(raw=raw.table)
        return self._check_bounds(
            steps, calls.restart(self.estimator, model, before, plan, x, held)
        )

    def wait(self, notice: str, raw: Raw) -> Result:
        """Hold the rows under a stand-in for the estimator, while they have no features."""
        stand_in, before = type(self.estimator)(), self.state.training
        model, x = calls.check_features(
            stand_in, stand_in._new_model(), np.zeros((self.rows.size, 1))
        )
        plan = self.plan._replace(warnings=(*self.plan.warnings, notice))
        held = self.remaining.relearnt()._replace(raw=raw.table)
        return calls.restart(stand_in, model, before, plan, x, held)

    def holds_features(self, X: Any) -> bool:
        """Whether ``X`` is what is held for the rows before the call, to within rounding."""
        state = detach(self.state)
        try:
            x = check_features(self.estimator, state.model, X, get_memory_rows(state).size)[1]
        except ValueError:
            return False
        held = get_memory_rows(state).values("x")
        if x.shape != held.shape or x.dtype.kind != "f":
            return _are_equal(x, held)
        # Each column's largest value sets its scale, as a scaler's rounding goes by that.
        errors, sizes = (abs(one).max(axis=0) for one in (x - held, held))
        errors, sizes = (one.toarray() if sparse.issparse(one) else one for one in (errors, sizes))
        return bool((errors <= 100 * np.finfo(np.float32).eps * sizes).all())

    def _rewrite_some(self, steps: Steps, flow: Flow, call: Call) -> Fitted:
        """Move the columns, give the edited rows new features, and keep the solver's state."""
        state, rows, moved = self.state, get_memory_rows(self.state), tuple[Any, ...]()
        model: Any = state.model
        assert state.training is not None
        assert flow.edited is not None
        x, slots, reader = None, rows.slots_of(flow.edited), model
        if flow.columns:
            features = self._describe_columns(steps, flow.columns, call)
            moved = features, flow.columns.source
            reader = evolve(model, features=features)
        if len(slots):
            X = flow.after[call.select(flow.edited)]
            x = check_features(self.estimator, reader, X, len(slots))[1]
        new = edit_features(rows, flow.columns, slots, x)
        if not self.estimator._is_tuned_linear:
            model = model.without_solver_state()
        else:
            slots = np.union1d(slots, self.plan.leaving) if moved else slots
            batches = (rows.at(slots), new.at(slots)) if len(slots) else (None, None)
            model = model.with_rewritten_rows(
                calls.problem_of(state, state.training), *batches, *moved
            )
        return replace_rows(evolve(state, model=model), new)

    def _rewrite_all(self, steps: Steps, flow: Flow, call: Call) -> NewFeatures:
        """The rows that leave are moved to the new columns too, since a scrub reads them."""
        model: Any = self.state.model
        X, rows = to_matrix(flow.after[call.held]), get_memory_rows(self.state)
        leaving, old = self.plan.leaving, model.features
        left = model.as_given(rows.at(leaving).x) if len(leaving) else None
        keeps_columns = True
        if flow.columns and old is not None:
            columns = flow.columns.limit(old.width, np.shape(X)[1])
            features = self._describe_columns(steps, columns, call)
            keeps_columns = columns.is_identity(old.width) and np.array_equal(
                np.asarray(features.names), old.names
            )
            model = model.with_columns(features, *columns)
            left = None if left is None else columns.move(left)
        model, x = check_features(self.estimator, model, X, call.held.size)
        is_staying = rows.in_use()
        is_staying[leaving] = False
        slots = np.flatnonzero(is_staying)
        x, added = (x[: len(slots)], x[len(slots) :]) if call.added else (x, None)
        may_be_same = keeps_columns and _are_equal(x[:1], rows.at(slots[:1]).x)
        if may_be_same and _are_equal(x, rows.at(slots).x):
            return NewFeatures(self.state, added)
        if left is not None:
            left = check_features(self.estimator, model, left, len(leaving))[1]
            x, slots = stack_batches([x, left]), np.append(slots, leaving)
        state = replace_features(self.state, model.without_solver_state(), slots, x)
        return NewFeatures(state, added, is_whole=True)

    def _describe_columns(self, steps: Steps, columns: ColumnMap, call: Call) -> Features:
        old = self.state.model.features
        assert old is not None
        if old.names is None:
            return old._replace(width=len(columns.source), labels=None)
        sample = transform_rows(steps, call.sample.read())  # a frame, whose names may have changed
        return check_table(sample, None, type(self.estimator).__name__)[1]

    def _run(self, steps: Steps, state: Fitted, plan: Plan, x: Table | None) -> Result:
        if self.estimator.bounds is None:
            return calls.run(self.estimator, state, plan, x)
        state = evolve(state, model=self._label(state.model, steps))
        return self._check_bounds(steps, calls.run(self.estimator, state, plan, x))

    def _label(self, model: Any, steps: Steps) -> Any:
        """Give the model the names that its bounds go by."""
        given = self.estimator.bounds
        if not (isinstance(given, Mapping) and self.estimator._is_tuned_linear):
            return model
        names = model.features.names
        if names is None and (names := name_features(steps, self.rows.form.names)) is None:
            return model
        return evolve(
            model, features=model.features._replace(labels=bounds.spell_like(given, names))
        )

    def _check_bounds(self, steps: Steps, result: Result) -> Result:
        """A deletion is never refused, so a bound that it orphans waits for the next call."""
        given = self.estimator.bounds
        if given is not None and not self.plan.call.method.startswith("partial_unfit"):
            assert result.state is not None
            model: Any = result.state.model
            front, table = self.state.front, model.regularisation.bounds
            if front and self.plan.call.method != "refit":
                bounds.check_places_hold(given, front.steps, steps)
            if front and front.stored_bounds is not None and are_alike(given, front.stored_bounds):
                table = None
            bounds.check_bounds(given, steps, model.features.labels, table)
        return result


def check_features(estimator: Any, model: Any, X: Any, n_rows: int) -> tuple[Any, Table]:
    """Put the transformers' output into the form that is held."""
    X, features = to_matrix(X), model.features
    if features and features.names is not None and not hasattr(X, "columns"):
        X = np.asarray(X.toarray() if sparse.issparse(X) else X)
        X = nw.from_numpy(X, features.names.tolist(), backend=features.library).to_native()
    model, x = calls.check_features(estimator, model, X)
    if x.shape[0] != n_rows:
        raise ValueError(f"The transformers made {x.shape[0]} rows of features from {n_rows} rows.")
    return model, x


def _mark_refit(plan: Plan) -> Plan:
    """Have the call's line of the history say that a step was fitted again."""
    if plan.call.method == "refit":
        return plan
    return plan._replace(call=plan.call._replace(method=f"{plan.call.method} and refit"))


def _have_same_module(new: Any, old: Any) -> bool:
    return hasattr(new, "recipe") and hasattr(old, "recipe") and new.recipe.matches(old.recipe)


def _are_equal(first: Table, second: Table) -> bool:
    if first.shape != second.shape:
        return False
    if sparse.issparse(first) or sparse.issparse(second):
        return not (sparse.csr_array(first) != sparse.csr_array(second)).nnz
    return bool(np.array_equal(first, second))
