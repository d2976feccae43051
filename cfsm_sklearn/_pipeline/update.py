"""Carry one edit of the rows through the transformers and the last step, and commit it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from sklearn import config_context
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags

from cfsm_sklearn._estimators.commits import commit
from cfsm_sklearn._estimators.last_step import Edit, LastStep, Pending
from cfsm_sklearn._pipeline import fitting, routing
from cfsm_sklearn._pipeline.following.flow import EXACT_ROWS, Call, Flow, Lazy, native
from cfsm_sklearn._pipeline.following.tree import Chain
from cfsm_sklearn._pipeline.held import Followers, Held, Steps, is_step
from cfsm_sklearn._pipeline.raw.form import Raw
from cfsm_sklearn._pipeline.raw.store import RawRows
from cfsm_sklearn._typing import Array

#: The pipeline's steps and record after a call, and the last step's part unless it is empty.
Outcome = tuple[Steps, Held | None, Pending | None]


@dataclass(frozen=True)
class Update:
    #: It is only read, until the commit.
    pipeline: Any
    last: LastStep
    #: None before the first rows.
    held: Held | None
    edit: Edit
    #: All of the call's rows, whether or not they get in.
    given: Raw | None = None

    def apply(self) -> Any:
        """Returns the pipeline."""
        steps, held, pending = self._outcome()
        assignment = self.pipeline, {"steps": steps, "_held": held}
        if pending is None:
            commit(None, None, [assignment])
        else:
            pending.commit(assignment)
        return self.pipeline

    def _outcome(self) -> Outcome:
        held, edit = self.held, self.edit
        if edit.empties:
            return fitting.clones(self.pipeline.steps), None, None
        if held is None or edit.method == "refit":
            return self._refitted()
        if edit.is_idle:
            return self._idle()
        if edit.retrains or not held.n_fitted:
            return self._refitted()
        if self._is_followed:
            return self._followed()
        if self._fraction is None:
            return self._carried_on()
        ways = [self._carried_on, self._refitted]
        first, second = reversed(ways) if self._is_due(self._fraction) else ways
        try:
            return first()
        except ValueError as error:
            try:
                return second()
            except ValueError:
                raise error from None

    def _followed(self) -> Outcome:
        """With the transformers kept equal to a fresh fit."""
        held, edit, last = self._held, self.edit, self.last
        followers, rows = held.followers, self._rows
        if followers is None or not followers.follow(self._front) or self._metadata:
            return self._refitted()
        if rows.form.dtypes != held.raw_rows().form.dtypes:
            return self._refitted()  # a step may treat the new ones otherwise
        slack = last.penalty_slack() if rows.size > EXACT_ROWS else 0.0
        while True:
            stays = Lazy(lambda: self._before.others_than(edit.removed))
            call = Call(rows.size, len(edit.added), stays, Lazy(edit.y), slack, self._is_due(1))
            if (followed := self._follow(followers.chain(), call)) is None:
                return self._refitted()  # scikit-learn's own fit copes, or says what is wrong
            (chain, pending), lag = followed, max(call.lags, default=0.0)
            # The new weights may leave less room than the old ones did.
            if not lag or lag <= (room := last.penalty_slack(pending)):
                break
            slack = min(room, slack) / 2
        held = replace(self._counted(pending), followers=Followers.of(chain, lag))
        if call.is_due:
            held = replace(held, n_fitted=rows.size, n_added=0, n_removed=0)
        return [*chain.step.steps, (self._name, pending.estimator)], held, pending

    def _follow(self, chain: Chain, call: Call) -> tuple[Chain, Pending] | None:
        edit, last, added = self.edit, self.last, self._added
        removed = Lazy(lambda: self._before.at(edit.removed)) if len(edit.removed) else None
        flow = Flow(Lazy(lambda: added) if added else None, removed, Lazy(self._rows.all))
        try:
            chain, flow = chain.follow(flow, call, Lazy(lambda: last.features(edit)))
            changed = flow.held if flow.remap else flow.added
            X = changed and native(changed())
        except (ValueError, TypeError):
            return None
        if getattr(X, "shape", ())[1:] == (0,):
            return None
        edit = (edit.with_refit() if call.refitted else edit).with_warnings(*call.warnings)
        names = self._names(chain.step.steps)
        if flow.remap is None:
            return chain, last.advanced(edit, X, names)
        return chain, last.remapped(edit, X, flow.remap, names)

    def _idle(self) -> Outcome:
        """No row changes, but the steps may have new parameters."""
        held, last = self._held, self.last
        is_current = held.followers and held.followers.follow(self._front)
        if held.serving or (self._is_followed and held.n_fitted and not is_current):
            return self._refitted()
        pending = last.advanced(
            self.edit, None, self._names(self._front) if held.n_fitted else None
        )
        lag = held.followers.lag if held.followers and self._is_followed else 0
        if lag and lag > last.penalty_slack(pending):
            return self._refitted()
        return self.pipeline.steps, replace(held, mark=pending.mark), pending

    def _carried_on(self) -> Outcome:
        """With the transformers as they are."""
        held, edit, X = self._held, self.edit, None
        if self._added is not None:
            self._added.form.check_time_units(held.raw_rows().form)
            X = transformed(self._front, self._added)
        if self._keeps_network and self._front and self._is_due(10) and not self._was_due(10):
            edit = edit.with_warnings(
                f"The transformers were fitted on only {held.n_fitted} rows. refit() would fit "
                "them on all that are held, and train the network afresh."
            )
        pending = self.last.advanced(edit, X, self._names(self._front))
        return self.pipeline.steps, replace(self._counted(pending), followers=None), pending

    def _refitted(self) -> Outcome:
        """With every step fitted from the start."""
        edit, rows = self.edit.with_refit(), self._rows.renumbered()
        raw, y, pending = rows.all(), self.edit.y(), []

        def train(front: Steps, X: Any) -> Any:
            pending.append(self.last.restarted(edit, X, self._names(front)))
            return pending[0].previewed()

        try:
            steps = fitting.fitted(self.pipeline, raw, y, self._metadata, train)
        except fitting.CannotFitError as failure:
            error = failure.error
        else:
            held = Held(rows.form, rows, pending[0].mark, rows.size)
            return steps, replace(held, followers=Followers(steps[:-1])), pending[0]
        if not self._may_wait(error, raw, y):
            raise error
        message = (
            f"The rows are held, but the transformers cannot be fitted on {rows.size}: {error}"
        )
        waiting = self.last.waiting(edit.with_warnings(message))
        held = Held(rows.form, rows, waiting.mark, 0, holder=waiting.estimator, why=str(error))
        return fitting.clones(self.pipeline.steps), held, waiting

    def _may_wait(self, error: ValueError, raw: Raw, y: Array) -> bool:
        held, edit = self.held, self.edit
        if held is not None and edit.method == "partial_unfit":
            # A deletion is never refused. Where old transformers may serve, they do.
            return self._is_followed or edit.retrains or not held.n_fitted
        is_starting = edit.method == "partial_fit" and (held is None or held.why is not None)
        return is_starting and fitting.more_rows_may_help(error, self._front, raw, y)

    @property
    def _held(self) -> Held:
        assert self.held is not None
        return self.held

    @property
    def _front(self) -> Steps:
        return self.pipeline.steps[:-1]

    @property
    def _name(self) -> str:
        return self.pipeline.steps[-1][0]

    @cached_property
    def _added(self) -> Raw | None:
        given, entering = self.given, self.edit.entering
        if given is None or not len(self.edit.added):
            return None
        return given if entering is None else given.take(entering)

    @cached_property
    def _before(self) -> RawRows:
        """The rows held before the call, in a form that has room for those added."""
        if self._added is None:
            return self._held.raw_rows()
        form = self._added.form
        return RawRows(form) if self.held is None else self.held.raw_rows().widened(form)

    @cached_property
    def _rows(self) -> RawRows:
        """Those held after it."""
        rows, edit = self._before.without(self.edit.removed), self.edit
        if self._added is not None:
            rows = rows.adding(self._added, edit.added)
        if not rows.form.has_categories:
            return rows
        if self.given is not None and edit.entering is not None:
            rows = rows.pruned(self.given)
        return rows.pruned(self._before.at(edit.removed)) if len(edit.removed) else rows

    @cached_property
    def _metadata(self) -> dict[str, Array]:
        """What the transformers have requested, for all the rows held after the call."""
        metadata = self._rows.all().metadata() if self._rows.form.metadata else {}
        needs_weights = "sample_weight" not in metadata and routing.wants_weights(self._front)
        if needs_weights and ((weight := self.edit.sample_weight()) != 1).any():
            metadata["sample_weight"] = weight
        wanted = routing.consumed(self._front, "fit_transform", metadata)
        return {key: metadata[key] for key in wanted}

    @property
    def _is_followed(self) -> bool:
        return self.pipeline.refit_fraction == "auto" and self.last.is_linear

    @property
    def _keeps_network(self) -> bool:
        return self.pipeline.refit_fraction == "auto" and self.last.estimator.module is not None

    @property
    def _fraction(self) -> float | None:
        if self.pipeline.refit_fraction != "auto":
            return self.pipeline.refit_fraction
        learns = any(get_tags(step).requires_fit for _, step in self._front if is_step(step))
        return 1 if learns and not self._keeps_network else None

    def _is_due(self, fraction: float) -> bool:
        held, edit = self._held, self.edit
        changed = max(held.n_added + len(edit.added), held.n_removed + len(edit.removed))
        return changed >= fraction * held.n_fitted

    def _was_due(self, fraction: float) -> bool:
        return max(self._held.n_added, self._held.n_removed) >= fraction * self._held.n_fitted

    def _counted(self, pending: Pending) -> Held:
        held, edit, rows = self._held, self.edit, self._rows
        n_added, n_removed = held.n_added + len(edit.added), held.n_removed + len(edit.removed)
        return Held(rows.form, rows, pending.mark, held.n_fitted, n_added, n_removed)

    def _names(self, front: Steps) -> Array | None:
        return feature_names(front, self._rows.form.names) if self.last.needs_names else None


def transformed(front: Steps, rows: Raw) -> Any:
    """``Pipeline.transform`` would refuse a last transformer that has nothing to fit."""
    X, metadata = rows.native(), rows.metadata()
    for name, step in front:
        if wanted := routing.consumed([(name, step)], "transform", metadata):
            with config_context(enable_metadata_routing=True):
                alone = Pipeline([(name, step), ("end", "passthrough")])
                X = alone.transform(X, **{key: metadata[key] for key in wanted})
        elif is_step(step):
            X = step.transform(X)
    return X


def feature_names(front: Steps, columns: tuple[Any, ...]) -> Array | None:
    """Those of the transformers' output, if they all give names."""
    if not any(is_step(step) for _, step in front):
        return np.array(columns, object) if columns else None
    try:
        return np.asarray(Pipeline(front).get_feature_names_out(), object)
    except AttributeError:
        return None
