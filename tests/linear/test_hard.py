"""A seeded part of ``make gaps``."""

import itertools

import numpy as np
import pytest

from benchmarks.linear.hard import FAMILIES, checked_calls


@pytest.mark.parametrize("seed", [1000, 1001])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_true_gap_is_within_the_bound_and_that_within_tol(name, seed):
    case = FAMILIES[name](rng := np.random.default_rng(seed))
    for call in itertools.islice(
        checked_calls(case, rng), 3 if name in ("separable", "many_weights") else 26
    ):
        assert call.gap - 1e-13 <= call.bound <= call.tol
        assert not call.warned
