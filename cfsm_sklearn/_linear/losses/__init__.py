"""Losses, as functions of a row's scores."""

from cfsm_sklearn._linear.losses.base import (
    JITTER,
    MAX_DEVIATION,
    ROUNDING,
    Loss,
    Remainder,
    gap_factor,
)
from cfsm_sklearn._linear.losses.classification import Logistic, Multinomial
from cfsm_sklearn._linear.losses.indicators import IndicatorLogistic, IndicatorSquares
from cfsm_sklearn._linear.losses.regression import Huber, RegressionLoss, Squared, Tweedie

__all__ = [
    "JITTER",
    "MAX_DEVIATION",
    "ROUNDING",
    "Huber",
    "IndicatorLogistic",
    "IndicatorSquares",
    "Logistic",
    "Loss",
    "Multinomial",
    "RegressionLoss",
    "Remainder",
    "Squared",
    "Tweedie",
    "gap_factor",
]
