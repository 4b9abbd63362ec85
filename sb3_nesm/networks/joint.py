"""The head with an output for each joint action."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch as th
from scipy.special import entr
from torch import nn

from sb3_nesm.common.actions import Choices
from sb3_nesm.eval.equations import log_posterior, soft_value, swapped_prior
from sb3_nesm.networks.encoder import Encoder
from sb3_nesm.networks.head import VALUE_GAIN, Evaluation, Head, Spread, Temperatures
from sb3_nesm.networks.layers import MLP


def choice_spread(scores: np.ndarray, log_base: Any, sharpness: float, exploring: float) -> Spread:
    """
    How soft some softmaxes are. Choices are the first axis, since numpy reduces over a short last axis slowly.

    :param scores: Of shape (choices, states), or (choices, dimensions, states)
    :param log_base: The base prior's log-probabilities, of a shape that broadcasts to that
    :param sharpness: The policy's
    :param exploring: The exploring policy's
    """

    def entropy(logits: np.ndarray) -> float:
        weights = np.exp(logits - logits.max(0))
        return float(entr(weights / weights.sum(0)).sum()) / logits.shape[-1]

    of_base, most = entropy(log_base), entropy(np.where(np.isfinite(log_base), 0.0, -np.inf))
    if of_base < 1e-6:  # there is no choice to make
        return Spread(0.0, 0.5, 1.0)
    given_up = 1 - entropy(exploring * scores + log_base) / of_base
    return Spread(entropy(sharpness * scores + log_base), given_up, of_base / most)


class JointHead(Head):
    """
    Outputs the posterior's logits over β, relative to the base prior. Without PPI that is Q. Actions are numbers.

    :param encoder: The observation encoder
    :param choices: The action space
    :param net_arch: The hidden layers' widths
    :param activation_fn: Their activation
    :param layer_norm: Whether to normalise them
    :param dueling: Whether the actions share an output, which follows V and leaves the others the small differences
    """

    def __init__(
        self,
        encoder: Encoder,
        choices: Choices,
        net_arch: list[int],
        activation_fn: type[nn.Module],
        layer_norm: bool,
        dueling: bool,
    ):
        super().__init__()
        self.encoder, self.choices, self.n_actions = encoder, choices, len(choices.table)
        self.shared_gain = VALUE_GAIN if dueling else 0.0
        self.mlp = MLP([encoder.features_dim, *net_arch, self.n_actions + 1], activation_fn, layer_norm, encoder.lookup)
        self.input_numbers, self.hidden_numbers = 2 * self.n_actions, max(self.n_actions, *net_arch, 1)

    def output_weights(self) -> list[th.Tensor]:
        return [weight for weight in self.mlp.layers[-1][1:3] if weight is not None]

    def encode(self, stored: np.ndarray) -> np.ndarray:
        return self.choices.index(stored)

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        return self.choices.table[actions]

    def preferences(self, obs: Any, ranking: bool = False) -> th.Tensor:
        """The outputs, less the part that all actions share. With ``ranking``, only their order is right."""
        return self.mlp.forward(self.features(obs), False, ranking).narrow(1, 0, self.n_actions)

    def outputs(self, obs: Any) -> th.Tensor:
        """One output for each action."""
        # Stored action by action, since torch reduces over a short contiguous axis slowly.
        out = self.mlp.forward(self.features(obs)).T.contiguous()
        return th.add(out[:-1], out[-1], alpha=self.shared_gain).T

    def log_base(self, base: th.Tensor | None) -> th.Tensor | float:
        """The base prior's log-probabilities."""
        return -math.log(self.n_actions) if base is None else base

    def log_policy(self, obs: Any, base: Any, sharpness: float) -> th.Tensor:
        """log π for every joint action."""
        return log_posterior(self.preferences(obs), self.log_base(base), sharpness)

    def evaluate(self, obs: Any, inputs: Any, swapped: Any, temperatures: Temperatures) -> Evaluation:
        actions, base, sharpness = inputs[0][:, None], inputs[1] if len(inputs) > 1 else None, temperatures.sharpness
        outputs, log_base = self.outputs(obs), self.log_base(base)
        value = soft_value(outputs, log_base, sharpness)
        q = output = outputs.gather(1, actions)[:, 0]
        if swapped is not None:
            swapped_outputs = outputs if swapped is self else swapped.outputs(obs)
            q = output - swapped_prior(swapped_outputs, log_base, *temperatures).gather(1, actions)[:, 0]
        log_pi = sharpness * (output - value) + (log_base if base is None else base.gather(1, actions)[:, 0])
        scores = outputs if base is None else base + sharpness * outputs
        score = output if base is None else scores.gather(1, actions)[:, 0]
        return Evaluation(value, output, q, log_pi, q - value, score >= scores.amax(1))

    def behaviour(self, obs: Any, *inputs: th.Tensor) -> Sequence[th.Tensor]:
        return (self.preferences(obs),)

    def spread(self, obs: Any, actions: th.Tensor, base: Any, sharpness: float, exploring: float) -> Spread:
        log_base = np.zeros((self.n_actions, 1), np.float32) if base is None else base.numpy(force=True).T
        return choice_spread(self.preferences(obs).numpy(force=True).T.copy(), log_base, sharpness, exploring)

    def fit_inputs(self, actions: th.Tensor, base: Any) -> list[th.Tensor]:
        """A row of weights that picks each action's output."""
        picker = th.zeros(len(actions), self.n_actions + 1, device=actions.device).scatter_(1, actions[:, None], 1.0)
        picker[:, -1] = self.shared_gain
        return [picker]

    def fit(self, prepared: Any, inputs: Any, sharpness: th.Tensor) -> th.Tensor:
        return (self.mlp.forward(self.encoder.forward(prepared)) * inputs[0]).sum(1, keepdim=True)

    def squared_loss_gradients(self, target: th.Tensor, features: th.Tensor, picker: th.Tensor) -> list[th.Tensor]:
        """The errors of ``fit``, and then each weight's gradient for their mean square, without autograd."""
        errors = []

        def slope_at(outputs: th.Tensor) -> th.Tensor:
            errors.append(outputs.mul_(picker).sum(1, keepdim=True).sub_(target))
            return outputs.zero_().addcmul_(errors[0], picker, value=2 / len(target))

        gradients = self.mlp.gradients(features, slope_at)
        return [*errors, *gradients]

    def act(self, obs: Any, base: Any, sharpness: float, deterministic: bool) -> th.Tensor:
        if deterministic and base is None:
            return self.preferences(obs, ranking=True).argmax(1)
        log_pi = self.log_policy(obs, base, sharpness)
        return log_pi.argmax(1) if deterministic else log_pi.exp().multinomial(1)[:, 0]

    def log_u(self, obs: Any, actions: Any, base: Any, swapped: Any, temperatures: Temperatures) -> th.Tensor:
        q = self.outputs(obs)
        if swapped is not None:
            q = q - swapped_prior(swapped.outputs(obs), self.log_base(base), *temperatures)
        return temperatures.sharpness * (q if actions is None else q.gather(1, actions[:, None])[:, 0])
