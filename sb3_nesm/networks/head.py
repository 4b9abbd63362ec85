"""What ``train()`` asks of a network, whatever the action space."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_nesm.common.kernels import copy_all, move_towards
from sb3_nesm.networks.encoder import Encoder
from sb3_nesm.networks.layers import Quick

# Values are several times a typical reward, and this gain on V lets a network reach them sooner.
VALUE_GAIN = 3.0


class Temperatures(NamedTuple):
    """What a pass reads beside the weights: numbers, or tensors in a compiled graph."""

    #: β times the reward scale.
    sharpness: Any
    #: The same at PPI's last swap.
    swapped_sharpness: Any
    #: The share of the original prior in PPI's.
    prior_floor: Any


class Evaluation(NamedTuple):
    """A network's view of replayed states and actions, as tensors or arrays. Values are in units of the scale."""

    #: V(s) = (1/β) log χ(s).
    value: Any
    #: The network's output for the action taken.
    output: Any
    #: Q(s,a) = (1/β) log u(s,a). It differs from ``output`` where that includes PPI's prior.
    q: Any
    #: log π(a|s).
    log_pi: Any
    #: An estimate of the KL cost, (1/β) log(π/π0), of a step that follows the policy.
    cost: Any
    #: Whether the action is the one that the deterministic policy takes.
    likeliest: Any


class Spread(NamedTuple):
    """How soft the policies are, on average over some states."""

    #: The policy's entropy, in nats.
    entropy: float
    #: For discrete actions, the share of the base prior's entropy that the exploring policy has given up.
    #: For a Box, the policy's KL from the base prior, for each dimension.
    divergence: float
    #: The base prior's entropy, as a share of the uniform policy's.
    prior_softness: float = 1.0


class Head(Quick, ABC):
    """
    One copy of the eigenvector network. It takes and gives actions in a code of its own.

    ``base`` below is the user's prior with any mask, as ``EVALPolicy.base`` gives it: ``None`` when uniform.
    ``swapped`` is the copy that PPI has made the prior, or ``None``.
    """

    encoder: Encoder
    #: The number of action dimensions that are decided one by one.
    n_dimensions = 1
    #: Roughly how many numbers a replayed step takes in ``fit_inputs``, and on its way through the network.
    input_numbers, hidden_numbers = 1, 1

    def features(self, obs: Any) -> th.Tensor:
        """The features of a batch of observations."""
        encoder = self.encoder
        return encoder.forward(encoder.prepare(obs))

    def tensors(self) -> list[th.Tensor]:
        """The weights, and then the buffers."""
        return [*self.parameters(), *self.buffers()]

    def observe(self, obs: Any, actions: th.Tensor, weight: float) -> None:
        """Update the normalisers from a batch."""
        self.encoder.observe(obs, weight)

    def output_weights(self) -> list[th.Tensor]:
        """The weights that Q is linear in, and that follow a change of its unit."""
        return []

    def ridge_shares(self) -> dict[th.Tensor, float]:
        """The weights that bear more or less of the L2 penalty than the rest, and by what factor."""
        return {}

    def settle(self) -> None:
        """Called after each round of gradient steps."""

    @abstractmethod
    def encode(self, stored: np.ndarray) -> np.ndarray:
        """A batch of the replay buffer's actions, in this head's code."""

    @abstractmethod
    def to_env(self, actions: np.ndarray) -> np.ndarray:
        """A batch of this head's actions, as the environment takes them."""

    def evaluation_inputs(self, actions: th.Tensor, base: Any, greedy: bool) -> list[th.Tensor]:
        """What ``evaluate`` needs beside the observations. With ``greedy``, a sampled V takes the likeliest action."""
        return [actions] if base is None else [actions, base]

    @abstractmethod
    def evaluate(self, obs: Any, inputs: Any, swapped: Any, temperatures: Temperatures) -> Evaluation:
        """Everything that the targets need."""

    @abstractmethod
    def behaviour(self, obs: Any, *inputs: th.Tensor) -> Sequence[th.Tensor]:
        """What the exploring policy asks of the network."""

    @abstractmethod
    def spread(self, obs: Any, actions: th.Tensor, base: Any, sharpness: float, exploring: float) -> Spread:
        """What steers the temperatures, given the policy's sharpness and the exploring one's."""

    @abstractmethod
    def fit_inputs(self, actions: th.Tensor, base: Any) -> list[th.Tensor]:
        """What ``fit`` needs beside the observations."""

    @abstractmethod
    def fit(self, prepared: Any, inputs: Any, sharpness: th.Tensor) -> th.Tensor:
        """The outputs to regress on the targets, as a column for each critic."""

    @abstractmethod
    def act(self, obs: Any, base: Any, sharpness: float, deterministic: bool) -> th.Tensor:
        """The policy's actions."""

    @abstractmethod
    def log_u(self, obs: Any, actions: Any, base: Any, swapped: Any, temperatures: Temperatures) -> th.Tensor:
        """βQ, for the given actions or else for all."""


@th.no_grad()
def follow(copy: Sequence[th.Tensor], source: Sequence[th.Tensor], weight: float) -> None:
    """Move one network's ``tensors`` a share of the way to another's. Counters, masks and indices are copied."""
    for floating in True, False:
        if pairs := [pair for pair in zip(copy, source, strict=True) if pair[0].is_floating_point() == floating]:
            slow, fast = zip(*pairs, strict=True)
            move_towards(slow, fast, weight) if floating else copy_all(slow, fast)
