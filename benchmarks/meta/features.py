"""ResNet-18 features of CIFAR-100's images."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torchvision.models import resnet18
from torchvision.transforms.functional import normalize, resize

from benchmarks.datasets import local
from benchmarks.networks.continual_data import load

SIDE, PER_CLASS = 64, 50


@torch.no_grad()
def load_features(data: Path | None) -> np.ndarray:
    """Return ImageNet features of 50 training images of each class, of shape (100, 50, 512)."""
    if path := local(data, "cifar100_resnet18_64px.npz"):
        return np.load(path)["X"].reshape(100, PER_CLASS, -1)
    network = resnet18().eval()
    network.load_state_dict(
        load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    )
    network.fc = torch.nn.Identity()
    images, y = load("cifar100", data, "train")
    rows = np.concatenate([np.flatnonzero(y == label)[:PER_CLASS] for label in np.unique(y)])
    parts = []
    for batch in torch.from_numpy(images[rows]).split(100):
        pixels = normalize(batch / 255, [0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
        parts.append(network(resize(pixels, [SIDE, SIDE])))
    return torch.cat(parts).numpy().reshape(100, PER_CLASS, -1)
