"""The network's view of a round's windows, in one batched pass, laid out for the equations."""

from typing import NamedTuple

import torch as th

from sb3_nesm.equations import trace_coefficient
from sb3_nesm.heads.base import Evaluation, Head
from sb3_nesm.replay import Replay, StartStates


class Steps(NamedTuple):
    """Tensors of shape (length, windows). Values are in units of the reward scale."""

    reward: th.Tensor
    #: The step's own duration, without any reset delay. It is zero for a step that cannot be used.
    duration: th.Tensor
    terminated: th.Tensor
    #: False where the action mask after a truncation is unknown. ``None`` when all can be used.
    usable: th.Tensor | None
    #: V(s'), which is meaningless after a termination.
    v_next: th.Tensor
    #: V of the start states, or ``None`` when nothing terminated.
    v_start: th.Tensor | None
    #: min(1, π/μ).
    trace: th.Tensor
    #: How much of the next step's residual each step takes on.
    carry: th.Tensor
    evaluation: Evaluation

    def where_usable(self, delta: th.Tensor) -> th.Tensor:
        """The residuals, with zero for the steps that cannot be used."""
        return delta if self.usable is None else th.where(self.usable, delta, 0.0)


def evaluate_windows(replay: Replay, lagged: Head, swapped: Head | None, starts: StartStates) -> Steps:
    """
    Each observation passes through the network once: within a window, V(s') is the next step's V(s).

    :param replay: The windows
    :param lagged: The network that gives the targets
    :param swapped: PPI's prior, if any
    :param starts: The start states
    """
    windows, estimates = replay.windows, replay.policy.estimates
    parts = [lagged.evaluate(*chunk, swapped, estimates) for _, chunk in replay.chunks()]
    columns = parts[0] if len(parts) == 1 else [th.cat(column) for column in zip(*parts, strict=True)]
    evaluation = Evaluation(*(column.view(replay.shape) for column in columns))

    ended, n_cuts = bool(windows.terminated.any()), len(windows.cuts)
    boundary = replay.boundary_chunks(starts if ended else None)
    v_boundary = th.cat([lagged.value(obs, base, swapped, estimates) for obs, base in boundary])
    cuts = replay.tensor(windows.cuts)
    v_next = evaluation.value.roll(-1, 0).put_(cuts, v_boundary[:n_cuts])

    usable, duration = None, replay.tensor(windows.durations)
    if windows.cut_masks is not None:
        usable = th.ones_like(v_next, dtype=th.bool).put_(cuts, replay.tensor(windows.cut_masks.max(1)))
        duration = duration * usable
    trace = trace_coefficient(evaluation.log_pi, replay.tensor(windows.log_mu))
    carry = trace.roll(-1, 0)
    return Steps(
        reward=replay.tensor(windows.rewards),
        duration=duration,
        terminated=replay.tensor(windows.terminated),
        usable=usable,
        v_next=v_next,
        v_start=v_boundary[n_cuts:] if ended else None,
        trace=trace,
        carry=carry.mul_(replay.tensor(windows.continues)),
        evaluation=evaluation,
    )
