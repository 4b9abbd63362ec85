"""What the factored head learns once for all its dimensions, from each one's own part of the observation."""

import math

import numpy as np
import torch as th
from torch import nn

from sb3_nesm.networks.layers import uniform

WIDTH, NORM_EPSILON = 32, 1e-3
# Every dimension sees the features that are left over, but no more than this, lest the cost grow as their square.
MOST_LEFT_OVER = 16


def own_numbers(n_features: int, n: int) -> np.ndarray:
    """
    The features that each of ``n`` dimensions may own, as a row of indices.

    They are its block if the features are listed by dimension, its stride if they are listed by kind, and any that are
    left over at the end, which all dimensions see.
    """
    each = n_features // n
    places = np.arange(n * each)
    strided = places.reshape(each, n).T[:, : each * (each > 1)]
    left_over = np.arange(n * each, n_features)[-MOST_LEFT_OVER:]
    return np.hstack([places.reshape(n, each), strided, np.tile(left_over, (n, 1))])


class Local(nn.Module):
    """
    One small layer that serves every dimension, so that each step is as many examples as there are dimensions.

    :param n_features: The number of features, at least ``n``
    :param n: The number of dimensions
    :param n_choices: The most choices in one
    :param context_width: The width of the head's context
    :param activation_fn: The activation
    :param norm: Whether to normalise the layer. Unbounded, the values of rare states can feed on each other.
    """

    index: th.Tensor

    def __init__(
        self, n_features: int, n: int, n_choices: int, context_width: int, activation_fn: type[nn.Module], norm: bool
    ):
        super().__init__()
        self.norm = norm
        self.register_buffer("index", th.tensor(own_numbers(n_features, n)), persistent=False)
        self.activation, n_in = activation_fn(), self.index.shape[1]
        self.weight, self.bias = uniform(n_in, WIDTH, n_in), uniform(n_in, WIDTH, 1)
        self.output = uniform(math.inf, 1 + n_choices, WIDTH)
        #: Where a dimension departs from the others.
        self.own_bias, self.own_output = uniform(math.inf, n, WIDTH, 1), uniform(math.inf, n, 1 + n_choices, WIDTH)
        #: What the dimensions share of the head's ``chosen`` and ``readout``.
        self.chosen, self.readout = uniform(n, n_choices, context_width), uniform(math.inf, n_choices, context_width)

    def shared(self) -> list[th.Tensor]:
        """The weights that every dimension trains."""
        return [self.weight, self.bias, self.output, self.chosen, self.readout]

    def forward(self, features: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """Its share of V, and of the scores in shape (dimensions, batch, choices)."""
        # The batch is the last axis, since the others are too short to vectorise.
        parts = features.T.index_select(0, self.index.flatten()).unflatten(0, self.index.shape)
        hidden = self.weight.expand(len(parts), -1, -1).bmm(parts) + (self.bias + self.own_bias)
        if self.norm:
            hidden = hidden * (hidden.square().mean(1, keepdim=True) + NORM_EPSILON).rsqrt()
        outputs = (self.output + self.own_output).bmm(self.activation(hidden))
        return outputs[:, 0].sum(0), outputs[:, 1:].mT
