"""scikit-learn estimators whose training data can change."""

from cfsm_sklearn._estimators.classifier import CSVRGClassifier
from cfsm_sklearn._estimators.regressor import CSVRGRegressor

__all__ = ["CSVRGClassifier", "CSVRGRegressor"]
__version__ = "0.1.0"
