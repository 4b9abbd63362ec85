"""The head for a finite set of actions."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from scipy.special import entr
from torch import nn

from sb3_nesm.equations import log_posterior, soft_value
from sb3_nesm.estimates import Estimates
from sb3_nesm.heads.base import Evaluation, Head, Spread
from sb3_nesm.networks import MLP, Encoder

# An output shared by all actions, with this gain, follows V while the others are left the small differences.
SHARED_GAIN = 3.0


class DiscreteHead(Head):
    """
    Outputs the posterior's logits over β, relative to the base prior. Without PPI that is Q.

    :param encoder: The observation encoder
    :param n_actions: The number of joint actions
    :param net_arch: The hidden layers' widths
    :param activation_fn: Their activation
    :param layer_norm: Whether to normalise them
    :param dueling: Whether the actions share an output
    """

    def __init__(
        self,
        encoder: Encoder,
        n_actions: int,
        net_arch: list[int],
        activation_fn: type[nn.Module],
        layer_norm: bool,
        dueling: bool,
    ):
        super().__init__()
        self.encoder, self.n_actions = encoder, n_actions
        self.shared_gain = SHARED_GAIN if dueling else 0.0
        self.mlp = MLP([encoder.features_dim, *net_arch, n_actions + 1], activation_fn, layer_norm, encoder.lookup)

    def preferences(self, obs: Any, ranking: bool = False) -> th.Tensor:
        """The outputs, less the part that all actions share. With ``ranking``, only their order is right."""
        return self.mlp.forward(self.features(obs), False, ranking).narrow(1, 0, self.n_actions)

    def outputs(self, obs: Any) -> th.Tensor:
        """One output for each action."""
        # Stored action by action, since torch reduces over a short contiguous axis slowly.
        out = self.mlp.in_pieces(self.features(obs)).T.contiguous()
        return th.add(out[:-1], out[-1], alpha=self.shared_gain).T

    def log_base(self, base: th.Tensor | None) -> th.Tensor | float:
        """The base prior's log-probabilities."""
        return -math.log(self.n_actions) if base is None else base

    def swapped_in(self, outputs: th.Tensor, base: th.Tensor | None, estimates: Estimates) -> th.Tensor:
        """(1/β) log(π0 / base), where π0 is the posterior that these outputs gave, with a floor under it."""
        sharpness = estimates.swapped_sharpness
        ratio = sharpness * (outputs - soft_value(outputs, self.log_base(base), sharpness)[:, None])
        floor = estimates.prior_floor
        return ((1 - floor) * ratio.clamp(min=-40, max=40).exp() + floor).log() / estimates.sharpness

    def evaluation_inputs(self, actions: th.Tensor, base: Any) -> list[th.Tensor]:
        return [actions] if base is None else [actions, base]

    def evaluate(self, obs: Any, inputs: Any, swapped: Any, estimates: Estimates) -> Evaluation:
        actions, base = inputs[0][:, None], inputs[1] if len(inputs) > 1 else None
        outputs, log_base = self.outputs(obs), self.log_base(base)
        value = soft_value(outputs, log_base, estimates.sharpness)
        q = output = outputs.gather(1, actions)[:, 0]
        if swapped is not None:
            swapped_outputs = outputs if swapped is self else swapped.outputs(obs)
            q = output - self.swapped_in(swapped_outputs, base, estimates).gather(1, actions)[:, 0]
        log_pi = estimates.sharpness * (output - value) + (log_base if base is None else base.gather(1, actions)[:, 0])
        scores = outputs if base is None else base + estimates.sharpness * outputs
        score = output if base is None else scores.gather(1, actions)[:, 0]
        return Evaluation(value, output, q, log_pi, q - value, score >= scores.amax(1))

    def behaviour(self, obs: Any, *base: th.Tensor) -> Sequence[th.Tensor]:
        return (self.preferences(obs),)

    def spread(self, obs: Any, base: Any, estimates: Estimates) -> Spread:
        # By action, since numpy too reduces over a short contiguous axis slowly.
        outputs = self.preferences(obs).numpy(force=True).T.copy()
        log_base = 0.0 if base is None else base.numpy(force=True).T

        def entropy(sharpness: float) -> float:
            logits = sharpness * outputs + log_base
            weights = np.exp(logits - logits.max(0))
            return float(entr(weights / weights.sum(0)).sum()) / outputs.shape[1]

        most = math.log(self.n_actions) if base is None else base.isfinite().sum(-1).log().mean().item()
        of_base = most if base is None else entropy(0.0)
        if of_base < 1e-6:  # there is no choice to make
            return Spread(0.0, 0.5, 1.0)
        return Spread(
            entropy(estimates.sharpness), 1 - entropy(estimates.behaviour_sharpness) / of_base, of_base / most
        )

    def fit_inputs(
        self, obs: Any, actions: th.Tensor, base: Any, swapped: Any, estimates: Estimates
    ) -> list[th.Tensor]:
        """A row of weights that picks each action's output."""
        picker = th.zeros(len(actions), self.n_actions + 1, device=actions.device).scatter_(1, actions[:, None], 1.0)
        picker[:, -1] = self.shared_gain
        return [picker]

    def fit(self, prepared: Any, inputs: Any, sharpness: th.Tensor) -> tuple[th.Tensor, None]:
        return (self.mlp.forward(self.encoder.forward(prepared)) * inputs[0]).sum(1, keepdim=True), None

    def act(self, obs: Any, base: Any, sharpness: float, deterministic: bool) -> th.Tensor:
        if deterministic and base is None:
            return self.preferences(obs, ranking=True).argmax(1)
        log_pi = log_posterior(self.preferences(obs), self.log_base(base), sharpness)
        return log_pi.argmax(1) if deterministic else log_pi.exp().multinomial(1)[:, 0]

    def log_u(self, obs: Any, actions: Any, base: Any, swapped: Any, estimates: Estimates) -> th.Tensor:
        q = self.outputs(obs)
        if swapped is not None:
            q = q - self.swapped_in(swapped.outputs(obs), base, estimates)
        return estimates.sharpness * (q if actions is None else q.gather(1, actions[:, None])[:, 0])
