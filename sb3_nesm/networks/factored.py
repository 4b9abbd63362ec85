"""The head that decides one dimension after another, at a cost that grows with their number and not their product."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch as th
from torch import nn

from sb3_nesm.common.actions import Choices
from sb3_nesm.common.spaces import batch_length, take
from sb3_nesm.eval.equations import soft_value, swapped_prior
from sb3_nesm.networks.encoder import Encoder
from sb3_nesm.networks.head import VALUE_GAIN, Evaluation, Head, Spread, Temperatures
from sb3_nesm.networks.joint import choice_spread
from sb3_nesm.networks.layers import MLP, Norm, uniform
from sb3_nesm.networks.local import Local

# Stands for the log of a joint prior's zero, so that the choices after a forbidden one are still numbers.
FORBIDDEN = -1e4
# The context is computed for each dimension. Its width is this many numbers over them all, and at least the second.
CONTEXT_NUMBERS, LEAST_CONTEXT = 640, 32
# A choice that is never tried is never corrected. So exploring strays from the best choice at least about this often,
# over the root of the number of dimensions.
STRAYING = 0.2
# The L2 penalty's share for weights that all dimensions train, and the trunk's share for each dimension.
SHARED_RIDGE, TRUNK_RIDGE = 0.05, 0.33
# Every joint action is listed for so many pairs of a state and a dimension at a time.
LISTED_ROWS = 2**16


class FactoredHead(Head):
    """
    Q(s,a) = V(s) + Σ_i A_i(s, a_<i, a_i), where each A_i has a soft value of zero under the prior.

    So V is the soft value, and the policy is a product of small softmaxes. The trunk gives V, a score for each choice,
    and a context. That, plus a learned vector for a dimension's position and one for each earlier choice, passes
    through one more layer that corrects the dimension's scores. Actions are rows of choices.

    :param encoder: The observation encoder
    :param choices: The action space
    :param net_arch: The hidden layers' widths.
    :param activation_fn: Their activation
    :param layer_norm: Whether to normalise the last of them
    :param coupled: Whether a dimension sees the earlier choices. If not, Q is a plain sum.
    :param local: Whether to add a :class:`Local` network, where each dimension can own some of the observation
    :param local_norm: Whether to normalise its layer
    """

    columns: th.Tensor
    padding: th.Tensor

    def __init__(
        self,
        encoder: Encoder,
        choices: Choices,
        net_arch: list[int],
        activation_fn: type[nn.Module],
        layer_norm: bool,
        coupled: bool,
        local: bool,
        local_norm: bool,
    ):
        super().__init__()
        self.encoder, self.choices, self.coupled = encoder, choices, coupled
        net_arch = net_arch or [128]
        self.n_dimensions, self.n_choices = n, k = len(choices.sizes), max(choices.sizes)
        width = min(net_arch[-1], max(LEAST_CONTEXT, CONTEXT_NUMBERS // n))
        self.parts = [width, n * k, 1]
        self.trunk = MLP([encoder.features_dim, *net_arch, sum(self.parts)], activation_fn, layer_norm, encoder.lookup)
        self.norm, self.activation = Norm(width), activation_fn()
        self.positions, self.chosen = uniform(1, n, 1, width), uniform(1, n, k, width)
        self.readout = uniform(math.inf, n, k, width)
        has_parts = local and encoder.weightless and not encoder.lookup and 1 < n <= encoder.features_dim
        self.local = Local(encoder.features_dim, n, k, width, activation_fn, local_norm) if has_parts else None
        self.floor = math.log(STRAYING / (k * math.sqrt(n)))
        real = np.arange(k) < np.array(choices.sizes)[:, None]
        self.register_buffer("columns", th.tensor((choices.offsets[:, None] + np.arange(k)) * real), persistent=False)
        self.register_buffer("padding", th.tensor(~real)[:, None], persistent=False)
        self.input_numbers, self.hidden_numbers = 2 * n * k, n * max(width, k)

    def output_weights(self) -> list[th.Tensor]:
        _, weight, bias, *_ = self.trunk.layers[-1]
        local = [self.local.output, self.local.own_output, self.local.readout] if self.local else []
        return [self.readout, *local, *(part[self.parts[0] :] for part in (weight, bias) if part is not None)]

    def ridge_shares(self) -> dict[th.Tensor, float]:
        """The trunk could memorise the noise of all the dimensions, so it is left what the local network cannot do."""
        if not self.local:
            return {}
        wide = *self.trunk.parameters(), self.chosen, self.readout
        trunk = dict.fromkeys(wide, max(1.0, TRUNK_RIDGE * self.n_dimensions))
        return trunk | dict.fromkeys(self.local.shared(), SHARED_RIDGE)

    def encode(self, stored: np.ndarray) -> np.ndarray:
        return self.choices.parts(stored)

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        return self.choices.to_env(actions)

    def _hidden(self, x: th.Tensor) -> th.Tensor:
        return self.activation(self.norm.forward(x))

    def _trunk(self, features: th.Tensor) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        context, scores, value = self.trunk.forward(features).split(self.parts, dim=1)
        scores, value = scores.unflatten(1, (self.n_dimensions, -1)).transpose(0, 1), VALUE_GAIN * value[:, 0]
        if self.local:
            local_value, local_scores = self.local.forward(features)
            scores, value = local_scores + scores, value + local_value
        return context, scores, value

    def _coupling(self) -> tuple[th.Tensor, th.Tensor]:
        """The vector that each choice adds to the context, and the one that reads its score from it."""
        if self.local:
            return self.chosen + self.local.chosen, self.readout + self.local.readout
        return self.chosen, self.readout

    def _scores(self, features: th.Tensor, actions: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """V, and each dimension's scores after the earlier choices, of shape (dimensions, batch, choices)."""
        context, scores, value = self._trunk(features)
        if self.coupled:
            first = self.n_choices * th.arange(self.n_dimensions, device=actions.device)[:, None]
            chosen, readout = self._coupling()
            made = chosen.flatten(0, 1).index_select(0, (actions.T + first).flatten())
            made = made.view(self.n_dimensions, -1, context.shape[1])
            earlier = th.ones(len(made), len(made), device=made.device).tril(-1)
            # A product is quicker than a running sum, until its square of the dimensions tells.
            before = (earlier @ made.flatten(1)).view_as(made) if len(made) <= 128 else made.cumsum(0) - made
            scores = scores + readout.bmm(self._hidden(before + context + self.positions).mT).mT
        return value, scores

    def _conditionals(self, base: Any) -> Callable[[int, Sequence[th.Tensor]], th.Tensor]:
        """A function from a dimension and the choices before it to the base prior's log-probabilities there."""
        sizes = self.choices.sizes
        if not self._is_joint(base):
            independent = self._log_base(base, None)
            return lambda i, earlier: independent[i]

        def conditional(i: int, earlier: Sequence[th.Tensor]) -> th.Tensor:
            marginal = base.clamp(min=FORBIDDEN).reshape(base.shape[0], -1, sizes[i], math.prod(sizes[i + 1 :]))
            prefix = th.zeros_like(base[:, 0], dtype=th.long)
            for size, choice in zip(sizes[:i], earlier, strict=False):
                prefix = prefix * size + choice
            rows = marginal[th.arange(base.shape[0], device=base.device), prefix].logsumexp(-1)
            rows = rows.masked_fill((rows < FORBIDDEN / 2) & (rows.amax(1, keepdim=True) > FORBIDDEN / 2), -math.inf)
            return nn.functional.pad(rows.log_softmax(-1), (0, self.n_choices - sizes[i]), value=-math.inf)

        return conditional

    def _is_joint(self, base: Any) -> bool:
        return base is not None and base.shape[1] == self.choices.n

    def _log_base(self, base: Any, actions: Any) -> th.Tensor:
        """The base prior's log-probabilities along these actions, laid out as the scores are."""
        if self._is_joint(base):
            conditional, earlier = self._conditionals(base), actions.unbind(1)
            return th.stack([conditional(i, earlier) for i in range(self.n_dimensions)])
        logits = 0.0 if base is None else base[:, self.columns].transpose(0, 1)
        return th.where(self.padding, -math.inf, logits).log_softmax(-1)

    def _advantages(self, scores: th.Tensor, actions: th.Tensor, log_base: th.Tensor, sharpness: Any) -> th.Tensor:
        """Σ_i A_i."""
        return (_pick(scores, actions) - soft_value(scores, log_base, sharpness)).sum(0)

    def evaluate(self, obs: Any, inputs: Any, swapped: Any, temperatures: Temperatures) -> Evaluation:
        actions, sharpness = inputs[0], temperatures.sharpness
        value, scores = self._scores(self.features(obs), actions)
        log_base = self._log_base(inputs[1] if len(inputs) > 1 else None, actions).expand_as(scores)
        advantage = self._advantages(scores, actions, log_base, sharpness)
        q = output = value + advantage
        if swapped is not None:
            swapped_scores = scores if swapped is self else swapped._scores(swapped.features(obs), actions)[1]
            q = output - _pick(swapped_prior(swapped_scores, log_base, *temperatures), actions).sum(0)
        logits = log_base + sharpness * scores
        likeliest = (_pick(logits, actions) >= logits.amax(2)).all(0)
        return Evaluation(
            value, output, q, sharpness * advantage + _pick(log_base, actions).sum(0), q - value, likeliest
        )

    def _choose(
        self, obs: Any, base: Any, sharpness: Any, noise: th.Tensor | None, floor: Any = None
    ) -> tuple[th.Tensor, th.Tensor]:
        """Each dimension's argmax(logits + noise) in turn, and those logits. Scores stop at best + ``floor``."""
        (context, own, _), conditional = self._trunk(self.features(obs)), self._conditionals(base)
        choices: list[th.Tensor] = []
        all_logits = []
        all_chosen, readouts = self._coupling()
        weights = self.positions, readouts.mT, own, all_chosen
        for i, (position, readout, scores, chosen) in enumerate(zip(*(w.unbind() for w in weights), strict=True)):
            if self.coupled:
                scores = th.addmm(scores, self._hidden(context + position), readout)
            scores = sharpness * scores
            if floor is not None:
                scores = (scores - scores.amax(1, keepdim=True)).clamp(min=floor)
            all_logits.append(logits := conditional(i, choices) + scores)
            choices.append((logits if noise is None else logits + noise[:, i]).argmax(1))
            context = context + chosen.index_select(0, choices[-1])
        return th.stack(choices, dim=1), th.stack(all_logits)

    def behaviour(self, obs: Any, *inputs: th.Tensor) -> Sequence[th.Tensor]:
        """Given Gumbel noise, a column of sharpness and any base prior: the actions and their log-probabilities."""
        noise, sharpness, *base = inputs
        actions, logits = self._choose(obs, base[0] if base else None, sharpness, noise, self.floor)
        return actions, _pick(logits.log_softmax(-1), actions).sum(0)

    def spread(self, obs: Any, actions: th.Tensor, base: Any, sharpness: float, exploring: float) -> Spread:
        tensors = self._scores(self.features(obs), actions)[1], self._log_base(base, actions)
        scores, log_base = (x.numpy(force=True).transpose(2, 0, 1).copy() for x in tensors)
        return choice_spread(scores, log_base, sharpness, exploring)

    def fit_inputs(self, actions: th.Tensor, base: Any) -> list[th.Tensor]:
        return [actions] if base is None else [actions, self._log_base(base, actions).transpose(0, 1)]

    def fit(self, prepared: Any, inputs: Any, sharpness: th.Tensor) -> th.Tensor:
        actions = inputs[0]
        log_base = inputs[1].transpose(0, 1) if len(inputs) > 1 else self._log_base(None, None)
        value, scores = self._scores(self.encoder.forward(prepared), actions)
        return (value + self._advantages(scores, actions, log_base, sharpness))[:, None]

    def act(self, obs: Any, base: Any, sharpness: float, deterministic: bool) -> th.Tensor:
        noise = None
        if not deterministic:
            rows = batch_length(obs)
            noise = (
                -self.readout.new_empty(rows, self.n_dimensions, self.n_choices).exponential_().clamp(min=1e-30).log()
            )
        return self._choose(obs, base, sharpness, noise)[0]

    def _for_all(self, obs: Any, base: Any, swapped: Any, temperatures: Temperatures) -> Evaluation:
        """``evaluate`` for every joint action, with a row for each observation."""
        listing = th.as_tensor(self.choices.listing, device=self.readout.device)
        n, pieces = batch_length(obs), []
        rows = LISTED_ROWS // (self.choices.n if self._is_joint(base) else self.n_dimensions) * 4 + 1
        for pairs in th.arange(n * len(listing), device=listing.device).split(rows):
            states, actions = pairs // len(listing), listing[pairs % len(listing)]
            inputs = self.evaluation_inputs(actions, None if base is None else base[states], False)
            pieces.append(self.evaluate(take(obs, states), inputs, swapped, temperatures))
        return Evaluation(*(th.cat(column).view(n, -1) for column in zip(*pieces, strict=True)))

    def log_policy(self, obs: Any, base: Any, sharpness: float) -> th.Tensor:
        """log π for every joint action."""
        return self._for_all(obs, base, None, Temperatures(sharpness, 1.0, 1.0)).log_pi

    def log_u(self, obs: Any, actions: Any, base: Any, swapped: Any, temperatures: Temperatures) -> th.Tensor:
        if actions is None:
            seen = self._for_all(obs, base, swapped, temperatures)
        else:
            seen = self.evaluate(obs, self.evaluation_inputs(actions, base, False), swapped, temperatures)
        return temperatures.sharpness * seen.q


def _pick(per_choice: th.Tensor, actions: th.Tensor) -> th.Tensor:
    """From shape (dimensions, batch, choices), the entries of the choices made."""
    return per_choice.gather(2, actions.T[..., None])[..., 0]
