"""Check the estimators' parameters. This runs at every call, so it is kept quick."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Mapping
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from cfsm_sklearn._data.times import is_span
from cfsm_sklearn._rows import Storage


class Rule(NamedTuple):
    accepts: Callable[[Any], bool]
    description: str

    def __or__(self, other: Rule) -> Rule:
        def accepts(value: Any) -> bool:
            return self.accepts(value) or other.accepts(value)

        return Rule(accepts, f"{self.description} or {other.description}")


def _is_number(value: Any) -> bool:
    real = type(value) is float or (isinstance(value, Real) and not isinstance(value, bool))
    return real and math.isfinite(value)


def _is_integer(value: Any) -> bool:
    return type(value) is int or (isinstance(value, Integral) and not isinstance(value, bool))


def one_of(*options: str) -> Rule:
    return Rule(lambda v: isinstance(v, str) and v in options, " or ".join(map(repr, options)))


NONE = Rule(lambda v: v is None, "None")
FUNCTION = Rule(callable, "a function")
BOOLEAN = Rule(lambda v: isinstance(v, bool | np.bool_), "True or False")
COUNT = Rule(lambda v: _is_integer(v) and v >= 1, "an integer >= 1")
POSITIVE = Rule(lambda v: _is_number(v) and v > 0, "a finite number > 0")
NON_NEGATIVE = Rule(lambda v: _is_number(v) and v >= 0, "a finite number >= 0")
SEED = Rule(lambda v: _is_integer(v) and 0 <= v < 2**32, "an integer in [0, 2**32)")
GENERATOR = Rule(lambda v: isinstance(v, np.random.RandomState), "a numpy.random.RandomState")
WEIGHTS = Rule(
    lambda v: isinstance(v, Mapping) and all(map(NON_NEGATIVE.accepts, v.values())),
    "a dict from labels to finite weights >= 0",
)
SPAN = Rule(
    is_span,
    "a positive span of time: a timedelta, a number for times that are numbers, or a string such "
    "as '90D' or 'P90D', with its unit (months and years have no fixed length)",
)
BOUNDS = Rule(
    lambda v: isinstance(v, Mapping) or (isinstance(v, tuple | list | np.ndarray) and len(v) == 2),
    "a pair (lower, upper) or a dict from feature names to such pairs",
)
#: A network has torch check its device. The linear model must do without importing torch.
_DEVICE = re.compile(r"auto|(cpu|cuda)(:\d+)?|\d+")
DEVICE = Rule(lambda v: bool(_DEVICE.fullmatch(str(v))), "'auto', 'cpu', 'cuda' or 'cuda:N'")

MAKER = NONE | Rule(callable, "a class, function or instance")

RULES = {
    "module": MAKER,
    "criterion": MAKER,
    "optimizer": NONE | Rule(callable, "a torch optimizer class"),
    "augment": NONE | FUNCTION,
    "callbacks": NONE | Rule(lambda v: isinstance(v, list), "a list of skorch callbacks"),
    "early_stopping": BOOLEAN,
    "validation_fraction": Rule(lambda v: _is_number(v) and 0 < v < 1, "a number between 0 and 1"),
    "alpha": NON_NEGATIVE,
    "C": NONE | Rule(lambda v: POSITIVE.accepts(v) or v == math.inf, "a number > 0"),
    "l1_ratio": Rule(lambda v: _is_number(v) and 0 <= v <= 1, "a number from 0 to 1"),
    "bounds": NONE | BOUNDS,
    "cuda_graphs": one_of("auto") | BOOLEAN,
    "fit_intercept": BOOLEAN,
    "max_samples": NONE | COUNT,
    "max_age": NONE | SPAN,
    "half_life": NONE | SPAN,
    "solver": one_of("auto", "csvrg-pl", "sgd"),
    "tol": POSITIVE,
    "total_tol": NONE | POSITIVE,
    "max_epochs": NONE | COUNT,
    "n_steps": NONE | COUNT | FUNCTION,
    "batch_size": NONE | COUNT,
    "lr": NONE | POSITIVE,
    "lr_schedule": one_of("linear", "constant") | FUNCTION,
    "refresh_fraction": NONE | NON_NEGATIVE,
    "forget": one_of("auto", "descend", "scrub", "rollback", "retrain"),
    "storage": NONE | Rule(lambda v: isinstance(v, Storage), "a DaskStorage"),
    "random_state": NONE | SEED | GENERATOR,
    "verbose": Rule(lambda v: isinstance(v, int | np.integer) and bool(v >= 0), "an integer >= 0"),
}
LOSS_RULES = {
    "loss": one_of("squared_error", "poisson", "gamma", "tweedie", "huber"),
    "power": Rule(lambda v: _is_number(v) and 1 <= v <= 2, "a number from 1 to 2"),
    "huber_delta": POSITIVE,
}
CLASS_RULES = {
    "class_weight": NONE | one_of("balanced") | WEIGHTS,
    "unknown_classes": one_of("auto", "add", "raise"),
}


def check_linear_params(estimator: Any) -> None:
    if estimator.module is None and estimator.criterion is None:
        if estimator.device != "auto":
            check_params(estimator, {"device": DEVICE})
        if estimator.forget in ("scrub", "rollback"):
            raise ValueError(
                f"forget={estimator.forget!r} is for networks. The linear model reaches the "
                "retrained optimum under forget='auto'."
            )
        names = ("optimizer", "augment", "callbacks", "early_stopping")
        given = [n for n in names if getattr(estimator, n)]
        for name in (*given, *estimator._torch_params):
            raise ValueError(
                f"{name} applies only to a torch module. Pass one as module, such as "
                "cfsm_sklearn.modules.Linear."
            )


def check_params(estimator: object, rules: Mapping[str, Rule], owner: str = "") -> None:
    for name, rule in rules.items():
        value = getattr(estimator, name)
        if not rule.accepts(value):
            raise ValueError(
                f"The {name!r} parameter of {owner or type(estimator).__name__} must be "
                f"{rule.description}. Got {value!r} instead."
            )
