"""Cross-validation and backtests, with one model that goes from each training set to the next.

``docs/backtests.md`` is the guide.
"""

from cfsm_sklearn.model_selection._predict import cross_val_predict
from cfsm_sklearn.model_selection._validate import cross_validate

__all__ = ["cross_val_predict", "cross_validate"]

for _name in __all__:
    globals()[_name].__module__ = __name__
