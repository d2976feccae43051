"""What each held row does to a linear model, and how sure its coefficients are.

These functions change nothing. ``docs/inspection.md`` is the guide, and has the method.
"""

from cfsm_sklearn.inspection._alpha_path import AlphaPath, alpha_path
from cfsm_sklearn.inspection._coef_table import CoefTable, coef_table
from cfsm_sklearn.inspection._influence import RowInfluence, row_influence
from cfsm_sklearn.inspection._leave_one_out import LeaveOneOut, leave_one_out
from cfsm_sklearn.inspection._prediction_interval import PredictionInterval, prediction_interval
from cfsm_sklearn.inspection._rank_pairs import RankedPairs, rank_pairs

__all__ = [
    "AlphaPath",
    "CoefTable",
    "LeaveOneOut",
    "PredictionInterval",
    "RankedPairs",
    "RowInfluence",
    "alpha_path",
    "coef_table",
    "leave_one_out",
    "prediction_interval",
    "rank_pairs",
    "row_influence",
]

for _name in __all__:
    globals()[_name].__module__ = __name__
