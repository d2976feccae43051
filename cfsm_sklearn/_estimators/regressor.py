"""``CSVRGRegressor``."""

from __future__ import annotations

from typing import Any

from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score

from cfsm_sklearn._estimators.base import CSVRGEstimator, read_only
from cfsm_sklearn._estimators.blocks import computed
from cfsm_sklearn._estimators.targets import Values
from cfsm_sklearn._typing import Array


class CSVRGRegressor(MultiOutputMixin, RegressorMixin, CSVRGEstimator):
    """A regressor whose training rows can be added and removed.

    By default it is ridge regression, and after every call it is within ``tol`` of
    ``Ridge(alpha=alpha * total_weight)`` trained on the rows that it then holds. ``tol`` is a share
    of the targets' total variance. The loss is half the squared error, summed over the targets.

    The parameters and attributes are those of :class:`CSVRGClassifier`, without ``class_weight``
    and ``classes_``.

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

    _no_targets = Values()

    def predict(self, X: Any) -> Array:
        """Predictions, with the shape that the first ``y`` had for each row."""
        return self._predicted(X, lambda scores, targets: targets.decode(scores))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The R² of :meth:`predict`."""
        y, predicted, weight = computed(y, self.predict(X), sample_weight)
        return r2_score(y, predicted, sample_weight=weight)

    @property
    def coef_(self) -> Array:
        coef, _, targets = self._coefficients()
        return read_only(coef.reshape(*targets.shape, -1))

    @property
    def intercept_(self) -> Array | float:
        _, intercept, targets = self._coefficients()
        return read_only(intercept) if targets.shape else intercept[0]
