"""Ready torch modules, and a transformer that turns a pretrained network into features."""

from cfsm_sklearn.modules._augment import RandomCropFlip
from cfsm_sklearn.modules._dense import MLP, Linear
from cfsm_sklearn.modules._encoder import FrozenEncoder
from cfsm_sklearn.modules._text import BertClassifier
from cfsm_sklearn.modules._units import _rescale_output
from cfsm_sklearn.modules._vision import Conv4, PreActResNet18, _PreActBlock

__all__ = [
    "MLP",
    "BertClassifier",
    "Conv4",
    "FrozenEncoder",
    "Linear",
    "PreActResNet18",
    "RandomCropFlip",
]

# A pickle names its class's module. This one is public, so the private layout is free to change.
for _name in (*__all__, _PreActBlock.__name__, _rescale_output.__name__):
    globals()[_name].__module__ = __name__
