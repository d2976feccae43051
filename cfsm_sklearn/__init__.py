"""scikit-learn estimators whose training data can change."""

from cfsm_sklearn import _collector

with _collector.pause_collector():
    from cfsm_sklearn._estimators.classifier import CSVRGClassifier
    from cfsm_sklearn._estimators.regressor import CSVRGRegressor
    from cfsm_sklearn._meta.classifier import OnlineMetaClassifier
    from cfsm_sklearn._meta.regressor import OnlineMetaRegressor
    from cfsm_sklearn._pipeline.pipeline import IncrementalPipeline, make_incremental_pipeline
    from cfsm_sklearn._saving.loading import load
    from cfsm_sklearn._saving.saving import save

__all__ = [
    "CSVRGClassifier",
    "CSVRGRegressor",
    "IncrementalPipeline",
    "OnlineMetaClassifier",
    "OnlineMetaRegressor",
    "load",
    "make_incremental_pipeline",
    "save",
]
__version__ = "0.3.0"

# A pickle names its class's module. This one is public, so the private layout is free to change.
for _name in __all__:
    globals()[_name].__module__ = __name__
