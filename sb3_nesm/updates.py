"""The gradient step: one definition, run eagerly or as a compiled graph."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch as th
from torch.optim.adam import adam

from sb3_nesm.adaptation import ROUND_STEPS
from sb3_nesm.compilation import BatchGraph, Step
from sb3_nesm.equations import risk_loss, squared_loss, u_loss
from sb3_nesm.heads.base import Head
from sb3_nesm.observations import leaves
from sb3_nesm.policies import EVALPolicy
from sb3_nesm.replay import Replay

# What torch.autograd.grad calls, after checks that cost a tenth of a small network's step.
_backward = th.autograd.Variable._execution_engine.run_backward


class Updater:
    """
    Fits the online network to targets.

    :param policy: The policy
    :param loss: "residual", or "u" for the paper's
    :param risk: κ
    :param max_grad_norm: The norm to clip gradients to, if any
    :param compile: Whether to run the step as a compiled graph
    """

    def __init__(self, policy: EVALPolicy, loss: str, risk: float, max_grad_norm: float | None, compile: bool):
        self.policy, self.head = policy, policy.online
        self.loss, self.risk, self.max_grad_norm, self.compile = loss, risk, max_grad_norm, compile
        self.parameters: tuple[th.Tensor, ...] = ()
        self.all_used = self.head.encoder.weightless
        # Tensors, so that a compiled graph sees them change.
        self.sharpness, self.learning_rate, self.ridge = (th.zeros((), device=policy.device) for _ in range(3))
        self.one = th.ones((), device=policy.device)
        self._keys: list[str] | None = None
        self._weights: dict[th.Size, th.Tensor] = {}
        self._graphs: dict[Any, BatchGraph] = {}

    def fit(
        self, replay: Replay, targets: np.ndarray, swapped: Head | None, order: np.ndarray, ridge: float
    ) -> th.Tensor:
        """
        Take one gradient step for each batch.

        :param replay: The replayed steps
        :param targets: A target for each
        :param swapped: PPI's prior, if any
        :param order: The positions of the steps, batch after batch
        :param ridge: The strength of the L2 penalty on the weights
        :return: The mean loss
        """
        policy, head, losses = self.policy, self.head, []
        # Users may freeze layers between calls.
        self.parameters = tuple(
            p for group in policy.optimizer.param_groups for p in group["params"] if p.requires_grad
        )
        self.sharpness.fill_(policy.estimates.sharpness)
        for positions, chunk in replay.shuffled(order):
            prepared = head.encoder.prepare(chunk.obs)
            self._keys = list(prepared) if isinstance(prepared, dict) else None
            columns = (
                replay.tensor(targets.take(positions)[:, None]),
                *leaves(prepared),
                *head.fit_inputs(*chunk, swapped, policy.estimates),
            )
            policy.set_training_mode(not head.encoder.weightless)
            with th.enable_grad(), _denormals_flushed():
                losses += self._steps(columns, replay, ridge)
            policy.set_training_mode(False)
        return th.cat(losses).mean()

    def _gradients(self, target: th.Tensor, *rest: th.Tensor) -> Sequence[th.Tensor]:
        """The losses on one batch, and then their mean's gradient for each parameter."""
        keys = self._keys
        prepared, inputs = (dict(zip(keys, rest, strict=False)), rest[len(keys) :]) if keys else (rest[0], rest[1:])
        outputs, own_loss = self.head.fit(prepared, inputs, self.sharpness)
        if self.loss == "u":
            loss = u_loss(outputs, target, self.sharpness)
        elif self.risk:
            loss = risk_loss(outputs, target, self.risk * self.sharpness)
        else:
            loss = squared_loss(outputs, target)
        losses = (loss,) if own_loss is None else (loss, own_loss)
        weights = tuple([self._mean_weights(each) for each in losses])
        gradients: Any = _backward(losses, weights, False, False, self.parameters, True, False)
        if not self.all_used:
            pairs = zip(gradients, self.parameters, strict=True)
            gradients = [th.zeros_like(p) if gradient is None else gradient.contiguous() for gradient, p in pairs]
        if self.max_grad_norm is not None:
            shrink = (self.max_grad_norm / (th.nn.utils.get_total_norm(gradients) + 1e-6)).clamp(max=1)
            gradients = [gradient * shrink for gradient in gradients]
        return loss.detach(), *gradients

    def _mean_weights(self, losses: th.Tensor) -> th.Tensor:
        """Each loss's weight in their mean. Starting the backward pass from these saves computing it."""
        if (weights := self._weights.get(losses.shape)) is None:
            weights = th.full_like(losses, 1 / losses.numel())
            if not self.compile:
                self._weights[losses.shape] = weights
        return weights

    def _penalized(self, gradients: list[th.Tensor]) -> list[th.Tensor]:
        """With the L2 penalty's gradient added, as Adam's fused kernel does by itself."""
        return [th.addcmul(g, p.detach(), self.ridge) for g, p in zip(gradients, self.parameters, strict=True)]

    def _steps(self, columns: Sequence[th.Tensor], replay: Replay, ridge: float) -> list[th.Tensor]:
        """Take a step for each batch of the columns, and return the losses."""
        optimizer, rows = self.policy.optimizer, replay.batch_size
        group = optimizer.param_groups[0]
        if not self._plain_adam():
            self.ridge.fill_(ridge)
            gradients_of = self._graph(self._gradients, [], columns, rows, 1) if self.compile else self._gradients
            return [self._optimizer_step(gradients_of, *batch) for batch in _batches(columns, rows)]
        if not all(p in optimizer.state for p in self.parameters):  # Adam builds its state in a step of its own
            first = self._optimizer_step(self._gradients, *(column[:rows] for column in columns))
            rest = [column[rows:] for column in columns]
            return [first, *(self._steps(rest, replay, ridge) if len(rest[0]) else ())]

        means, squares, counts = (
            [optimizer.state[p][name] for p in self.parameters] for name in ("exp_avg", "exp_avg_sq", "step")
        )
        beta1, beta2 = group["betas"]
        settings = {"beta1": beta1, "beta2": beta2} | {name: group[name] for name in ("eps", "amsgrad", "maximize")}
        if self.compile:
            self.ridge.fill_(ridge + group["weight_decay"])
            self.learning_rate.fill_(group["lr"])

            def step(*batch: th.Tensor) -> Sequence[th.Tensor]:
                loss, *gradients = self._gradients(*batch)
                weights, gradients = [p.detach() for p in self.parameters], self._penalized(gradients)
                traceable: Any = {
                    "foreach": False,
                    "differentiable": True,
                    "lr": self.learning_rate,
                    "weight_decay": 0.0,
                }
                adam(weights, gradients, means, squares, [], counts, **traceable, **settings)
                return (loss,)

            state, slots = [self.learning_rate, *means, *squares, *counts], min(ROUND_STEPS, replay.chunk_size // rows)
            return [self._graph(step, state, columns, rows, slots)(*columns)[0].clone()]

        # Adam's own kernel, without the bookkeeping that takes longer than its arithmetic.
        losses, weights = [], [p.detach() for p in self.parameters]
        kernel = partial(th._fused_adam_, lr=group["lr"], weight_decay=group["weight_decay"] + ridge, **settings)
        joined = th.stack(counts)
        parts = joined.unbind()
        for batch in _batches(columns, rows):
            loss, *gradients = self._gradients(*batch)
            joined.add_(self.one)
            kernel(weights, gradients, means, squares, (), parts)
            losses.append(loss)
        th._foreach_copy_(counts, parts)
        return losses

    def _optimizer_step(self, gradients_of: Step, *batch: th.Tensor) -> th.Tensor:
        """A step through the optimiser's own interface."""
        loss, *gradients = gradients_of(*batch)
        for parameter, gradient in zip(self.parameters, self._penalized(gradients), strict=True):
            parameter.grad = gradient.view_as(parameter)
        self.policy.optimizer.step()
        self.policy.optimizer.zero_grad()
        return loss.clone()

    def _plain_adam(self) -> bool:
        """Whether the optimiser is one that Adam's kernel can stand in for."""
        optimizer = self.policy.optimizer
        group, *others = optimizer.param_groups
        if type(optimizer) is not th.optim.Adam or others:
            return False
        return bool(group["fused"]) and not (group["amsgrad"] or group["decoupled_weight_decay"])

    def _graph(self, step: Step, state: list[th.Tensor], columns: Sequence[th.Tensor], rows: int, slots: int) -> Step:
        """``step`` for all the batches of some columns, compiled once for each shape of batch."""
        counters = [] if self.all_used else [buffer for buffer in self.head.buffers() if not buffer.is_floating_point()]
        state = [*self.head.tensors, *counters, self.sharpness, self.ridge, *state]
        key = rows, tuple(column.shape[1:] for column in columns), tuple(map(id, self.parameters))
        if key not in self._graphs:
            self._graphs[key] = BatchGraph(step, state, columns, rows, slots)
        return partial(self._graphs[key], state)


@contextmanager
def _denormals_flushed() -> Iterator[None]:
    """Where a gradient stays zero, Adam's moments decay to numbers so small that a processor handles them slowly."""
    already = sys.float_info.min / 2 == 0  # torch has no way to ask
    th.set_flush_denormal(True)
    try:
        yield
    finally:
        th.set_flush_denormal(already)


def _batches(columns: Sequence[th.Tensor], rows: int) -> Iterator[tuple[th.Tensor, ...]]:
    return zip(*(column.contiguous().split(rows) for column in columns), strict=True)
