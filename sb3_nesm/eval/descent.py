"""Gradient steps on one loss: eagerly or as a compiled graph, through Adam's kernel or the optimiser's interface."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch as th
from torch.optim.adam import adam

from sb3_nesm.common import kernels
from sb3_nesm.eval.compile import BatchGraph, Step


def adam_state(optimizer: th.optim.Optimizer, weights: Sequence[th.Tensor]) -> tuple[th.Tensor, list[list[th.Tensor]]]:
    """Adam's means, squares and step counts for some weights. The counts become views of the first result."""
    for weight in weights:
        if not optimizer.state.get(weight):
            zeros = {name: th.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
            optimizer.state[weight] = {"step": th.zeros((), device=weight.device), **zeros}
    states = [optimizer.state[weight] for weight in weights]
    counts = th.stack([state["step"] for state in states])
    for state, count in zip(states, counts.unbind(), strict=True):
        state["step"] = count
    return counts, [[state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step")]


def is_plain_adam(optimizer: th.optim.Optimizer) -> bool:
    """Whether the optimiser is one that Adam's kernel can stand in for."""
    group, *others = optimizer.param_groups
    if type(optimizer) is not th.optim.Adam or others:
        return False
    return bool(group["fused"]) and not (group["amsgrad"] or group["decoupled_weight_decay"])


class Descent:
    """
    Moves some weights down a loss, one batch at a time.

    :param policy: Its optimiser, which a user may replace, holds the weights' settings and state
    :param compile: Whether to run each step as a compiled graph
    """

    def __init__(self, policy: Any, compile: bool):
        self.policy, self.compile = policy, compile
        self.weights: list[th.Tensor] = []
        #: What ``gradients`` gave first, for each step of the round.
        self.losses: list[th.Tensor] = []
        self.step: Callable[[], None]
        self._graphs: dict[Any, BatchGraph] = {}
        self._state: list[list[th.Tensor]] = []
        self._one = th.ones(())
        #: The weights whose L2 penalty is another multiple of the ridge than 1.
        self._shares: dict[th.Tensor, float] = policy.online.ridge_shares()

    def begin(
        self, gradients: Step, state: list[th.Tensor], columns: Sequence[th.Tensor], rows: int, slots: int, ridge: float
    ) -> None:
        """
        Make ``step`` go through the batches of some columns.

        :param gradients: Takes a batch of each column, and gives its losses and then a gradient for each of ``weights``
        :param state: The tensors that it reads, for a compiled graph
        :param columns: The round's data
        :param rows: The rows in a batch
        :param slots: The most batches in a round
        :param ridge: The strength of an L2 penalty on the weights
        """
        self.losses, self._gradients, self._ridge = [], gradients, ridge
        self.optimizer = optimizer = self.policy.optimizer
        weights = self.weights
        self._batches: Iterator[Any] = zip(*(column.contiguous().split(rows) for column in columns), strict=True)
        key = optimizer, rows, tuple(column.shape[1:] for column in columns), tuple(map(id, weights))
        if not is_plain_adam(optimizer) or not self.is_unwatched():
            self.step = self._public_step
            if self.compile:
                graph = self._graph((key, "gradients"), gradients, state, columns, rows, 1)
                self._gradients = lambda *batch: [result.clone() for result in graph(state, *batch)]
            return
        known = self._state and len(self._state[2]) == len(weights)
        if not known or any(
            optimizer.state[w].get("step") is not n for w, n in zip(weights, self._state[2], strict=True)
        ):
            self._counts, self._state = adam_state(optimizer, weights)
            self._numbers = self._counts.new_zeros(3)
        group = optimizer.param_groups[0]
        self._settings = dict(zip(("beta1", "beta2"), group["betas"], strict=True))
        self._settings |= {name: group[name] for name in ("eps", "amsgrad", "maximize")}
        self._decay, self.step = group["weight_decay"] + ridge, self._fused_step
        if self.compile:
            state = [*state, self._numbers, self._counts, *self._state[0], *self._state[1]]
            self._compiled, self._rate = self._graph(key, self._traced_step, state, columns, rows, slots), None
            self._compiled.load(state, columns)
            self.step, self._done = self._compiled_step, 0

    def is_unwatched(self) -> bool:
        """Whether no hook would miss a step that goes round autograd or the optimiser."""
        return not kernels.is_watched(self.policy.optimizer, self.weights)

    def _graph(self, key: Any, *arguments: Any) -> BatchGraph:
        if key not in self._graphs:
            self._graphs[key] = BatchGraph(*arguments)
        return self._graphs[key]

    def _public_step(self) -> None:
        loss, *gradients = self._gradients(*next(self._batches))
        for weight, gradient in zip(self.weights, gradients, strict=True):
            weight.grad = gradient.view_as(weight).add(weight, alpha=self._ridge * self._shares.get(weight, 1))
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.losses.append(loss)

    def _with_shares(self, gradients: Sequence[th.Tensor], ridge: Any) -> list[th.Tensor]:
        """Add what some weights' penalty differs by from the one that Adam applies to all."""
        return [
            gradient + (self._shares[weight] - 1) * ridge * weight.detach() if weight in self._shares else gradient
            for gradient, weight in zip(gradients, self.weights, strict=True)
        ]

    def _fused_step(self) -> None:
        loss, *gradients = self._gradients(*next(self._batches))
        if self._shares and self._ridge:
            gradients = self._with_shares(gradients, self._ridge)
        self._counts.add_(self._one)
        rate = self.optimizer.param_groups[0]["lr"]
        kernels.fused_adam(self.weights, gradients, self._state, lr=rate, weight_decay=self._decay, **self._settings)
        self.losses.append(loss)

    def _traced_step(self, *batch: th.Tensor) -> Sequence[th.Tensor]:
        """torch's own Adam, in the form that can be traced."""
        loss, *gradients = self._gradients(*batch)
        (rate, decay, ridge), weights = self._numbers.unbind(), [weight.detach() for weight in self.weights]
        gradients = self._with_shares(gradients, ridge)
        gradients = [th.addcmul(gradient, weight, decay) for gradient, weight in zip(gradients, weights, strict=True)]
        settings: Any = {"foreach": False, "differentiable": True, "lr": rate, "weight_decay": 0.0, **self._settings}
        adam(weights, gradients, self._state[0], self._state[1], [], list(self._counts.clone().unbind()), **settings)
        self._counts.add_(1)
        return (loss,)

    def _compiled_step(self) -> None:
        if (rate := self.optimizer.param_groups[0]["lr"]) != self._rate:
            self._rate = rate
            self._numbers.copy_(th.tensor([rate, self._decay, self._ridge]))
        self._compiled.run()
        self._done += 1

    def taken_losses(self) -> th.Tensor:
        """The first result of ``gradients`` for the steps since ``begin``, joined."""
        return th.cat(self.losses) if self.losses else self._compiled.outputs[0][: self._done * self._compiled.rows]
