"""What ``train()`` asks of a network, whatever the action space."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch as th

from sb3_nesm.estimates import Estimates
from sb3_nesm.networks import Encoder, Quick, move_towards
from sb3_nesm.packing import pack_module


class Evaluation(NamedTuple):
    """A network's view of replayed states and actions, as tensors or arrays. Values are in units of the scale."""

    #: V(s).
    value: Any
    #: The network's output for the action taken.
    output: Any
    #: Q(s,a). It differs from ``output`` where that includes PPI's prior.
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
    One copy of the eigenvector network.

    ``base`` below is the user's prior with any mask, as ``EVALPolicy.base`` gives it: ``None`` when uniform.
    ``swapped`` is the copy that PPI has made the prior, or ``None``.
    """

    encoder: Encoder

    def features(self, obs: Any) -> th.Tensor:
        """The features of a batch of observations."""
        encoder = self.encoder
        return encoder.forward(encoder.prepare(obs))

    @cached_property
    def tensors(self) -> list[th.Tensor]:
        """Everything that a lagged copy must follow: weights, normalisers and batch-norm statistics."""
        return [*self.parameters(), *(buffer for buffer in self.buffers() if buffer.is_floating_point())]

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        vars(self).pop("tensors", None)  # ``to`` makes new buffers
        return super()._apply(fn, recurse)

    def freeze_as(self, source: "Head") -> "Head":
        """Become a copy of a network that is never trained, and that a state dict holds as one vector."""
        move_towards(self.tensors, source.tensors, 1)
        pack_module(self)
        for tensor in self.tensors:
            tensor.requires_grad_(False)
        return self

    @abstractmethod
    def evaluation_inputs(self, actions: th.Tensor, base: Any) -> list[th.Tensor]:
        """What ``evaluate`` needs for each transition beside its observation."""

    @abstractmethod
    def evaluate(self, obs: Any, inputs: Any, swapped: Any, estimates: Estimates) -> Evaluation:
        """Everything that the targets need."""

    @abstractmethod
    def behaviour(self, obs: Any, *base: th.Tensor) -> Sequence[th.Tensor]:
        """The outputs that the exploring policy is made from."""

    @abstractmethod
    def spread(self, obs: Any, base: Any, estimates: Estimates) -> Spread:
        """What steers the temperatures."""

    @abstractmethod
    def fit_inputs(
        self, obs: Any, actions: th.Tensor, base: Any, swapped: Any, estimates: Estimates
    ) -> list[th.Tensor]:
        """What ``fit`` needs for each transition beside its observation."""

    @abstractmethod
    def fit(self, prepared: Any, inputs: Any, sharpness: th.Tensor) -> tuple[th.Tensor, th.Tensor | None]:
        """The outputs to regress on the targets, as a column for each critic, and any losses of the head's own."""

    @abstractmethod
    def act(self, obs: Any, base: Any, sharpness: float, deterministic: bool) -> th.Tensor:
        """The policy's actions: joint action numbers, or a Box scaled to [−1, 1]."""

    @abstractmethod
    def log_u(self, obs: Any, actions: Any, base: Any, swapped: Any, estimates: Estimates) -> th.Tensor:
        """βQ, for the given actions or else for all."""
