"""A greedy search for the pairs whose surfaces would lower the loss most.

Let ``P`` be a surface's features, ``g`` the loss's gradient in their weights and ``H`` its Hessian
there, both of the summed loss, and ``λ`` the ridge penalty. One Newton step on those weights alone
lowers the objective by ``gᵀ(H + λ)⁻¹g / 2``. Noise would give ``φ tr(H (H + λ)⁻¹) / 2`` of that,
for the dispersion ``φ``, and the score is the difference. Once a pair is chosen, its step is taken
out of the gradient, so that a second pair gets no credit for the same pattern.
"""

from __future__ import annotations

import heapq
from collections.abc import Mapping
from itertools import combinations
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from scipy.linalg import cho_solve_banded, cholesky_banded

from cfsm_sklearn._jit import kernel
from cfsm_sklearn._typing import Array
from cfsm_sklearn.preprocessing._axes import Entries, multiply
from cfsm_sklearn.preprocessing._basis import Key, Term
from cfsm_sklearn.preprocessing._counts import count_values
from cfsm_sklearn.preprocessing._reading import Column, Values
from cfsm_sklearn.preprocessing._recipe import list_surface_terms, make_axes

Pair: TypeAlias = tuple[str, str]
#: After this many pairs, the others are scored once more and are not compared with each other.
N_GREEDY = 30
#: Those are chosen among this many pairs, whose coarse surfaces score best.
N_HOPEFUL = 200
#: The trace is the derivative of ``log det(λ + s H)`` in ``log s``, taken over this step.
STEP = 1e-3


class Output(NamedTuple):
    """For one output of the model, each row's weighted derivatives of the loss."""

    gradient: Array
    curvature: Array
    ridge: float
    dispersion: float
    #: Turns a fall in the summed loss into one in the mean loss.
    share: float


def search_pairs(
    variables: Mapping[str, Values], columns: list[Column], outputs: list[Output]
) -> dict[Pair, float]:
    """Return every pair's score, from the highest down."""
    search = _Search(variables, columns, outputs)
    waiting = list(combinations((name for name, axes in search.axes.items() if axes), 2))
    scores: dict[Pair, float] = {}
    hopeful = heapq.nlargest(N_HOPEFUL, waiting, lambda pair: search.score(pair, N_GREEDY))
    heap = sorted((-search.score(pair, 0), pair) for pair in hopeful)
    while waiting and len(scores) < N_GREEDY:
        rank = len(scores)
        # Scores seldom rise as pairs are chosen, so only the leader's needs to be up to date.
        pair, current = heapq.heappop(heap)[1], {}
        while True:
            if pair not in current:
                current[pair] = search.score(pair, rank)
            leader = heapq.heappushpop(heap, (-current[pair], pair))[1]
            if leader == pair:
                break
            pair = leader
        if current[pair] <= 0:
            break
        scores[pair] = search.score(pair, rank, takes_step=True)
        waiting.remove(pair)
    rest = {pair: search.score(pair, N_GREEDY) for pair in waiting}
    scores.update(sorted(rest.items(), key=lambda item: -item[1]))
    # A later pair that scores more only does so beside those before it.
    return dict(zip(scores, np.minimum.accumulate(list(scores.values())).tolist(), strict=True))


class _Search:
    def __init__(
        self, variables: Mapping[str, Values], columns: list[Column], outputs: list[Output]
    ) -> None:
        counts = {name: count_values(values) for name, values in variables.items()}
        self.axes = make_axes(counts, columns)
        self._variables, self._outputs = variables, outputs
        self._entries: dict[Key, Entries] = {}

    def score(self, pair: Pair, rank: int, takes_step: bool = False) -> float:
        """Score the best of the terms that the pair would get at this rank."""
        terms = list_surface_terms(self.axes, pair, rank)
        scores = [self._score_term(term, False) for term in terms]
        if takes_step:
            self._score_term(terms[int(np.argmax(scores))], True)
        return max(scores, default=0.0)

    def _score_term(self, term: Term, takes_step: bool) -> float:
        # The smaller axis goes second, where it sets the width of the Hessian's band.
        sizes = {key: self.axes[key[0]][key[1]].size for key in term.keys}
        small, large = sorted(sizes, key=sizes.__getitem__)
        first, second, score = self._evaluate(large), self._evaluate(small), 0.0
        for output in self._outputs:
            gradient, band = _accumulate(
                *first, *second, sizes[large], sizes[small], output.gradient, output.curvature
            )
            ridge = np.zeros((len(band), 1))
            ridge[0] = max(output.ridge / term.scale**2, 1e-9 * band[0].max())
            factor, stretched = (
                cholesky_banded(stretch * band + ridge, lower=True, check_finite=False)
                for stretch in (1, np.exp(STEP))
            )
            trace = 2 * np.log(stretched[0] / factor[0]).sum() / STEP
            step = cho_solve_banded((factor, True), gradient, check_finite=False)
            score += output.share * (gradient @ step - output.dispersion * trace) / 2
            if takes_step:
                index, value = multiply(first, second, sizes[small])
                move = (step.take(index, mode="clip") * value).sum(axis=0)
                np.subtract(output.gradient, output.curvature * move, out=output.gradient)
        return float(score)

    def _evaluate(self, key: Key) -> Entries:
        if key not in self._entries:
            values: Any = self._variables[key[0]]
            self._entries[key] = self.axes[key[0]][key[1]].evaluate(values)
        return self._entries[key]


@kernel
def _accumulate(
    first_index: Array,
    first_value: Array,
    second_index: Array,
    second_value: Array,
    n_first: int,
    n_second: int,
    gradient: Array,
    curvature: Array,
) -> tuple[Array, Array]:
    """Return a surface's gradient, and its Hessian's lower band as LAPACK stores it."""
    total = np.zeros(n_first * n_second)
    band = np.zeros(((len(first_index) - 1) * n_second + len(second_index), len(total)))
    index, value = np.empty(4, np.int64), np.empty(4)
    for row in range(len(gradient)):
        size = 0
        for a in range(len(first_index)):
            for b in range(len(second_index)):
                value[size] = first_value[a, row] * second_value[b, row]
                index[size] = first_index[a, row] * n_second + second_index[b, row]
                size += value[size] != 0
        for a in range(size):
            total[index[a]] += value[a] * gradient[row]
            for b in range(a, size):
                band[index[b] - index[a], index[a]] += value[a] * value[b] * curvature[row]
    return total, band
