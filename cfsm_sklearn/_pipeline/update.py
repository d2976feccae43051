"""Carry one call's plan through the transformers and the last step."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import TargetEncoder

from cfsm_sklearn._encodings import keep_encodings, name_rows
from cfsm_sklearn._frozen import evolve
from cfsm_sklearn._pipeline import routing
from cfsm_sklearn._pipeline.edits import Snapshot, are_same
from cfsm_sklearn._pipeline.following.choice import choose_chain
from cfsm_sklearn._pipeline.following.flow import Call, Reader, Selection, start_flow
from cfsm_sklearn._pipeline.following.scaler import Scaler
from cfsm_sklearn._pipeline.following.tree import Chain, list_leaves
from cfsm_sklearn._pipeline.front import Front
from cfsm_sklearn._pipeline.last_step import LastStep
from cfsm_sklearn._pipeline.raw.form import Raw
from cfsm_sklearn._pipeline.raw.held import RawRows, widen
from cfsm_sklearn._pipeline.raw.reading import check_lacks_nothing
from cfsm_sklearn._pipeline.steps import CannotFitError, Steps, fit_steps, is_step, transform_rows
from cfsm_sklearn._pipeline.values import BadValueError, check_values
from cfsm_sklearn._rows.base import NO_SLOTS
from cfsm_sklearn._training import calls
from cfsm_sklearn._training.calls import Result
from cfsm_sklearn._training.plans import Plan
from cfsm_sklearn._training.state import Fitted
from cfsm_sklearn._typing import Array

#: Transformers that cannot be fitted on this many rows are not waiting for more.
MAX_WAITING = 1000


class Update:
    """It changes nothing: ``run`` returns the new state, with the new ``Front`` in it."""

    def __init__(self, pipeline: Any, state: Fitted, plan: Plan, given: Raw | None) -> None:
        """``given`` has all of the call's rows, whether or not they get in."""
        self.pipeline, self.front = pipeline, state.front
        self.estimator, self.fraction = pipeline.steps[-1][1], pipeline.refit_fraction
        first, self.gone = 0, NO_SLOTS
        if state.training is not None:
            first = state.training.rows.next_serial
            if len(plan.leaving):
                self.gone = state.training.rows.select(plan.leaving, ["serial"])["serial"]
        self.added = None
        if given is not None and plan.new is not None and plan.n_entering:
            self.added = given if plan.entering is None else given.take(plan.entering)
            plan = plan._replace(new=plan.new._replace(raw=self.added.table))
            if self.front and given.form is not self.front.form:
                state = widen(state, given.form)
        self.state, self.plan = state, plan
        self.new_serials = np.arange(first, first + plan.n_entering)
        #: The raw rows after the call.
        self.rows = RawRows((self.added or self.front).form, state, plan.leaving, self.added)
        if plan.entering is not None and given is not None:
            self.rows.prune(given)
        if len(self.gone) and self.rows.form.has_categories:
            self.rows.prune(self.rows.take(plan.leaving))
        self.last = LastStep(self.estimator, state, plan, self.rows)
        self.snapshot, front, form = Snapshot.take(pipeline.steps[:-1]), self.front, self.rows.form
        self.has_same_steps = bool(
            front
            and front.snapshot
            and pipeline._holder is self.estimator
            and are_same(self.snapshot.attributes, front.snapshot.attributes)
        )
        known = front and front.form
        self.has_same_types = bool(known and (form is known or form.dtypes == known.dtypes))
        self.is_checked = self.is_renumbered = False
        if form is not known or not self.has_same_steps:
            check_lacks_nothing(
                form, pipeline.steps[0][1], None if self.has_same_steps else self.rows.all
            )

    def run(self) -> Result:
        with keep_encodings(self.front.encodings if self.front else {}) as ledger:
            result = self._train()
        if not (ledger.known or ledger.used):
            return result
        if self.is_renumbered:
            encodings = ledger.collect_renumbered(self.rows.serials())
        else:
            encodings = ledger.collect_without(self.gone)
        assert result.state is not None
        front = evolve(result.state.front, encodings=encodings)
        return result._replace(state=evolve(result.state, front=front))

    def _train(self) -> Result:
        front, plan = self.front, self.plan
        if front is None or plan.call.method == "refit" or (front.why and not plan.is_idle):
            return self._refit()
        if front.why:
            return self._keep(front, calls.run(self.pipeline._holder, self.state, plan, None))
        if self._has_new_code(front):
            self._check_added()
            if self._has_same_features(front):
                front = evolve(front, chain=None)
            else:
                self.has_same_steps = False
        if not self.has_same_steps:
            if self.fraction is None:
                raise ValueError(
                    "A step, or a function that it runs, was changed, which takes a refit. Call "
                    "refit() to allow one."
                )
            return self._refit()
        if plan.is_idle:
            defers = self.fraction == "auto" and can_defer(self.estimator)
            result = self.last.keep(front.steps, None, defers)
            return self._keep(front if defers else evolve(front, chain=None), result)
        if plan.retrains:
            return self._refit()
        return self._follow(front) if self.fraction == "auto" else self._carry_on(front)

    def _follow(self, front: Front) -> Result:
        """Keep the transformers equal to a fresh fit."""
        if not self.has_same_types or self._metadata:
            return self._refit()  # a step may treat the new types otherwise
        chain, defers = front.chain, can_defer(self.estimator)
        call, is_table = self._describe_call(), self.state.model.features is not None
        try:
            if chain is None or (defers != front.defers and _has_scaler(chain)):
                chain = self._start_following(front.steps, defers)
            stored = Reader(self.last.read_stored).__getitem__ if is_table else None
            chain, flow = chain.follow(start_flow(), call, stored)
            with name_rows(lambda: call.sample.serials):  # which it may transform to name columns
                features = self.last.read_flow(chain.step.steps, flow, call)
        except BadValueError:
            raise
        except (ValueError, TypeError, AttributeError, LookupError):
            self._check_added()
            return self._refit()  # scikit-learn's own fit copes, or says what is wrong
        result = self.last.follow(chain.step.steps, features, flow.scaling, bool(call.refitted))
        if result is None:
            return self._refit()
        front = self._count(front, chain.step.steps)
        result = result._replace(refitted=tuple(type(step).__name__ for step in call.refitted))
        return self._keep(evolve(front, chain=chain, defers=defers), result)

    def _start_following(self, steps: Steps, defers: bool) -> Chain:
        """Choose the followers, and hold the features as they would give them: unscaled."""
        chain, rows = choose_chain(Pipeline(steps), defers), self._before
        if self.last.is_scaled or any(getattr(one, "defers", False) for one in list_leaves(chain)):
            held = Selection(rows.size, rows.serials, rows.all)
            chain, flow = chain.follow(start_flow(), Call(held, check_added=self._check_added))
            self.last.hold(flow.after[held], flow.scaling)
        return chain

    def _carry_on(self, front: Front) -> Result:
        """Leave the transformers as they are, unless ``refit_fraction`` says otherwise."""
        n_changed = max(front.n_added + self.plan.n_entering, front.n_removed + len(self.gone))
        if self.fraction is not None and n_changed >= self.fraction * front.n_fitted:
            try:
                return self._refit(may_wait=False)
            except BadValueError:
                raise
            except ValueError:
                pass  # the old transformers serve until new ones can be fitted
        try:
            X = None
            if self.added is not None:
                assert front.form is not None
                self.added.form.check_time_units(front.form)
                with name_rows(lambda: self.new_serials):
                    X = transform_rows(front.steps, self.added)
            result = self.last.keep(front.steps, X, defers=False)
        except ValueError:
            self._check_added()
            if self.fraction is None:
                raise
            return self._refit()
        return self._keep(evolve(self._count(front, front.steps), chain=None), result)

    def _refit(self, may_wait: bool = True) -> Result:
        """Fit every step from the start."""
        self._check_added()
        rows, raw, results = self.rows, self.rows.all(), []

        def train(steps: Steps, X: Any) -> Any:
            front = Front(steps, rows.form, n_fitted=rows.size)
            results.append(self._keep(front, self.last.restart(steps, X, raw)))
            return self.estimator._with_state(results[0].state)

        try:
            with name_rows(self.rows.serials):
                fit_steps(self.pipeline, raw, self._y, self._metadata, train)
            self.is_renumbered = True
            names = (type(step).__name__ for _, step in self.pipeline.steps if is_step(step))
            return results[0]._replace(refitted=tuple(names))
        except CannotFitError as failure:
            error = failure.error
        except ValueError:
            self._check_first_rows()
            raise
        self._check_first_rows()
        if not (may_wait and self._may_wait(error)):
            raise error
        notice = f"The rows are held, but the transformers cannot be fitted on {rows.size}: {error}"
        front, self.is_renumbered = Front([], rows.form, why=str(error)), True
        return self._keep(front, self.last.wait(notice, raw))

    def _may_wait(self, error: Exception) -> bool:
        method = self.plan.call.method
        if method == "partial_unfit":  # a deletion is never refused
            return True
        is_starting = method == "partial_fit" and (self.front is None or bool(self.front.why))
        is_about_rows = isinstance(error, ValueError) and not isinstance(error, TypeError)
        return is_starting and is_about_rows and self.rows.size < MAX_WAITING

    def _has_new_code(self, front: Front) -> bool:
        """Whether the user's code in the steps may differ from that which made the features."""
        if not (self.has_same_steps and self.snapshot.code and front.snapshot):
            return False
        return not (front.is_verified and self.snapshot.has_code_of(front.snapshot))

    def _has_same_features(self, front: Front) -> bool:
        leaves = list_leaves(choose_chain(Pipeline(front.steps), defers=False))
        if any(isinstance(leaf.step, TargetEncoder) for leaf in leaves):
            return self.fraction != "auto"  # its training rows are cross-fitted, so cannot be told
        try:
            with name_rows(self._before.serials):
                X = transform_rows(front.steps, self._before.all())
        except Exception:  # a fresh fit copes, or says what is wrong
            return False
        return self.last.holds_features(X)

    def _describe_call(self) -> Call:
        rows, added, new, gone = self.rows, self.added, self.new_serials, self.gone
        return Call(
            held=Selection(rows.size, rows.serials, rows.all),
            added=added and Selection(len(new), lambda: new, lambda: added),
            removed=Selection(len(gone), lambda: gone, lambda: self._before.take(self.plan.leaving))
            if len(gone)
            else None,
            read_at=rows.at,
            read_y=lambda: self._y,
            check_added=self._check_added,
        )

    def _check_added(self) -> None:
        """Refuse a bad value in the call's rows, with the transformers as they are fitted."""
        if self.added and self.has_same_steps and self.has_same_types and not self.is_checked:
            assert self.front is not None
            self.is_checked = True
            self._check(self.front.steps, is_fitted=True)

    def _check_first_rows(self) -> None:
        """Refuse a bad value in rows that no fitted step could check, once a fit has failed."""
        if self.added and not self.is_checked:
            self._check(self.pipeline.steps[:-1], is_fitted=False)

    def _check(self, steps: Steps, is_fitted: bool) -> None:
        new, added = self.plan.new, self.added
        assert new is not None
        assert added is not None
        if not self._metadata:  # which a step may need in order to run
            y, is_linear = (
                added.to_target(new.targets.decode(new.y)),
                self.estimator._is_tuned_linear,
            )
            with name_rows(lambda: self.new_serials):
                check_values(steps, is_fitted, added, y, self.plan.entering, is_linear)

    def _count(self, front: Front, steps: Steps) -> Front:
        return Front(
            steps=steps,
            form=self.rows.form,
            n_fitted=front.n_fitted,
            n_added=front.n_added + len(self.new_serials),
            n_removed=front.n_removed + len(self.gone),
        )

    def _keep(self, front: Front, result: Result) -> Result:
        """Put ``front`` into the new state."""
        assert result.state is not None
        if not front.why:
            snapshot = Snapshot.take(front.steps)
            if snapshot.code:
                snapshot = snapshot.ignore_counters(
                    self.snapshot, self.front and self.front.snapshot
                )
            front = evolve(front, snapshot=snapshot, is_verified=True)
        if self.front and self.front.stored_bounds is not None:
            front = evolve(front, stored_bounds=self.front.stored_bounds)
        return result._replace(state=evolve(result.state, front=front))

    @cached_property
    def _before(self) -> RawRows:
        """The raw rows before the call, in a form that has room for those added."""
        return RawRows((self.added or self.front).form, self.state)

    @cached_property
    def _y(self) -> Any:
        held = self.last.remaining
        return self.rows.all().to_target(held.targets.decode(held.y))

    @cached_property
    def _metadata(self) -> dict[str, Array]:
        """What the transformers have requested, for all the rows held after the call."""
        front = self.pipeline.steps[:-1]
        metadata = self.rows.all().metadata() if self.rows.form.metadata else {}
        needs_weights = "sample_weight" not in metadata and routing.wants_weights(front)
        if needs_weights and ((weight := self.last.remaining.weight) != 1).any():
            metadata["sample_weight"] = weight
        if not metadata:
            return {}
        return {
            key: metadata[key] for key in routing.find_consumed(front, "fit_transform", metadata)
        }


def _has_scaler(chain: Chain) -> bool:
    return any(isinstance(leaf, Scaler) for leaf in list_leaves(chain))


def can_defer(estimator: Any) -> bool:
    """Whether the last step can take a scaler for a change of variables."""
    return bool(
        estimator._is_tuned_linear and estimator.solver == "auto" and estimator.fit_intercept
    )
