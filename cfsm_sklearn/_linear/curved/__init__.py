"""``solver="auto"`` for the linear model: CSVRG with curvature. ``docs/method.md`` explains it."""

from cfsm_sklearn._linear.curved.certify import gap_bound
from cfsm_sklearn._linear.curved.stage import curved_csvrg

__all__ = ["curved_csvrg", "gap_bound"]
