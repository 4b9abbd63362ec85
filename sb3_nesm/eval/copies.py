"""Keeping the online network's three copies: the lagged one, the averaged one, and PPI's prior."""

from typing import TYPE_CHECKING

from gymnasium import spaces

from sb3_nesm.eval.schedules import recent_weight
from sb3_nesm.networks.head import Head, follow

if TYPE_CHECKING:
    from sb3_nesm.eval.algorithm import EVAL

# PPI's swaps wait for their rounds, but not in a queue longer than this.
MOST_SWAPS_DUE = 8


def refresh(model: EVAL) -> Head | None:
    """Before a round: catch up the lagged network, do a swap if PPI asked for one, and return PPI's prior."""
    policy, ppi = model.policy, model.policy.state.ppi
    if weight := 1 - (1 - model.tau) ** _lagged_updates_due(model):
        follow(policy.lagged.tensors(), policy.online.tensors(), weight)
    if ppi.due >= 1:
        follow(policy.swapped.tensors(), policy.online.tensors(), 1)
        ppi.swaps, ppi.due = ppi.swaps + 1, min(ppi.due - 1, MOST_SWAPS_DUE)
        ppi.sharpness = policy.state.temperature.sharpness
        # The floor must fade if θ is to reach the unregularised optimum. An actor whose width is steered has none.
        ppi.floor = 0.5 if model.beta == "auto" and policy.squash_output else 0.05 / (1 + ppi.swaps / 20)
        if weight == 1:
            return policy.lagged  # the same weights, so one pass serves both
    return policy.swapped if ppi.swaps else None


def average(model: EVAL, n: int) -> None:
    """After a round of ``n`` gradient steps: move the network that ``predict`` follows."""
    policy = model.policy
    weight = recent_weight(n, max(policy.state.clock.updates - n, 0), model.weight_averaging)
    follow(policy.averaged.tensors(), policy.online.tensors(), weight)


def _lagged_updates_due(model: EVAL) -> float:
    """How often ``tau`` would have been applied since the last call. DQN counts timesteps, and SAC gradient steps."""
    clock, interval = model.policy.state.clock, model.target_update_interval
    if interval == "auto" or isinstance(model.action_space, spaces.Box):
        before, now, interval = clock.lagged_updates, clock.updates, 1 if interval == "auto" else interval
    else:
        before, now = clock.lagged_age, clock.age
    clock.lagged_age, clock.lagged_updates = clock.age, clock.updates
    return max(now // interval - before // interval, 0)
