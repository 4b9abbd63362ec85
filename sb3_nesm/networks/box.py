"""The head for continuous actions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_nesm.common.actions import Scaling
from sb3_nesm.eval.equations import gaussian_log_density, squash_log_density
from sb3_nesm.networks.encoder import Encoder
from sb3_nesm.networks.head import VALUE_GAIN, Evaluation, Head, Spread, Temperatures
from sb3_nesm.networks.layers import MLP, PlainCritics, ResidualCritics
from sb3_nesm.networks.normalizers import Normalizer

# The standard deviation, before the squash, that is closest to uniform after it. The actor starts there.
UNIFORM_LOG_STD = math.log(0.87)
MIN_LOG_STD, MAX_LOG_STD = -9.0, 1.5
# Actions are kept this far inside the box, where tanh can be inverted.
EDGE = 1 - 1e-6

#: The mean and the log of the standard deviation, before the squash.
Gaussian = tuple[th.Tensor, th.Tensor]


def unsquash(actions: th.Tensor) -> th.Tensor:
    """The inverse of tanh, finite at the edges of the box."""
    return actions.clamp(-EDGE, EDGE).atanh()


def _log_density(gaussian: Gaussian, x: th.Tensor) -> th.Tensor:
    mean, log_std = gaussian
    return gaussian_log_density((x - mean) * (-log_std).exp(), log_std)


def _draw(policy: Gaussian, prior: Any, noise: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """An action, and log(π/π0) there. No prior means uniform over the box, so that θ is free of the actions' units."""
    mean, log_std = policy
    x = th.addcmul(mean, log_std.exp(), noise)
    return x.tanh(), gaussian_log_density(noise, log_std) - (_log_density(prior, x) if prior else squash_log_density(x))


