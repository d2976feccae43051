"""Measure a removal against retraining, and publish a linear model with a guarantee."""

from cfsm_sklearn.forgetting._audit import audit_removal
from cfsm_sklearn.forgetting._release import certified_release
from cfsm_sklearn.forgetting._report import RemovalAudit

__all__ = ["RemovalAudit", "audit_removal", "certified_release"]

# A pickle names its class's module. This one is public, so the private layout is free to change.
RemovalAudit.__module__ = __name__
