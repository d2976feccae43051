"""The covariance of the whitened gradient, from the rows' own gradients.

Let ``Z`` be a group's whitened rows times the roots of their Hessians, so that ``P = ZᵀZ`` adds up
to the identity over the groups. The fit shrinks the group's gradient ``g``, and ``(I - P)^-½ g``
undoes that: this is Bell and McCaffrey's correction, CR2, which for single rows is HC2. A
coefficient ``t`` owes ``tᵀPt`` of its variance to the group. The degrees of freedom count how many
groups share it, by Satterthwaite's rule.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from cfsm_sklearn._rows import Rows
from cfsm_sklearn._rows.base import group_places
from cfsm_sklearn._typing import Array
from cfsm_sklearn.inspection._hessian import weigh_roots
from cfsm_sklearn.inspection._newton import CHUNK
from cfsm_sklearn.inspection._unpenalised import Unpenalised

#: A group whose leverage is this near 1 fits itself exactly, and shows nothing of its noise.
EXACT_FIT = 1e-6
#: The share of a coefficient's variance that such groups may have.
MAX_UNSEEN = 0.05


class Sandwich(NamedTuple):
    meat: Array
    #: Of Student's t, for each coefficient. It is 0 where the rows cannot show the error.
    freedom: Array
    #: For each coefficient, about how many of the groups behind it have an event.
    n_events: Array


class _Groups(NamedTuple):
    """Some groups of rows, along the first axis."""

    gradients: Array
    #: A root ``A`` of each ``P``, with ``AᵀA = P``.
    roots: Array
    #: The mean of the rows' weights, weighted by themselves.
    weights: Array
    #: The rows' places.
    members: Array


def sum_gradients(fit: Unpenalised, rows: Rows, groups: Array) -> Array:
    """Return the sum of the outer products of the groups' gradients, with no correction."""
    parts = _read_groups(fit, rows, groups)
    return sum(part.gradients.T @ part.gradients for part in parts)  # type: ignore[return-value]


def correct_gradients(
    fit: Unpenalised, rows: Rows, groups: Array, contrasts: Array, is_event: Array
) -> Sandwich:
    """``groups`` has a number for each row, or -1 for no weight. ``contrasts`` has a line each."""
    rank, count = contrasts.shape[1], len(contrasts)
    contrasts = contrasts / np.linalg.norm(contrasts, axis=1, keepdims=True)
    meat, unseen, moments = np.zeros((rank, rank)), np.zeros(count), np.zeros((2, 2, count))
    events, delta = np.zeros(count), getattr(fit.objective.loss, "delta", None)
    for gradients, roots, weights, members in _read_groups(fit, rows, groups):
        leverages, axes = _diagonalise(roots)
        is_exact = leverages > 1 - EXACT_FIT
        gain = np.where(is_exact, 0, np.abs(1 - leverages) ** -0.5)
        factors = np.where(leverages > 1e-12, (gain - 1) / leverages, 0)
        along = factors * np.vecdot(axes, gradients[:, None])
        gradients = gradients + (along[:, None] @ axes)[:, 0]
        meat += gradients.T @ gradients
        shares = np.square(axes.reshape(-1, rank) @ contrasts.T).reshape(len(axes), -1, count)
        unseen += shares[is_exact].sum(axis=0)
        shares[is_exact] = 0
        shares = shares.sum(axis=1)
        has_event = is_event[members].any(axis=1)
        pulls = shares[has_event]
        if delta:  # beyond Huber's delta a row has no curvature, so its gradient tells its share
            slopes = gradients[has_event] @ contrasts.T / delta
            pulls = np.maximum(pulls, slopes**2 / weights[has_event, None])
        events += pulls.sum(axis=0)
        # If a weight is importance and not precision, the row's variance has it squared.
        for moment, share in zip(moments, (shares, shares * weights[:, None]), strict=True):
            moment += share.sum(axis=0), np.square(share).sum(axis=0)
    freedom = (moments[:, 0] ** 2 / moments[:, 1]).min(axis=0) - 1
    freedom = np.where(unseen <= MAX_UNSEEN, freedom, 0)
    return Sandwich(meat=meat, freedom=freedom, n_events=events * moments[0, 0] / moments[0, 1])


def _diagonalise(roots: Array) -> tuple[Array, Array]:
    """Return each ``P``'s eigenvalues, and a root whose lines are along its eigenvectors."""
    if roots.shape[1] == 1:
        return np.vecdot(roots, roots), roots
    values, vectors = np.linalg.eigh(roots @ roots.mT)
    return values, vectors.mT @ roots


def _read_groups(fit: Unpenalised, rows: Rows, groups: Array) -> Iterator[_Groups]:
    """Read groups of one size together, and a large group in pieces."""
    order = np.flatnonzero(groups >= 0)
    order = order[np.argsort(groups[order], kind="stable")]
    outputs, rank = fit.inverse.root.shape[1:]
    step = max(min(CHUNK // max(outputs * rank, 1), rows.max_take), 1)
    for size, run in group_places(np.bincount(groups[order])[groups[order]]):
        members, count = order[run].reshape(-1, size), max(step // size, 1)
        for first in range(0, len(members), count):
            some = members[first : first + count]
            gradients = np.zeros((len(some), rank))
            roots: Any = np.zeros((len(some), 0, rank))
            totals = np.zeros((2, len(some)))
            for start in range(0, size, step):
                slopes, lines, weights = _whiten(fit, rows, some[:, start : start + step])
                gradients += slopes
                roots = np.concatenate([roots, lines], axis=1)
                if roots.shape[1] > rank:
                    roots = np.linalg.qr(roots, mode="r")
                totals += weights.sum(axis=1), np.square(weights).sum(axis=1)
            yield _Groups(
                gradients=gradients, roots=roots, weights=totals[1] / totals[0], members=some
            )


def _whiten(fit: Unpenalised, rows: Rows, members: Array) -> tuple[Array, Array, Array]:
    """Return the gradient, the ``Z`` and the rows' weights of each line of ``members``."""
    objective, count = fit.objective, len(members)
    terms = objective.view_rows(rows.take(members.ravel()))
    whitened = fit.inverse.whiten(fit.inverse.restrict(terms.design))
    residual = terms.derivatives(objective.loss, fit.w)[0] * terms.weight
    slopes = np.einsum("ikp,ki->ip", whitened, residual).reshape(*members.shape, -1)
    lines = weigh_roots(objective.loss, terms, fit.w).transpose(2, 0, 1) @ whitened
    weights = terms.weight.reshape(count, -1)
    return slopes.sum(axis=1), lines.reshape(count, -1, whitened.shape[2]), weights
