"""The network's view of a round's windows, in one batched pass, laid out for the equations."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch as th

from sb3_nesm.compilation import BatchGraph, suits_graph
from sb3_nesm.equations import trace_coefficient
from sb3_nesm.estimates import Estimates
from sb3_nesm.heads.base import Evaluation, Head
from sb3_nesm.replay import Chunk, Replay, StartStates

# A compiled pass takes this many rows at a time, and this many such batches in a call.
GRAPH_ROWS, GRAPH_SLOTS = 128, 32
# The estimates that a pass reads.
TEMPERATURES = ("sharpness", "swapped_sharpness", "prior_floor")


class Steps(NamedTuple):
    """Arrays of shape (length, windows). Values are in units of the reward scale."""

    reward: np.ndarray
    #: The step's own duration, without any reset delay. It is zero for a step that cannot be used.
    duration: np.ndarray
    terminated: np.ndarray
    #: False where the action mask after a truncation is unknown. ``None`` when all can be used.
    usable: np.ndarray | None
    #: V(s'), which is meaningless after a termination.
    v_next: np.ndarray
    #: V of the start states, or ``None`` when nothing terminated.
    v_start: np.ndarray | None
    #: min(1, π/μ).
    trace: np.ndarray
    #: How much of the next step's residual each step takes on.
    carry: np.ndarray
    evaluation: Evaluation

    def where_usable(self, delta: np.ndarray) -> np.ndarray:
        """The residuals, with zero for the steps that cannot be used."""
        return delta if self.usable is None else np.where(self.usable, delta, 0.0)


def following(steps: np.ndarray) -> np.ndarray:
    """What the next step of the window holds. The last step's is meaningless."""
    return np.concatenate([steps[1:], steps[:1]])


class Evaluator:
    """
    Passes replayed windows through a frozen network.

    :param compile: Whether to run the pass as a compiled graph, where that pays
    """

    def __init__(self, compile: bool):
        self.compile = compile
        self._graphs: dict[Any, BatchGraph] = {}
        self._temperatures = th.ones(len(TEMPERATURES))

    def __call__(self, replay: Replay, head: Head, swapped: Head | None, starts: StartStates) -> Steps:
        """
        Each observation passes through the network once: within a window, V(s') is the next step's V(s).

        :param replay: The windows
        :param head: The network
        :param swapped: PPI's prior, if any
        :param starts: The start states
        """
        windows, size, ended = replay.windows, replay.size, replay.windows.terminated.any()
        parts = [
            [column.numpy(force=True) for column in self._pass(chunk, head, swapped, replay.policy.estimates)]
            for chunk in replay.chunks_and_boundary(starts if ended else None)
        ]
        columns = parts[0] if len(parts) == 1 else [np.concatenate(column) for column in zip(*parts, strict=True)]
        evaluation = Evaluation(*(column[:size].reshape(replay.shape) for column in columns))
        v_boundary, n_cuts = Evaluation(*columns).value[size:], len(windows.cuts)
        v_next = following(evaluation.value)
        v_next.put(windows.cuts, v_boundary[:n_cuts])

        usable, duration = None, windows.durations
        if windows.cut_masks is not None:
            usable = np.ones(replay.shape, dtype=bool)
            usable.put(windows.cuts, windows.cut_masks.max(1))
            duration = duration * usable
        trace = trace_coefficient(evaluation.log_pi, windows.log_mu)
        return Steps(
            reward=windows.rewards,
            duration=duration,
            terminated=windows.terminated,
            usable=usable,
            v_next=v_next,
            v_start=v_boundary[n_cuts:] if ended else None,
            trace=trace,
            carry=following(trace) * windows.continues,
            evaluation=evaluation,
        )

    def _pass(self, chunk: Chunk, head: Head, swapped: Head | None, estimates: Estimates) -> Sequence[th.Tensor]:
        obs, actions, base = chunk
        inputs = head.evaluation_inputs(actions, base)
        key = head, swapped, len(inputs)
        if key not in self._graphs and not (self.compile and suits_graph(head)):
            return head.evaluate(obs, inputs, swapped, estimates)
        self._temperatures.numpy()[:] = [getattr(estimates, name) for name in TEMPERATURES]
        state = [self._temperatures, *head.tensors, *(() if swapped is None or swapped is head else swapped.tensors)]
        if key not in self._graphs:

            def evaluate(obs: th.Tensor, *inputs: th.Tensor) -> Evaluation:
                temperatures: Any = dict(zip(TEMPERATURES, self._temperatures, strict=True))
                return head.evaluate(obs, inputs, swapped, Estimates(**temperatures))

            self._graphs[key] = BatchGraph(evaluate, state, (obs, *inputs), GRAPH_ROWS, GRAPH_SLOTS)
        return self._graphs[key](state, obs, *inputs)
