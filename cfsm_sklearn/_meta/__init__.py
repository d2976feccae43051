"""Online meta-learning. Only ``learner`` and ``rounds`` import torch."""
