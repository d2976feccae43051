"""The estimators' side of torch modules. Importing this imports torch and skorch."""

from cfsm_sklearn._network.model import NetworkModel

__all__ = ["NetworkModel"]
