"""What ``train()`` asks of a network, whatever the action space."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch as th
from torch import nn

from sb3_nesm.estimates import Estimates
from sb3_nesm.networks import Encoder


class Evaluation(NamedTuple):
    """A network's view of replayed states and actions, with values in units of the reward scale."""

    #: V(s).
    value: th.Tensor
    #: The network's output for the action taken.
    output: th.Tensor
    #: Q(s,a). It differs from ``output`` where that includes PPI's prior.
    q: th.Tensor
    #: log π(a|s).
    log_pi: th.Tensor
    #: The policy's entropy, and the exploring policy's distance from the prior, at some of the states.
    entropy: th.Tensor
    divergence: th.Tensor


class Head(nn.Module, ABC):
    """
    One copy of the eigenvector network.

    ``base`` below is the user's prior with any mask, as ``EVALPolicy.base`` gives it: ``None`` when uniform.
    ``swapped`` is the copy that PPI has made the prior, or ``None``.
    """

    encoder: Encoder

    def features(self, obs: Any) -> th.Tensor:
        """The features of a batch of observations."""
        encoder = self.encoder
        return encoder.forward(encoder.prepare(obs))

    def tensors(self) -> list[th.Tensor]:
        """Everything that a lagged copy must follow: weights, normalisers and batch-norm statistics."""
        return [*self.parameters(), *(buffer for buffer in self.buffers() if buffer.is_floating_point())]

    @abstractmethod
    def value(self, obs: Any, base: Any, swapped: Any, estimates: Estimates) -> th.Tensor:
        """V(s)."""

    @abstractmethod
    def evaluate(self, obs: Any, actions: th.Tensor, base: Any, swapped: Any, estimates: Estimates) -> Evaluation:
        """Everything that the targets need."""

    @abstractmethod
    def fit_inputs(
        self, obs: Any, actions: th.Tensor, base: Any, swapped: Any, estimates: Estimates
    ) -> list[th.Tensor]:
        """What ``fit`` needs for each transition beside its observation."""

    @abstractmethod
    def fit(self, prepared: Any, inputs: Any, sharpness: th.Tensor) -> tuple[th.Tensor, th.Tensor | None]:
        """The outputs to regress on the targets, as a column for each critic, and any loss of the head's own."""

    @abstractmethod
    def act(self, obs: Any, base: Any, sharpness: float, deterministic: bool) -> th.Tensor:
        """The policy's actions: joint action numbers, or a Box scaled to [−1, 1]."""

    @abstractmethod
    def log_u(self, obs: Any, actions: Any, base: Any, swapped: Any, estimates: Estimates) -> th.Tensor:
        """βQ, for the given actions or else for all."""
