"""Features that bring a linear model near the accuracy of boosted trees.

``docs/tables.md`` is the guide, and has the method.
"""

from cfsm_sklearn.preprocessing._additive import AdditiveFeatures

__all__ = ["AdditiveFeatures"]

AdditiveFeatures.__module__ = __name__
