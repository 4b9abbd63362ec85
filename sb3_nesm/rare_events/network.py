"""The network that holds both eigenvectors at every tilt."""

import torch as th
from torch import nn

from sb3_nesm.networks.layers import MLP
from sb3_nesm.networks.normalizers import Normalizer

WIDTH = 64
FLAG_GAIN = 2.0
# Products of features are used up to this many features, and with at most this gain.
MAX_PAIRED, PAIR_GAIN = 48, 0.25


class Network(nn.Module):
    """
    A perceptron plus a quadratic form, on standardised observations.

    The log of an eigenvector is often near a sum over pairs of features, which a perceptron is slow to find.

    :param sample: Flattened observations, which set the standardisation
    :param n_indices: The size of a Discrete observation space, and otherwise ``None``
    :param n_outputs: The number of outputs, which start at zero
    """

    def __init__(self, sample: th.Tensor, n_indices: int | None, n_outputs: int):
        super().__init__()
        n_features = sample.shape[1]
        self.normalizer = None if n_indices else Normalizer((n_features,))
        if self.normalizer:
            self.normalizer.update(sample, 1.0)
            # Standardised, a rare flag would be huge, and the few steps that have it would shake the whole network.
            flags = ((sample == 0) | (sample == 1)).all(0)
            self.shrink = th.where(flags, FLAG_GAIN / self.normalizer.gain, 1.0)
        sizes = [n_indices or n_features, WIDTH, WIDTH, n_outputs]
        self.perceptron = MLP(sizes, nn.ReLU, layer_norm=False, lookup=bool(n_indices))
        paired = not n_indices and n_features <= MAX_PAIRED
        self.pairs = nn.Parameter(th.zeros(n_features**2, n_outputs)) if paired else None
        #: The most numbers that one observation takes on its way through.
        self.breadth = max(n_features ** (1 + paired), WIDTH)

    def forward(self, observations: th.Tensor) -> th.Tensor:
        x = self.normalizer(observations) * self.shrink if self.normalizer else observations[:, 0]
        if self.pairs is None:
            return self.perceptron(x)
        gain = min(PAIR_GAIN, 2.5 / x.shape[1])
        return th.addmm(self.perceptron(x), (x[:, :, None] * x[:, None]).flatten(1), self.pairs, alpha=gain)
