"""Every row's scores under the model that lacks it, for one objective."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator

import numpy as np

from cfsm_sklearn._linear.design import design_of
from cfsm_sklearn._linear.losses import Huber
from cfsm_sklearn._linear.objective import Found, LinearObjective
from cfsm_sklearn._linear.terms import Terms
from cfsm_sklearn._rows.base import group_places
from cfsm_sklearn._typing import Array
from cfsm_sklearn.inspection._hessian import inverse_hessian
from cfsm_sklearn.inspection._newton import Newton, Steps, magnitudes
from cfsm_sklearn.inspection._optimum import features_of
from cfsm_sklearn.inspection._refit import MAX_REFITS, MIN_REFITS, n_affordable, refit_without
from cfsm_sklearn.inspection._removal import Removal
from cfsm_sklearn.inspection._subject import Subject

#: Errors in the linear predictor, in ``unit``: one worth a refit, and the most that is reliable.
WORTH_A_REFIT, RELIABLE = 0.02, 0.25


class LeftOut:
    """``objective`` is at its optimum in ``w``."""

    def __init__(
        self,
        subject: Subject,
        objective: LinearObjective,
        w: Array,
        groups: Array | None,
        n_probes: int,
    ) -> None:
        if (objective.size if groups is None else len(np.unique(groups[subject.weight > 0]))) < 2:
            unit = "row" if groups is None else "id"
            raise ValueError(f"Only one {unit} has weight, so no model is left without it.")
        removal = Removal(subject.has_C, subject.is_balanced)
        inverse = inverse_hessian(objective, w, n_probes)
        self.newton = newton = Newton(objective, w, inverse, removal)
        self._subject, self._groups, loss = subject, groups, objective.loss
        #: The objective with the rows that have no weight, which get answers too.
        self.every_row = objective if subject.weight.all() else objective.with_weightless_rows()
        if groups is None:
            found = self.every_row.sweep(lambda terms: Found([[newton.steps(terms)]]))
            self.steps = Steps.joined(found.sums[0])
        else:
            self.steps = self._by_group(groups)
        self.unit = 1.0
        if loss.is_quadratic or isinstance(loss, Huber):
            residuals = (self.steps.scores - loss.targets(subject.y))[0, subject.weight > 0]
            spread = math.sqrt(
                np.mean(np.minimum(residuals**2, getattr(loss, "delta", np.inf) ** 2))
            )
            self.unit = max(spread, 1e-3 * math.sqrt(objective.null.unit))
        #: Whether a row's class would leave with it.
        self.is_last = self._is_last()
        self.steps.errors[self.is_last] = np.inf

    @property
    def scores(self) -> Array:
        """NaN where nothing is known."""
        is_known = np.isfinite(self.steps.errors) | self.is_last
        return np.where(is_known, self.steps.scores + self.steps.changes, np.nan)

    @property
    def reliable(self) -> Array:
        return self.steps.errors <= RELIABLE * self.unit

    @property
    def is_in_proportion(self) -> Array:
        """Whether the error is small beside the step, however long that is."""
        return self.steps.errors < RELIABLE * magnitudes(self.steps.changes)

    @property
    def is_doubtful(self) -> bool:
        return next(self._least_certain(), None) is not None

    def losses(self) -> Array:
        loss, subject = self.newton.objective.loss, self._subject
        losses = loss.value(self.scores, loss.targets(subject.y))
        if subject.labels is None:
            return losses
        return np.where(self.is_last | ~np.isin(subject.y, subject.model.active), np.inf, losses)

    def refine(self, each: Callable[[Array, Array], object] | None = None) -> None:
        """Refit without the least certain groups. ``each`` gets their rows and the weights."""
        steps, newton, penalty = self.steps, self.newton, self.newton.objective.penalty
        budget, misses = n_affordable(newton), []
        for number, rows in enumerate(self._least_certain()):
            is_unknown = np.isinf(steps.errors[rows]).any()
            if number >= (MAX_REFITS if is_unknown and not newton.inverse.n_probes else budget):
                break
            if not penalty.is_coercive and is_unknown and not np.isnan(steps.leverages[rows[0]]):
                continue  # these rows alone fix some coefficient, so without them it is arbitrary
            terms = self._terms_of(rows)
            w = refit_without(newton, terms, None if is_unknown else steps.duals[:, rows])
            if w is None:
                misses.append(np.inf)
                continue
            step, change = steps.changes[:, rows], terms.scores(w) - steps.scores[:, rows]
            if not is_unknown:
                misses.append(magnitudes(change - step).max() / magnitudes(step).max())
            steps.changes[:, rows], steps.errors[rows] = change, 0
            if each is not None:
                each(rows, w)
        if len(misses) >= MIN_REFITS:
            self._limit_errors(float(np.quantile(misses, 0.9, method="higher")))

    def _limit_errors(self, share: float) -> None:
        """The steps that were refitted were the least certain, and missed by about this ``share``
        of their length. The others are taken to do no worse."""
        errors, lengths = self.steps.errors, magnitudes(self.steps.changes)
        if self._groups is not None:
            longest = np.zeros(self._groups.max() + 1)
            np.fmax.at(longest, self._groups, lengths)
            lengths = longest[self._groups]
        np.fmin(errors, share * lengths, out=errors, where=np.isfinite(errors))

    def _least_certain(self) -> Iterator[Array]:
        errors = np.where(self.is_last, 0, self.steps.errors)
        doubtful = np.flatnonzero(errors > WORTH_A_REFIT * self.unit)
        doubtful = doubtful[np.argsort(-errors[doubtful], kind="stable")]
        if self._groups is None:
            return iter(doubtful[:, None])
        numbers = dict.fromkeys(self._groups[doubtful].tolist())
        return (np.flatnonzero(self._groups == number) for number in numbers)

    def _terms_of(self, rows: Array) -> Terms:
        return self.every_row.view_rows(self._subject.rows.take(rows))

    def _by_group(self, groups: Array) -> Steps:
        if not self.newton.objective.is_local:
            raise ValueError(
                f"by= needs the rows in this process, and {len(groups):,} of this size are too "
                "many to copy from the cluster. Leave it out, or fit a copy with storage=None."
            )
        order, parts = np.argsort(groups, kind="stable"), []
        by_size = [
            (size, order[run]) for size, run in group_places(np.bincount(groups)[groups[order]])
        ]
        design = design_of(features_of(self.every_row), self.every_row.intercept, False)
        y, loss = self._subject.y, self.newton.objective.loss
        table = Terms(design, y, loss.targets(y), self._subject.weight, self._subject.serials)
        for size, rows in by_size:
            parts.append(self.newton.steps(table.select(rows), size))
        places = np.argsort(np.concatenate([rows for _, rows in by_size]))
        return Steps(*(field[..., places] for field in Steps.joined(parts)))

    def _is_last(self) -> Array:
        subject = self._subject
        counts, has_weight = subject.problem.statistics.weighted_count, subject.weight > 0
        if subject.labels is None:
            return np.zeros_like(has_weight)
        codes = subject.y
        if self._groups is None:
            return has_weight & (counts[codes] == 1)
        pairs = np.unique(self._groups * len(counts) + codes, return_inverse=True)[1]
        return has_weight & (np.bincount(pairs, has_weight)[pairs] == counts[codes])
