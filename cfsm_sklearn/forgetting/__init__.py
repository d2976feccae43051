"""Measure a removal against retraining, and publish a linear model with a guarantee."""

from cfsm_sklearn.forgetting._audit import audit_removal
from cfsm_sklearn.forgetting._release import certified_release

__all__ = ["audit_removal", "certified_release"]
