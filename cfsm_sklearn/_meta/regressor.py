"""``OnlineMetaRegressor``."""

from __future__ import annotations

from typing import Any, Self

from sklearn.base import MultiOutputMixin, RegressorMixin

from cfsm_sklearn._estimators.regressor import CSVRGRegressor
from cfsm_sklearn._meta.base import OnlineMetaEstimator
from cfsm_sklearn._training.turns import lock_to_train


class OnlineMetaRegressor(MultiOutputMixin, RegressorMixin, OnlineMetaEstimator):
    """Learns, from a stream of regression tasks, a network that suits the next from few rows.

    The parameters and attributes are those of :class:`OnlineMetaClassifier`, without ``classes_``.
    The loss is half the squared error, summed over the targets, and ``query_score`` is R².

    Examples
    --------
    >>> import numpy as np
    >>> from cfsm_sklearn import OnlineMetaRegressor
    >>> meta, X = OnlineMetaRegressor(random_state=0), np.linspace(-1, 1, 10)[:, None]
    >>> for slope in [1, -1, 2, -2] * 50:
    ...     meta = meta.partial_fit(X, slope * X[:, 0])
    >>> meta.adapt(X, 1.5 * X[:, 0]).score(X, 1.5 * X[:, 0]) > 0.8
    True
    """

    _adapted_kind = CSVRGRegressor

    def fit(self, X: Any, y: Any, tasks: Any = None) -> Self:
        """Drop all state, and learn from a table's tasks: see ``OnlineMetaClassifier.fit``."""
        with lock_to_train(self):
            return self._fit(X, y, tasks, None)

    def partial_fit(self, X: Any, y: Any, *, query: Any = None) -> Self:
        """Play one round, on one task: see ``OnlineMetaClassifier.partial_fit``."""
        with lock_to_train(self):
            return self._partial_fit(X, y, query, None)
