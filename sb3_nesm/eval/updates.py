"""A round of gradient steps, which may be spread over several calls of ``train``."""

import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch as th

from sb3_nesm.common.moments import moments
from sb3_nesm.common.spaces import leaves
from sb3_nesm.eval.descent import Descent
from sb3_nesm.eval.equations import Loss, squared_loss
from sb3_nesm.eval.replay import Replay, map_states
from sb3_nesm.eval.schedules import learning_rate
from sb3_nesm.networks.box import BoxHead
from sb3_nesm.networks.joint import JointHead

if TYPE_CHECKING:
    from sb3_nesm.eval.algorithm import EVAL

#: The maturity at which the L2 penalty has reached its full strength.
RIDGE_FROM = 0.4
#: The most noise that it answers, in units of the reward scale squared.
MOST_NOISE = 3.0


class Updates:
    """
    Fits a model's online network to targets, and an actor to that.

    :param model: The model
    """

    def __init__(self, model: EVAL):
        self.model, self.policy, self.head = model, model.policy, model.policy.online
        #: The round's gradient steps that are still to take, and those taken.
        self.pending = self.taken = 0
        self.values = Descent(self.policy, model.compile)
        self.actor = Descent(self.policy, model.compile) if isinstance(self.head, BoxHead) else None
        self._actors = set() if self.actor is None else set(self.head.actor.parameters())
        self.sharpness = th.zeros((), device=self.policy.device)  # a tensor, so that a compiled graph sees it change

    def begin(self, replay: Replay, targets: np.ndarray, loss: Loss) -> None:
        """Lay out a round's batches, in which each target comes up equally often."""
        model, policy, head, rows = self.model, self.policy, self.head, replay.batch_size
        size = replay.n_batches * rows
        passes = [model._rng.permutation(replay.size) for _ in range(math.ceil(size / replay.size))]
        order = np.concatenate(passes)[:size]
        prepared, actions, base = replay.select(order, head.encoder.prepare(replay.obs))
        self._keys = list(prepared) if isinstance(prepared, dict) else None
        self.sharpness.fill_(policy.state.temperature.sharpness)
        self.pending, self.taken = replay.n_batches, 0
        if model.learning_rate == "auto":
            self._set_rate(learning_rate(policy.state.clock, head.encoder.weightless))

        # Users may freeze layers between rounds.
        trained = [p for group in policy.optimizer.param_groups for p in group["params"] if p.requires_grad]
        self.values.weights = [p for p in trained if p not in self._actors]
        self._by_hand = self._needs_no_autograd(loss)
        gradients = head.squared_loss_gradients if self._by_hand else partial(self._value_gradients, loss)
        state = [*head.tensors(), self.sharpness] if model.compile else []
        columns = replay.tensor(targets.take(order)[:, None]), *leaves(prepared), *head.fit_inputs(actions, base)
        self._descents = [(self.values, 1)] if self.values.weights else []
        slots = model._targets.longest_round(rows)
        policy.set_training_mode(not head.encoder.weightless)  # which a compiled graph is traced in
        if self.values.weights:
            self.values.begin(gradients, state, columns, rows, slots, self._ridge(targets))
        if self.actor and (weights := [p for p in trained if p in self._actors]):
            first = slice(math.ceil(replay.n_batches / model.sizes.actor_period) * rows)
            obs, actions, base = replay.select(order[first], replay.obs)
            prepared = map_states(lambda x: x[first], prepared)
            columns = *leaves(prepared), *head.actor_inputs(obs, actions, base, replay.swapped, policy.temperatures)
            self.actor.weights = weights
            self.actor.begin(self._actor_gradients, state, columns, rows, slots, 0.0)
            self._descents.append((self.actor, model.sizes.actor_period))
        policy.set_training_mode(False)

    def take(self, most: int) -> int:
        """Take up to so many of the round's gradient steps, and return how many."""
        model, clock, n = self.model, self.policy.state.clock, min(most, self.pending)
        if model.learning_rate != "auto":  # a rollout may overshoot the budget
            self._set_rate(model.lr_schedule(max(model._current_progress_remaining, 0.0)))
        # Where a gradient stays zero, Adam's moments decay to numbers so small that a processor handles them slowly.
        flushed = sys.float_info.min / 2 == 0  # torch has no way to ask
        th.set_flush_denormal(True)
        self.policy.set_training_mode(not self.head.encoder.weightless)
        try:
            for _ in range(n):
                self.pending -= 1
                clock.updates += 1
                for descent, period in self._descents:
                    if int(clock.updates) % period == 0:
                        descent.step()
                self.taken += 1
                model._n_updates += 1
        finally:
            self.policy.set_training_mode(False)
            th.set_flush_denormal(flushed)
        return n

    @th.no_grad()
    def end(self) -> int:
        """Close the round, drop what is left of it, and return the steps that it took."""
        taken, self.pending, self.taken = self.taken, 0, 0
        if taken and self.values.weights:
            losses = self.values.taken_losses()
            self.policy.state.fit.loss = loss = (losses.square() if self._by_hand else losses).mean().item()
            if not math.isfinite(loss):
                step = self.model.num_timesteps
                raise ValueError(
                    f"The loss is {'NaN' if math.isnan(loss) else 'infinite'} at step {step}: lower `learning_rate`."
                )
            self.head.settle()
        return taken

    def _set_rate(self, rate: float) -> None:
        for group in self.policy.optimizer.param_groups:
            group["lr"] = rate

    def _ridge(self, targets: np.ndarray) -> float:
        """
        The share of the targets that is noise, over the amount of experience, as in a Bayesian ridge regression.

        It is for a perceptron that ranks choices from real numbers, with no exact objective to meet. A young network
        explains little even of exact targets, so it starts from zero.
        """
        model, encoder = self.model, self.head.encoder
        if not (encoder.normalizers and encoder.weightless and self.policy.choices and model.beta == "auto"):
            return 0.0
        variance, maturity = float(moments(targets.ravel())[1]), max(model.maturity, 1e-9)
        noise = min(1.0, self.policy.state.fit.loss / variance) if variance else 0.0
        if self.head.ridge_shares():  # one dimension moves a step's reward, however widely V ranges
            noise = max(noise, min(self.policy.state.fit.loss, MOST_NOISE))
        return model.ridge * noise * min((maturity / RIDGE_FROM) ** 2, 1, 1 / maturity)

    def _needs_no_autograd(self, loss: Loss) -> bool:
        head, model = self.head, self.model
        if (
            not isinstance(head, JointHead)
            or loss is not squared_loss
            or model.compile
            or model.max_grad_norm is not None
        ):
            return False
        whole = list(map(id, self.values.weights)) == list(map(id, head.mlp.parameters()))
        return bool(whole and head.mlp.rectified and head.encoder.weightless and self.values.is_unwatched())

    def _split(self, batch: Sequence[th.Tensor]) -> tuple[Any, Sequence[th.Tensor]]:
        """A batch's prepared observations, and its other inputs."""
        keys = self._keys
        return (dict(zip(keys, batch, strict=False)), batch[len(keys) :]) if keys else (batch[0], batch[1:])

    def _value_gradients(self, loss: Loss, target: th.Tensor, *batch: th.Tensor) -> Sequence[th.Tensor]:
        def losses() -> th.Tensor:
            return loss(self.head.fit(*self._split(batch), self.sharpness), target, self.sharpness)

        return self._differentiate(losses, self.values.weights)

    def _actor_gradients(self, *batch: th.Tensor) -> Sequence[th.Tensor]:
        actor: Any = self.actor
        return self._differentiate(lambda: self.head.actor_loss(*self._split(batch), self.sharpness), actor.weights)

    def _differentiate(self, losses_of: Callable[[], th.Tensor], weights: list[th.Tensor]) -> Sequence[th.Tensor]:
        """The losses on one batch, and then their mean's gradient for each weight."""
        with th.enable_grad():
            losses = losses_of()
            found = th.autograd.grad(losses.mean(), weights, allow_unused=True, materialize_grads=True)
        gradients = [gradient.contiguous() for gradient in found]
        if (most := self.model.max_grad_norm) is not None:
            shrink = (most / (th.nn.utils.get_total_norm(gradients) + 1e-6)).clamp(max=1)
            gradients = [gradient * shrink for gradient in gradients]
        return losses.detach(), *gradients
