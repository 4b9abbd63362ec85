"""The gradient step: one definition, run eagerly or as a compiled graph."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch as th
from torch.optim.adam import adam

from sb3_nesm.compilation import CudaGraph, Step, compile_step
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
        self._compiled: dict[Any, Step] = {}
        self._step: tuple[Any, Step] | None = None

    def fit(
        self, replay: Replay, targets: th.Tensor, swapped: Head | None, order: np.ndarray, ridge: float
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
        self.learning_rate.fill_(policy.optimizer.param_groups[0]["lr"])
        for positions, chunk in replay.chunks(order):
            prepared = head.encoder.prepare(chunk.obs)
            self._keys = list(prepared) if isinstance(prepared, dict) else None
            columns = (
                targets.take(positions)[:, None],
                *leaves(prepared),
                *head.fit_inputs(*chunk, swapped, policy.estimates),
            )
            batches = list(zip(*(column.contiguous().split(replay.batch_size) for column in columns), strict=True))
            policy.set_training_mode(not head.encoder.weightless)
            with th.enable_grad():
                if self._plain_adam() and not all(p in policy.optimizer.state for p in self.parameters):
                    # Adam builds its state in a step of its own.
                    losses.append(self._optimizer_step(self._gradients, *batches.pop(0))[0])
                if batches:
                    step = self._stepper(batches[0], ridge)
                    losses += [step(*batch)[0] for batch in batches]
            policy.set_training_mode(False)
        return th.stack(losses).mean()

    def _gradients(self, target: th.Tensor, *rest: th.Tensor) -> Sequence[th.Tensor]:
        """The loss on one batch, and then its gradient for each parameter."""
        keys = self._keys
        prepared, inputs = (dict(zip(keys, rest, strict=False)), rest[len(keys) :]) if keys else (rest[0], rest[1:])
        outputs, own_loss = self.head.fit(prepared, inputs, self.sharpness)
        if self.loss == "u":
            loss = u_loss(outputs, target, self.sharpness)
        elif self.risk:
            loss = risk_loss(outputs, target, self.risk * self.sharpness)
        else:
            loss = squared_loss(outputs, target)
        total = loss if own_loss is None else loss + own_loss
        gradients: Any = _backward((total,), (self.one,), False, False, self.parameters, True, False)
        if not self.all_used:
            pairs = zip(gradients, self.parameters, strict=True)
            gradients = [th.zeros_like(p) if gradient is None else gradient.contiguous() for gradient, p in pairs]
        if self.max_grad_norm is not None:
            shrink = (self.max_grad_norm / (th.nn.utils.get_total_norm(gradients) + 1e-6)).clamp(max=1)
            gradients = [gradient * shrink for gradient in gradients]
        return loss.detach(), *gradients

    def _penalized(self, gradients: list[th.Tensor]) -> list[th.Tensor]:
        """With the L2 penalty's gradient added, as Adam's fused kernel does by itself."""
        return [th.addcmul(g, p.detach(), self.ridge) for g, p in zip(gradients, self.parameters, strict=True)]

    def _optimizer_step(self, gradients_of: Step, *batch: th.Tensor) -> Sequence[th.Tensor]:
        """A step through the optimiser's own interface."""
        loss, *gradients = gradients_of(*batch)
        for parameter, gradient in zip(self.parameters, self._penalized(gradients), strict=True):
            parameter.grad = gradient
        self.policy.optimizer.step()
        self.policy.optimizer.zero_grad()
        return (loss,)

    def _adam_step(self, descend: Callable[[list[th.Tensor]], None], *batch: th.Tensor) -> Sequence[th.Tensor]:
        """The same step for Adam, without the bookkeeping that takes longer than its arithmetic."""
        loss, *gradients = self._gradients(*batch)
        descend(gradients)
        return (loss,)

    def _plain_adam(self) -> bool:
        """Whether the optimiser is one that ``_adam_step`` can stand in for."""
        optimizer = self.policy.optimizer
        group, *others = optimizer.param_groups
        if type(optimizer) is not th.optim.Adam or others:
            return False
        return bool(group["fused"]) and not (group["amsgrad"] or group["decoupled_weight_decay"])

    def _stepper(self, batch: Sequence[th.Tensor], ridge: float) -> Step:
        """The function that takes one step on a batch like this one."""
        optimizer = self.policy.optimizer
        group = optimizer.param_groups[0]
        if not self._plain_adam():
            self.ridge.fill_(ridge)
            gradients_of = self._graph(self._gradients, [], batch) if self.compile else self._gradients
            return partial(self._optimizer_step, gradients_of)

        means, squares, counts = (
            [optimizer.state[p][name] for p in self.parameters] for name in ("exp_avg", "exp_avg_sq", "step")
        )
        beta1, beta2 = group["betas"]
        settings = {"beta1": beta1, "beta2": beta2} | {name: group[name] for name in ("eps", "amsgrad", "maximize")}
        self.ridge.fill_(ridge + group["weight_decay"])
        if self.compile:

            @th.no_grad()
            def traceable(gradients: list[th.Tensor]) -> None:
                weights = [p.detach() for p in self.parameters]
                adam(
                    weights,
                    self._penalized(gradients),
                    means,
                    squares,
                    [],
                    counts,
                    foreach=False,
                    differentiable=True,
                    lr=self.learning_rate,
                    weight_decay=0.0,
                    **settings,
                )

            return self._graph(partial(self._adam_step, traceable), [*means, *squares, *counts], batch)

        weights = [p.detach() for p in self.parameters]
        kernel = partial(th._fused_adam_, lr=group["lr"], weight_decay=group["weight_decay"] + ridge, **settings)

        def fused(gradients: list[th.Tensor]) -> None:
            th._foreach_add_(counts, self.one, alpha=1.0)
            kernel(weights, gradients, means, squares, [], counts)

        return partial(self._adam_step, fused)

    def _graph(self, step: Step, optimizer_state: list[th.Tensor], batch: Sequence[th.Tensor]) -> Step:
        """``step`` compiled once for each shape of batch, and bound to the tensors that hold the state now."""
        state = [
            *self.head.parameters(),
            *self.head.buffers(),
            self.one,
            self.sharpness,
            self.learning_rate,
            self.ridge,
            *optimizer_state,
        ]
        shapes = tuple(column.shape for column in batch), tuple(map(id, self.parameters))
        if shapes not in self._compiled:
            self._compiled[shapes] = compile_step(step, state, batch)
        binding = shapes, [tensor.data_ptr() for tensor in state]
        if self._step is None or self._step[0] != binding:
            bound = partial(self._compiled[shapes], *(tensor.detach() for tensor in state))
            self._step = binding, CudaGraph(bound) if self.one.is_cuda else bound
        return self._step[1]
