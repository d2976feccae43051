"""``CSVRGRegressor``."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import d2_tweedie_score, r2_score
from sklearn.utils import Tags

from cfsm_sklearn._data.blocks import compute_together
from cfsm_sklearn._data.datasets import unpack_dataset
from cfsm_sklearn._data.targets import Values
from cfsm_sklearn._estimators.base import CSVRGEstimator, read_only
from cfsm_sklearn._estimators.params import LOSS_RULES, RULES, Rule
from cfsm_sklearn._rows import Storage
from cfsm_sklearn._typing import Array


class CSVRGRegressor(MultiOutputMixin, RegressorMixin, CSVRGEstimator):
    """A regressor whose training rows can be added and removed.

    By default it is ridge regression, and after every call it is within ``tol`` of
    ``Ridge(alpha=alpha * total_weight)`` trained on the rows that it then holds. ``tol`` is a share
    of the targets' total variance. The loss is half the squared error, summed over the targets.

    The other parameters and attributes are those of :class:`CSVRGClassifier`, without
    ``class_weight``, ``unknown_classes`` and ``classes_``. With ``C`` and the squared error, the
    model is ``Ridge(alpha=1 / C)``.

    Parameters
    ----------
    loss : {"squared_error", "poisson", "gamma", "tweedie", "huber"}, default="squared_error"
        "poisson", "gamma" and "tweedie" are half the deviance under a log link, as in
        ``TweedieRegressor``. A module's output is then the log of the prediction. For any loss,
        the unit of ``tol`` is twice the loss of the best constant model.
    power : float, default=1.5
        Of "tweedie", from 1 (Poisson) to 2 (gamma).
    huber_delta : float, default=1.0
        The error, in the target's units, beyond which "huber" grows linearly.

    Attributes
    ----------
    coef_ : ndarray of shape (n_features,), or (n_targets, n_features) if ``y`` had two dimensions
    intercept_ : float, or ndarray of shape (n_targets,)

    Examples
    --------
    >>> from cfsm_sklearn import CSVRGRegressor
    >>> model = CSVRGRegressor().fit([[0], [1], [2], [3]], [0, 2, 4, 600])
    >>> model.partial_unfit([[3]], [600]).coef_.round(2)
    array([2.])
    """

    _rules: ClassVar[Mapping[str, Rule]] = RULES | LOSS_RULES
    _no_targets = Values()

    def __init__(
        self,
        module: Any = None,
        *,
        loss: Literal["squared_error", "poisson", "gamma", "tweedie", "huber"] = "squared_error",
        power: float = 1.5,
        huber_delta: float = 1.0,
        criterion: Any = None,
        optimizer: Any = None,
        alpha: float = 1e-4,
        C: float | None = None,
        l1_ratio: float = 0.0,
        bounds: Any = None,
        fit_intercept: bool = True,
        max_samples: int | None = None,
        max_age: Any = None,
        half_life: Any = None,
        solver: Literal["auto", "csvrg-pl", "sgd"] = "auto",
        tol: float = 1e-4,
        total_tol: float | None = 0.1,
        max_epochs: int | None = None,
        n_steps: int | Callable[[int], int] | None = None,
        batch_size: int | None = None,
        lr: float | None = None,
        lr_schedule: Literal["linear", "constant"] | Callable[[int], float] = "linear",
        refresh_fraction: float | None = None,
        forget: Literal["auto", "descend", "scrub", "rollback", "retrain"] = "auto",
        augment: Callable[[Any], Any] | None = None,
        device: Any = "auto",
        cuda_graphs: bool | Literal["auto"] = "auto",
        callbacks: list[Any] | None = None,
        early_stopping: bool = False,
        validation_fraction: float = 0.1,
        storage: Storage | None = None,
        random_state: int | np.random.RandomState | None = None,
        verbose: int = 0,
        **torch_params: Any,
    ) -> None:
        self._store_params(locals())

    def predict(self, X: Any) -> Array:
        """Predictions, with the shape that the first ``y`` had for each row."""
        return self._predict_from(X, lambda scores, targets: targets.decode(scores))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The R² of :meth:`predict`. Under the log link, D²: the share of deviance explained."""
        X, y = unpack_dataset(X, y)
        y, predicted, weight = compute_together(y, self.predict(X), sample_weight)
        if (power := self._get_fitted().model.family.power) is None:
            return r2_score(y, predicted, sample_weight=weight)
        columns = (np.asarray(one, float).reshape(len(one), -1).T for one in (y, predicted))
        scores = [
            d2_tweedie_score(*pair, sample_weight=weight, power=power)
            for pair in zip(*columns, strict=True)
        ]
        return float(np.mean(scores))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.loss in ("poisson", "gamma", "tweedie")
        return tags

    @property
    def coef_(self) -> Array:
        coef, _, targets = self._coefficients()
        return read_only(coef.reshape(*targets.shape, -1))

    @property
    def intercept_(self) -> Array | float:
        _, intercept, targets = self._coefficients()
        return read_only(intercept) if targets.shape else intercept[0]
