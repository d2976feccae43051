"""Networks that only the benchmark of forgetting uses."""

from __future__ import annotations

from torch import Tensor, nn

from benchmarks.networks.tasks import N_TOKENS, N_WORDS


def make_dense_cnn() -> nn.Module:
    """Two small convolutions with batch norm, and a wide dense layer that memorises the rows."""
    layers: list[nn.Module] = []
    for channels, out in ((3, 16), (16, 32)):
        convolution = nn.Conv2d(channels, out, 3, padding=1)
        layers += [convolution, nn.BatchNorm2d(out), nn.ReLU(), nn.MaxPool2d(2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 10))


class Attention(nn.Module):
    """One transformer layer over a text's tokens, trained from scratch."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(N_WORDS, 32), nn.Embedding(N_TOKENS, 32)
        self.layer = nn.TransformerEncoderLayer(32, 2, 64, dropout=0, batch_first=True)
        self.out = nn.Linear(32, 4)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.out(self.layer(self.words(tokens) + self.places.weight).mean(dim=1))
