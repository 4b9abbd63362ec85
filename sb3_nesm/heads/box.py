"""The head for continuous actions."""

import math
from collections.abc import Sequence
from typing import Any

import torch as th
from torch import nn

from sb3_nesm.equations import gaussian_log_density, squash_log_density
from sb3_nesm.estimates import Estimates
from sb3_nesm.heads.base import Evaluation, Head, Spread
from sb3_nesm.networks import MLP, Encoder

# The standard deviation, before the squash, that is closest to uniform after it. The actor starts there.
UNIFORM_LOG_STD = math.log(0.87)
MIN_LOG_STD, MAX_LOG_STD = -9.0, 1.5
# Actions are kept this far inside the box, where tanh can be inverted.
EDGE = 1 - 1e-6
# Values are several times a typical reward, and this gain lets the critic reach them sooner.
OUTPUT_GAIN = 3.0

#: The mean and the log of the standard deviation, before the squash.
Gaussian = tuple[th.Tensor, th.Tensor]


def unsquash(actions: th.Tensor) -> th.Tensor:
    """The inverse of tanh, finite at the edges of the box."""
    return actions.clamp(-EDGE, EDGE).atanh()


def _draw(policy: Gaussian, prior: Any, noise: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
    """An action, and log(π/π0) there. No prior means uniform over the box, so that θ is free of the actions' units."""
    mean, log_std = policy
    x = th.addcmul(mean, log_std.exp(), noise)
    log_prior = gaussian_log_density((x - prior[0]) * (-prior[1]).exp(), prior[1]) if prior else squash_log_density(x)
    return x.tanh(), gaussian_log_density(noise, log_std) - log_prior


class BoxHead(Head):
    """
    A critic gives Q(s,a). A squashed Gaussian actor, trained towards π0·u, gives the policy and estimates V.

    :param encoder: The observation encoder, which only the critic trains
    :param action_dim: The number of action dimensions
    :param actor_arch: The actor's hidden widths
    :param critic_arch: The critic's hidden widths
    :param activation_fn: Their activation
    :param layer_norm: Whether to normalise the hidden layers
    :param n_critics: The number of critics. Q is the least of them.
    """

    def __init__(
        self,
        encoder: Encoder,
        action_dim: int,
        actor_arch: list[int],
        critic_arch: list[int],
        activation_fn: type[nn.Module],
        layer_norm: bool,
        n_critics: int,
    ):
        super().__init__()
        self.encoder, self.action_dim = encoder, action_dim
        self.actor = MLP([encoder.features_dim, *actor_arch, 2 * action_dim], activation_fn, layer_norm)
        sizes = [encoder.features_dim + action_dim, *critic_arch, 1]
        self.critics: Any = nn.ModuleList(MLP(sizes, activation_fn, layer_norm) for _ in range(n_critics))

    def gaussian(self, features: th.Tensor, base: Any) -> Gaussian:
        """The policy before the squash. The actor outputs its departure from the base prior."""
        mean, log_std = self.actor.forward(features).chunk(2, dim=1)
        if base:
            return mean + base[0], (log_std + base[1]).clamp(MIN_LOG_STD, MAX_LOG_STD)
        return mean, (log_std + UNIFORM_LOG_STD).clamp(MIN_LOG_STD, MAX_LOG_STD)

    def _outputs(self, features: th.Tensor, actions: th.Tensor, frozen: bool = False) -> th.Tensor:
        x = th.cat([features, actions], dim=1)
        outputs = [critic.forward(x, frozen) for critic in self.critics]
        return OUTPUT_GAIN * (outputs[0] if len(outputs) == 1 else th.cat(outputs, dim=1))

    def _q(self, features: th.Tensor, actions: th.Tensor, frozen: bool = False) -> th.Tensor:
        outputs = self._outputs(features, actions, frozen)
        return outputs.squeeze(1) if outputs.shape[1] == 1 else outputs.amin(1)

    def _sample_value(
        self, features: th.Tensor, policy: Gaussian, prior: Any, noise: th.Tensor, sharpness: th.Tensor | float
    ) -> tuple[th.Tensor, th.Tensor]:
        """Q(s,a) − (1/β) log(π/π0) at one draw from the policy, and that KL cost."""
        actions, log_ratio = _draw(policy, prior, noise)
        cost = log_ratio / sharpness
        return self._q(features, actions, frozen=True) - cost, cost

    def _prior(self, obs: Any, base: Any, swapped: Any, estimates: Estimates) -> Any:
        """π0: the base, or PPI's frozen actor mixed with a fading share of the base's precision."""
        if swapped is None:
            return base
        mean, log_std = swapped.gaussian(swapped.features(obs), base)
        base_mean, base_log_std = base or (0.0, th.full_like(mean, UNIFORM_LOG_STD))
        floor = estimates.prior_floor
        own, other = (1 - floor) * (-2 * log_std).exp(), floor * (-2 * base_log_std).exp()
        return (own * mean + other * base_mean) / (own + other), -0.5 * (own + other).log()

    def evaluation_inputs(self, actions: th.Tensor, base: Any) -> list[th.Tensor]:
        """The actions, the actor's noise, and then the base's Gaussian unless it is uniform."""
        return [actions, th.randn_like(actions), *(base or ())]

    def evaluate(self, obs: Any, inputs: Any, swapped: Any, estimates: Estimates) -> Evaluation:
        actions, noise, *base = inputs
        features = self.features(obs)
        mean, log_std = policy = self.gaussian(features, base)
        prior = self._prior(obs, base, swapped, estimates)
        value, cost = self._sample_value(features, policy, prior, noise, estimates.sharpness)
        q = self._q(features, actions)
        log_pi = gaussian_log_density((unsquash(actions) - mean) * (-log_std).exp(), log_std)
        return Evaluation(value, q, q, log_pi, cost, th.zeros_like(q, dtype=th.bool))

    def behaviour(self, obs: Any, *base: th.Tensor) -> Sequence[th.Tensor]:
        return self.gaussian(self.features(obs), base)

    def spread(self, obs: Any, base: Any, estimates: Estimates) -> Spread:
        policy = self.gaussian(self.features(obs), base)
        noise = th.randn_like(policy[0])
        from_uniform, from_base = (_draw(policy, prior, noise)[1].mean().item() for prior in (None, base))
        return Spread(self.action_dim * math.log(2) - from_uniform, from_base / self.action_dim)

    def fit_inputs(
        self, obs: Any, actions: th.Tensor, base: Any, swapped: Any, estimates: Estimates
    ) -> list[th.Tensor]:
        """The actions, the actor's noise, and then the Gaussians of π0 and of the base where they are not uniform."""
        return [actions, th.randn_like(actions), *(self._prior(obs, base, swapped, estimates) or ()), *(base or ())]

    def fit(self, prepared: Any, inputs: Any, sharpness: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        actions, noise, prior, base = inputs[0], inputs[1], inputs[2:4], inputs[4:6]
        features = self.encoder.forward(prepared)
        fixed = features.detach()
        value = self._sample_value(fixed, self.gaussian(fixed, base), prior, noise, sharpness)[0]
        return self._outputs(features, actions), -value

    def act(self, obs: Any, base: Any, sharpness: float, deterministic: bool) -> th.Tensor:
        mean, log_std = self.gaussian(self.features(obs), base)
        return (mean if deterministic else th.addcmul(mean, log_std.exp(), th.randn_like(mean))).tanh()

    def log_u(self, obs: Any, actions: Any, base: Any, swapped: Any, estimates: Estimates) -> th.Tensor:
        if actions is None:
            raise ValueError("With Box actions, log u needs the action too: log_u(observation, action).")
        return estimates.sharpness * self._q(self.features(obs), actions)
