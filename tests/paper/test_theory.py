import math

import numpy as np
import pytest

from cfsm_sklearn import CSVRGRegressor
from cfsm_sklearn.theory import pl_parameters
from tests.helpers import reloaded


@pytest.mark.parametrize("stage", [1, 7, 10_000])
@pytest.mark.parametrize(
    "constants",
    [(2, 1, 1, 1, 1e-2), (3, 0.5, 9, 0.1, 1e-6), (1, 1, 1e-6, 1e4, 1e-3), (5, 1, 1, 1, 9)],
)
def test_each_term_of_the_proof_is_a_fifth_of_epsilon_at_most(constants, stage):
    L, mu, K, D, epsilon = constants
    settings = pl_parameters(*constants)
    c = 4 * L * (mu**2 + L**2) / mu**3

    def largest_term(T):
        return max(
            c**2 * L * K / (2 * stage * T**2),
            c**2 * L * D * math.sqrt(2 * epsilon / mu) / (stage * T**2),
            c**2 * L * epsilon / (mu * T**2),
            8 * L**3 * K * settings["refresh_fraction"] / (mu**2 * T),
            16 * L**3 * epsilon / (mu**3 * T),
        )

    T = settings["n_steps"](stage)
    assert largest_term(T) <= epsilon / 5 * (1 + 1e-12) < largest_term(T - 1.001)
    assert settings["lr_schedule"](3) == pytest.approx(2 / (mu * (3 + c)))


def test_the_settings_hold_the_gap_on_a_toy_problem_and_survive_pickling():
    y = np.random.default_rng(0).uniform(0, 1, 8)
    model = CSVRGRegressor(alpha=1, fit_intercept=False, **pl_parameters(2, 2, 1, 1, 1e-2))
    for i in range(8):
        model = reloaded(model.partial_fit([[1.0]], y[i : i + 1]))
        assert (model.coef_[0] - y[: i + 1].mean() / 2) ** 2 <= 1e-2


@pytest.mark.parametrize("constants", [(1, 2, 1, 1, 1), (1, 1, 0, 1, 1), (1, 1, 1, 1, math.nan)])
def test_impossible_constants_are_refused(constants):
    with pytest.raises(ValueError, match=r"must be|cannot exceed"):
        pl_parameters(*constants)
