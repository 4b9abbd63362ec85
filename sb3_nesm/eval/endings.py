"""What the end of an episode is worth: a delay, which ``reset_delay="auto"`` steers, and then a restart."""

import math
from typing import NamedTuple

import numpy as np

from sb3_nesm.common.moments import merge_moments
from sb3_nesm.eval.state import Episodes, State

#: Where the automatic delay starts, and what "auto" means beside a numeric β.
USUAL_DELAY = 100.0
LONGEST_DELAY = 10_000.0
#: The factors of e by which the automatic delay can grow, and shrink, over a task's patience.
GROWTH, SHRINKAGE = 1.5, 15.0
#: Below this correlation, an episode's return is mostly a matter of its length.
STRONG_CORRELATION = -0.5


class Ending(NamedTuple):
    """An ending as the residual takes it."""

    #: What it pays, in the environment's units.
    reward: float
    #: The time that θ is charged for.
    time: float
    #: The chance that a step which does not terminate is cut by the time limit, where that counts as an ending.
    hazard: float


def note_steps(episodes: Episodes, n: int, reward: float, time: float, ends: tuple[int, int], weight: float) -> None:
    """Take in the totals of ``n`` steps, where ``ends`` counts their terminations and their truncations."""
    terminated, truncated = ends
    episodes.terminations += terminated
    episodes.endings += terminated + truncated
    for name, total in ("reward", reward), ("time", time), ("terminated", terminated), ("truncated", truncated):
        setattr(episodes, name, getattr(episodes, name) + weight * (total / n - getattr(episodes, name)))


def note_episode(episodes: Episodes, total: float, length: float, span: float) -> None:
    """Take in the return and the length of an exploring episode, into moments over about ``span`` steps."""
    e = episodes
    weight = min(0.2, e.mean_length / (e.mean_length + span)) if e.mean_length else 1.0
    shifts = (total - e.mean_return) * (length - e.mean_length)
    e.covariance += weight * ((1 - weight) * shifts - e.covariance)
    e.mean_return, e.return_variance = merge_moments(e.mean_return, e.return_variance, total, 0.0, weight)
    e.mean_length, e.length_variance = merge_moments(e.mean_length, e.length_variance, length, 0.0, weight)


def steer_delay(state: State, maturing: float, mature: bool) -> None:
    """
    Lengthen the automatic delay while it could rank episodes otherwise than their return does.

    A finite delay favours short episodes where returns are positive, and long ones where they are negative. If the
    favoured episodes are also the better ones, it does no harm, and a shorter delay makes a wasted step easier to see.

    :param state: Updated in place
    :param maturing: The share of the task's patience that has passed since the last call
    :param mature: Whether all of it has. Until then θ is hopeful by design, and its promise means little.
    """
    e = state.episodes
    spreads = math.sqrt(e.return_variance * e.length_variance)
    varied = spreads * e.mean_length > 1e-4 * abs(e.mean_return) * e.length_variance
    # A network that hopes for gains while the episodes lose needs the charge for each step that a short delay brings.
    deluded = e.mean_return < 0 < state.rate.theta
    conflict = math.copysign(1, e.mean_return) * e.covariance / spreads if varied and not deluded else 0.0
    promised = state.rate.theta * (state.scale.duration or 1.0) * (e.mean_length + e.delay)
    # Where rewards are rare, exploring episodes earn far less than the policy can.
    believable = 2 * max(e.mean_return, state.scale.highest, 0) + math.sqrt(e.return_variance)
    if conflict < STRONG_CORRELATION:
        delay = max(e.delay * math.exp(-SHRINKAGE * maturing), min(e.delay, USUAL_DELAY, e.mean_length / 2))
    elif mature and varied and promised > believable and e.delay >= USUAL_DELAY:
        # θ is taking up the network's errors. Under a long delay it could not, and they would pile up in the values.
        delay = max(e.delay * math.exp(-GROWTH * maturing), USUAL_DELAY)
    elif conflict > 0:
        delay = min(e.delay * math.exp(GROWTH * maturing * min(1.0, 4 * conflict)), LONGEST_DELAY)
    else:
        delay = max(e.delay, min(e.delay * math.exp(GROWTH * maturing), USUAL_DELAY))
    # The price of an ending, the delay times θ, is what has been learned.
    state.rate.theta *= (e.mean_length + e.delay) / (e.mean_length + delay)
    e.delay = delay


def ending(state: State, reset_delay: float | None, reset_reward: float, youth: float, rewards: np.ndarray) -> Ending:
    """
    Price the delay: at θ, or while the model is young at the rate really earned, since an early θ is too hopeful.

    :param state: The model's state
    :param reset_delay: The delay, or ``None`` for the automatic one. Under that, a time limit is an ending too.
    :param reset_reward: The reward for a termination
    :param youth: From 1 to 0
    :param rewards: Some replayed rewards
    """
    e, hazard = state.episodes, 0.0
    if reset_delay is not None:
        delay = reset_delay
    elif e.episodic:
        delay, hazard = e.charged_delay * state.scale.duration, e.truncated
    else:  # one ending does not make a task episodic
        delay = 0.0
    if not youth or not e.time:
        return Ending(0.0, delay, hazard)
    earned = (e.reward + reset_reward * e.terminated) / (e.time + delay * (e.terminated + hazard))
    # Where many steps pay, a beginner's losses are no reason to quit.
    if reset_delay is None and earned < 0 and 10 * np.count_nonzero(rewards > 0) >= rewards.size:
        earned = 0.0
    return Ending(-youth * delay * earned, (1 - youth) * delay, hazard)


def soften_surprises(state: State, delta: np.ndarray, terminated: np.ndarray) -> np.ndarray:
    """
    Keep an ending's residual within the range of the rewards, while all episodes are of one length.

    An ending that the observation foretells has no larger residual at the fixed point. One that it does not is a time
    limit, which no action can change, and the whole jump to V(start) would be noise.
    """
    if not state.episodes.of_one_length:
        return delta
    most = (max(state.scale.highest, 0) - min(state.scale.lowest, 0)) / state.scale.value
    return np.where(terminated, delta.clip(-most, most), delta)


def anchor(state: State, end: Ending, v_start: float, wanted: bool) -> Ending:
    """
    Hold V after an ending still, and let θ follow from V(end) = V(start) − delay·θ. The fixed point is the same.

    Under a long delay, a learned θ would have to price an ending to within one step's reward.

    :param state: Updated in place
    :param end: The ending as :func:`ending` priced it
    :param v_start: The mean V of the start states
    :param wanted: Whether to hold it
    """
    e, scale = state.episodes, state.scale
    if wanted and not e.anchored:
        e.end_value = v_start + (end.reward - end.time * state.rate.theta) / scale.value
    e.anchored = float(wanted)
    if not wanted:
        return end
    delay = e.delay * (scale.duration or 1.0)
    state.rate.theta = (v_start - e.end_value) * scale.value / delay
    return Ending(0.0, delay, end.hazard)
