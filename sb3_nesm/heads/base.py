"""What ``train()`` asks of a network, whatever the action space."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch as th

from sb3_nesm.estimates import Estimates
from sb3_nesm.networks import Encoder, Quick, move_towards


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
    #: An estimate of the KL cost, (1/β) log(π/π0), of a step that follows the policy.
    cost: th.Tensor
    #: Whether the action is the one that the deterministic policy takes.
    likeliest: th.Tensor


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

    def tensors(self) -> list[th.Tensor]:
        """Everything that a lagged copy must follow: weights, normalisers and batch-norm statistics."""
        return [*self.parameters(), *(buffer for buffer in self.buffers() if buffer.is_floating_point())]

    def freeze_as(self, source: "Head") -> "Head":
        """Become a copy of a network that is never trained, and that a state dict holds as one vector."""
        move_towards(self.tensors(), source.tensors(), 1)
        self.register_state_dict_post_hook(_pack)
        self.register_load_state_dict_pre_hook(_unpack)
        return self.requires_grad_(False)

    @abstractmethod
    def value(self, obs: Any, base: Any, swapped: Any, estimates: Estimates) -> th.Tensor:
        """V(s)."""

    @abstractmethod
    def evaluate(self, obs: Any, actions: th.Tensor, base: Any, swapped: Any, estimates: Estimates) -> Evaluation:
        """Everything that the targets need."""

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
        """The outputs to regress on the targets, as a column for each critic, and any loss of the head's own."""

    @abstractmethod
    def act(self, obs: Any, base: Any, sharpness: float, deterministic: bool) -> th.Tensor:
        """The policy's actions: joint action numbers, or a Box scaled to [−1, 1]."""

    @abstractmethod
    def log_u(self, obs: Any, actions: Any, base: Any, swapped: Any, estimates: Estimates) -> th.Tensor:
        """βQ, for the given actions or else for all."""


# Saving and loading cost the same for each tensor, however small, and a policy has three frozen copies.
def _float_entries(head: Head, prefix: str) -> dict[str, th.Tensor]:
    named = (*head.named_parameters(prefix[:-1]), *head.named_buffers(prefix[:-1]))
    return {name: tensor for name, tensor in named if tensor.dtype == th.float32}


def _pack(head: Head, state: dict[str, Any], prefix: str, *_: Any) -> None:
    names = [name for name in _float_entries(head, prefix) if name in state]
    state[prefix + "packed"] = th.cat([state.pop(name).ravel() for name in names])


def _unpack(head: Head, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if prefix + "packed" in state:
        entries = _float_entries(head, prefix)
        pieces = state.pop(prefix + "packed").split([tensor.numel() for tensor in entries.values()])
        state.update({name: piece.view_as(entries[name]) for name, piece in zip(entries, pieces, strict=True)})