class BoxHead(Head):
    """
    Critics give Q(s,a). A squashed Gaussian actor, trained towards π0·u, gives the policy and estimates V.

    :param encoder: The observation encoder, which only the critics train
    :param scaling: The action space. Actions are scaled to [−1, 1].
    :param actor_arch: The actor's hidden widths
    :param critic_arch: The critics' hidden widths
    :param activation_fn: Their activation
    :param layer_norm: Whether to normalise the hidden layers
    :param n_critics: The number of critics. Q is the least of them.
    :param residual: Whether the critics are :class:`ResidualCritics`, which see standardised actions
    """

    def __init__(
        self,
        encoder: Encoder,
        scaling: Scaling,
        actor_arch: list[int],
        critic_arch: list[int],
        activation_fn: type[nn.Module],
        layer_norm: bool,
        n_critics: int,
        residual: bool,
    ):
        super().__init__()
        self.encoder, self.scaling, self.n_dimensions = encoder, scaling, scaling.n_dimensions
        self.actor = MLP([encoder.features_dim, *actor_arch, 2 * self.n_dimensions], activation_fn, layer_norm)
        sizes = [encoder.features_dim + self.n_dimensions, *critic_arch]
        self.critics: Any
        if residual:
            self.critics = ResidualCritics(sizes, activation_fn, n_critics)
        else:
            self.critics = PlainCritics(MLP([*sizes, 1], activation_fn, layer_norm) for _ in range(n_critics))
        # Good actions may fill a sliver of the box.
        self.action_normalizer = Normalizer((self.n_dimensions,)) if residual else None
        self.input_numbers, self.hidden_numbers = 6 * self.n_dimensions, max(sizes)

    def observe(self, obs: Any, actions: th.Tensor, weight: float) -> None:
        super().observe(obs, actions, weight)
        if self.action_normalizer:
            self.action_normalizer.update(actions, weight)

    def settle(self) -> None:
        if isinstance(self.critics, ResidualCritics):
            self.critics.restore_norms()

    def encode(self, stored: np.ndarray) -> np.ndarray:
        return stored.astype(np.float32, copy=False)

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        return self.scaling.to_env(actions)

    def gaussian(self, features: th.Tensor, base: Any) -> Gaussian:
        """The policy before the squash. The actor outputs its departure from the base prior."""
        mean, log_std = self.actor.forward(features).chunk(2, dim=1)
        if base:
            return mean + base[0], (log_std + base[1]).clamp(MIN_LOG_STD, MAX_LOG_STD)
        return mean, (log_std + UNIFORM_LOG_STD).clamp(MIN_LOG_STD, MAX_LOG_STD)

    def _outputs(self, features: th.Tensor, actions: th.Tensor, frozen: bool = False) -> th.Tensor:
        if self.action_normalizer:
            actions = self.action_normalizer.forward(actions)
        return VALUE_GAIN * self.critics.forward(th.cat([features, actions], dim=1), frozen)

    def _q(self, features: th.Tensor, actions: th.Tensor, frozen: bool = False) -> th.Tensor:
        return self._outputs(features, actions, frozen).amin(1)

    def _sample_value(
        self, features: th.Tensor, policy: Gaussian, prior: Any, noise: th.Tensor, sharpness: th.Tensor | float
    ) -> tuple[th.Tensor, th.Tensor]:
        """Q(s,a) − (1/β) log(π/π0) at one draw from the policy, which estimates (1/β) log χ, and that KL cost."""
        actions, log_ratio = _draw(policy, prior, noise)
        cost = log_ratio / sharpness
        return self._q(features, actions, frozen=True) - cost, cost

    def _prior(self, obs: Any, base: Any, swapped: Any, temperatures: Temperatures) -> Any:
        """π0: the base, or PPI's frozen actor mixed with a fading share of the base's precision."""
        if swapped is None:
            return base
        mean, log_std = swapped.gaussian(swapped.features(obs), base)
        base_mean, base_log_std = base or (0.0, th.full_like(mean, UNIFORM_LOG_STD))
        floor = temperatures.prior_floor
        own, other = (1 - floor) * (-2 * log_std).exp(), floor * (-2 * base_log_std).exp()
        return (own * mean + other * base_mean) / (own + other), -0.5 * (own + other).log()

    def evaluation_inputs(self, actions: th.Tensor, base: Any, greedy: bool) -> list[th.Tensor]:
        """The actions, the actor's noise, and then the base's Gaussian unless it is uniform."""
        return [actions, (th.zeros_like if greedy else th.randn_like)(actions), *(base or ())]

    def evaluate(self, obs: Any, inputs: Any, swapped: Any, temperatures: Temperatures) -> Evaluation:
        actions, noise, *base = inputs
        features = self.features(obs)
        policy, prior = self.gaussian(features, base), self._prior(obs, base, swapped, temperatures)
        value, cost = self._sample_value(features, policy, prior, noise, temperatures.sharpness)
        q = self._q(features, actions)
        return Evaluation(value, q, q, _log_density(policy, unsquash(actions)), cost, th.zeros_like(q, dtype=th.bool))

    def behaviour(self, obs: Any, *inputs: th.Tensor) -> Sequence[th.Tensor]:
        return self.gaussian(self.features(obs), inputs)

    def spread(self, obs: Any, actions: th.Tensor, base: Any, sharpness: float, exploring: float) -> Spread:
        policy, noise = self.gaussian(self.features(obs), base), th.randn_like(actions)
        from_uniform, from_base = (_draw(policy, prior, noise)[1].mean().item() for prior in (None, base))
        return Spread(self.n_dimensions * math.log(2) - from_uniform, from_base / self.n_dimensions)

    def fit_inputs(self, actions: th.Tensor, base: Any) -> list[th.Tensor]:
        return [actions]

    def fit(self, prepared: Any, inputs: Any, sharpness: th.Tensor) -> th.Tensor:
        return self._outputs(self.encoder.forward(prepared), inputs[0])

    def actor_inputs(
        self, obs: Any, actions: th.Tensor, base: Any, swapped: Any, temperatures: Temperatures
    ) -> list[th.Tensor]:
        """The actor's noise, and then the Gaussians of π0 and of the base where they are not uniform."""
        return [th.randn_like(actions), *(self._prior(obs, base, swapped, temperatures) or ()), *(base or ())]

    def actor_loss(self, prepared: Any, inputs: Any, sharpness: th.Tensor) -> th.Tensor:
        """−V for each state, which is least where the actor is closest to π0·u."""
        noise, prior, base = inputs[0], inputs[1:3], inputs[3:5]
        with th.no_grad():
            features = self.encoder.forward(prepared)
        return -self._sample_value(features, self.gaussian(features, base), prior, noise, sharpness)[0]

    def act(self, obs: Any, base: Any, sharpness: float, deterministic: bool) -> th.Tensor:
        mean, log_std = self.gaussian(self.features(obs), base)
        return (mean if deterministic else th.addcmul(mean, log_std.exp(), th.randn_like(mean))).tanh()

    def log_u(self, obs: Any, actions: Any, base: Any, swapped: Any, temperatures: Temperatures) -> th.Tensor:
        if actions is None:
            raise ValueError("With Box actions, log u needs the action too: log_u(observation, action).")
        return temperatures.sharpness * self._q(self.features(obs), actions)
