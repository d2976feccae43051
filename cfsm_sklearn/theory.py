"""The settings under which the paper proves that CSVRG-PL holds a gap."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

__all__ = ["pl_parameters"]


def pl_parameters(L: float, mu: float, K: float, D: float, epsilon: float) -> dict[str, Any]:
    """Theorem 2's settings, as keyword arguments for the estimators.

    With them, and one row a call, the expected gap is at most ``epsilon`` after every call. They
    suit toy problems only: ``L / mu = 100`` asks for 8e7 steps a call.

    Parameters
    ----------
    L : float
        The smoothness of each row's loss, penalty included.
    mu : float
        The Polyak-Łojasiewicz constant of the objective at every stage. At most ``L``.
    K : float
        Assumption 2: the optima of stages ``j < i`` are within ``sqrt(K (i - j) / i)``.
    D : float
        Assumption 1: a row's gradient at an earlier optimum has a norm of at most ``L * D``.
    epsilon : float
        The gap to hold.

    Returns
    -------
    dict
        ``solver``, ``batch_size``, ``refresh_fraction`` (the paper's α), ``n_steps`` (T_i) and
        ``lr_schedule`` (γ_t). They can be pickled.

    Notes
    -----
    Where the paper's statement and its proof differ, this follows the proof. With
    ``c = 4 L (mu² + L²) / mu³`` and ``B = 40 L³ K / mu²``: ``γ_t = 2 / (mu (t + c))``,
    ``α = sqrt(epsilon / B)``, and ``T_i`` is the largest of ``c sqrt(5 L K / (2 i epsilon))``,
    ``c sqrt(5 L D sqrt(2 / (mu epsilon)) / i)``, ``c sqrt(5 L / mu)``, ``sqrt(B / epsilon)`` and
    ``80 L³ / mu³``.

    Examples
    --------
    >>> from cfsm_sklearn import CSVRGRegressor
    >>> from cfsm_sklearn.theory import pl_parameters
    >>> settings = pl_parameters(L=2, mu=1, K=1, D=1, epsilon=0.01)
    >>> settings["n_steps"](1), settings["n_steps"](100)
    (895, 640)
    >>> model = CSVRGRegressor(alpha=1, fit_intercept=False, **settings)
    """
    for name, value in {"L": L, "mu": mu, "K": K, "D": D, "epsilon": epsilon}.items():
        if not 0 < value < math.inf:
            raise ValueError(f"{name} must be a finite number > 0, got {value!r}.")
    if mu > L:
        raise ValueError(f"mu cannot exceed L, got mu={mu!r} and L={L!r}.")
    c = 4 * L * (mu**2 + L**2) / mu**3
    drift = 40 * L**3 * K / mu**2
    early = c * math.sqrt(5 * L * max(K / (2 * epsilon), D * math.sqrt(2 / (mu * epsilon))))
    least = max(c * math.sqrt(5 * L / mu), math.sqrt(drift / epsilon), 80 * L**3 / mu**3)
    return {
        "solver": "csvrg-pl",
        "batch_size": 1,
        "refresh_fraction": math.sqrt(epsilon / drift),
        "n_steps": partial(_n_steps, early, least),
        "lr_schedule": partial(_step_size, mu, c),
    }


# Saved estimators refer to these two by name.
def _n_steps(early: float, least: float, stage: int) -> int:
    return math.ceil(max(early / math.sqrt(stage), least))


def _step_size(mu: float, c: float, step: int) -> float:
    return 2 / (mu * (step + c))
