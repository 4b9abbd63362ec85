"""θ: the rate in the targets, and the better estimate of it that users see."""

from typing import TYPE_CHECKING

import numpy as np
import torch as th

from sb3_nesm.buffers import Windows
from sb3_nesm.eval.equations import on_policy_weights, rate_correction, residual
from sb3_nesm.eval.replay import Replay, read_states
from sb3_nesm.eval.schedules import ROUND_STEPS, recent_weight
from sb3_nesm.eval.state import Rate
from sb3_nesm.eval.targets import following

if TYPE_CHECKING:
    from sb3_nesm.eval.algorithm import EVAL

#: The rate that users see is measured once in so many gradient steps.
MEASURE_EVERY = 256
#: Measurements, or trials, are averaged over this share of all of them.
SPAN = 0.15
#: The weight of the latest miss, in judging whether the rate has moved.
MISS_WEIGHT = 0.15
#: Two sets of at least this many start states clearly differ if their mean values lie so many standard errors apart.
LEAST_COMPARED, CLEAR_ERRORS = 4, 3.0


def reported(model: EVAL) -> float:
    """The rate that users see, within the range that the rewards allow."""
    rate, episodes = model.policy.state.rate, model.policy.state.episodes
    if model.holds_trials and rate.trial_time:
        theta = rate.trial_reward / rate.trial_time
    elif model.seeks_return and episodes.time:  # until a trial tells, what all the steps earned
        return episodes.reward / episodes.time
    else:
        theta = rate.theta if model.risk else rate.measured
    return min(max(theta, rate.low), rate.high) if rate.low <= rate.high else theta


def note_range(model: EVAL, windows: Windows) -> None:
    """Widen the range of the rates that single steps have paid, with any fixed delay."""
    rate, rewards, durations = model.policy.state.rate, windows.rewards, windows.durations
    if model.fixed_delay is not None and windows.terminated.any():
        rewards, durations = (
            rewards + model.reset_reward * windows.terminated,
            durations + model.fixed_delay * windows.terminated,
        )
    rates = rewards / np.maximum(durations, 1e-30, dtype=np.float64)
    rate.low, rate.high = min(rate.low, float(rates.min())), max(rate.high, float(rates.max()))


def move_theta(model: EVAL, correction: float, shift: float, n: int) -> float:
    """
    Move the θ of the targets by its share of a correction, and return the change. Both are in units of the scale.

    It may be hopeful by one scale. Beyond that it would only be feeding on the network's errors.

    :param model: The model
    :param correction: What would bring the round's residuals to their fixed point
    :param shift: What the round's targets take from every value, to centre them
    :param n: The round's gradient steps
    """
    state = model.policy.state
    rate, scale = state.rate, state.scale
    if state.episodes.anchored and model.seeks_return:
        state.episodes.end_value -= shift
        return 0.0
    low, high, step_time = rate.low, rate.high, scale.duration or 1.0
    if state.episodes.terminations:
        low, high = (
            min(low, 0) + min(model.reset_reward, 0) / step_time,
            max(high, 0) + max(model.reset_reward, 0) / step_time,
        )
    before, share = rate.theta, 1 - (1 - model.theta_step) ** (n / ROUND_STEPS)
    margin = scale.value / step_time
    rate.theta = min(max(before + share * scale.value * correction, low - margin), high + margin)
    return (rate.theta - before) / scale.value


def measure(model: EVAL, replay: Replay) -> None:
    """
    Estimate the rate of the policy that ``predict`` follows.

    The θ in the targets takes on the network's errors wherever the buffer has data. Weighting the residuals by how
    likely the policy is to be there removes most of that, and changes nothing at the exact solution. An automatic β
    is no part of the user's objective, so there the policy is the deterministic one and pays no KL cost.
    That policy favours the steps that were lucky, so it is measured on those that the network has hardly seen yet.
    """
    policy, state, automatic = model.policy, model.policy.state, model.beta == "auto"
    if model.risk or model.seeks_return or (model.holds_trials and state.rate.trial_time):
        return
    # Under a numeric β, PPI's KL cost must be that of the network which was trained against its prior.
    head = policy.lagged if replay.swapped is not None and not automatic else policy.averaged
    newest, state.rate.measured_at = int(state.clock.experience - state.rate.measured_at), state.clock.experience
    if automatic and newest > 0:
        windows = model._targets.sample(replay.n_batches, replay.batch_size, newest)
        replay = Replay(windows, policy, replay.normalizer, replay.swapped, replay.n_batches, replay.batch_size)
    steps, windows, scale = model._targets.steps(replay, head, measuring=True), replay.windows, state.scale.value
    seen, trace = steps.evaluation, steps.trace
    if policy.choices:  # π itself is a weight that needs no μ, which logged data may lack
        trace = seen.likeliest.astype(np.float32) if automatic else np.maximum(trace, np.exp(seen.log_pi))
    # Of many dimensions, hardly a step has all as the policy would.
    weights = on_policy_weights(trace, following(trace) * windows.continues) + 1e-3
    if windows.continues.any():  # the state that a time limit restarts in is no part of the long run
        weights[1:] *= (windows.continues | windows.terminated)[:-1]
    theta, duration = state.rate.theta / scale, steps.duration
    delta = residual(steps.reward, duration, theta, steps.v_next, seen.q) + automatic * np.nan_to_num(seen.cost)
    estimate = scale * (theta + rate_correction((weights * delta).ravel(), (weights * duration).ravel(), 0).item())
    # Rates are averaged by the time that they cover, since a few endings may hold much of it.
    rate, weight = state.rate, recent_weight(MEASURE_EVERY, state.clock.updates, SPAN)
    if time := float((weights * duration).mean()):
        weight = _alert(rate, weight, time * (estimate - rate.measured)) if rate.measured_time else weight
        rate.measured_time += weight * (time - rate.measured_time) if rate.measured_time else time
        rate.measured += weight * time / rate.measured_time * (estimate - rate.measured)


def note_trial(rate: Rate, steps: float, reward: float, time: float, so_far: float) -> None:
    """Take in the totals of a trial, after about so many steps of trials."""
    weight = recent_weight(steps, so_far, SPAN)
    if rate.trial_time:
        weight = _alert(rate, weight, reward - time * rate.trial_reward / rate.trial_time)
    rate.trial_reward += weight * (reward / steps - rate.trial_reward)
    rate.trial_time += weight * (time / steps - rate.trial_time)


def _alert(rate: Rate, weight: float, miss: float) -> float:
    """Raise the weight of a measurement while the misses keep to one side: the policy has changed, and is not lucky."""
    rate.miss += MISS_WEIGHT * (miss - rate.miss)
    rate.squared_miss += MISS_WEIGHT * (miss**2 - rate.squared_miss)
    return max(weight, (rate.miss**2 / rate.squared_miss) ** 3) if rate.squared_miss else weight


@th.no_grad()
def start_luck(model: EVAL, back: int) -> float:
    """
    How much more reward the network expects from a start state than from those so far on average.

    It has mean zero whatever the network knows, so a trial is rid of it without bias.

    :param model: The model
    :param back: Which start state, where 1 is the newest
    """
    policy, head = model.policy, model.policy.averaged
    obs, base = read_states(policy, model._vec_normalize_env, model._starts["obs"], model._starts["masks"])
    actions = head.act(obs, base, policy.state.temperature.sharpness, True)
    values = head.evaluate(obs, head.evaluation_inputs(actions, base, True), None, policy.temperatures).value
    if back > len(values):
        return 0.0
    return policy.state.scale.value * (float(values[-back]) - steady_mean(values.numpy(force=True)))


def steady_mean(values: np.ndarray) -> float:
    """The mean of a series, less any older halves that clearly differ, as a curriculum's earlier stages do."""
    older, newer = np.array_split(values, 2)
    if len(newer) >= LEAST_COMPARED:
        standard_error = np.sqrt(older.var() / len(older) + newer.var() / len(newer))
        if abs(newer.mean() - older.mean()) > CLEAR_ERRORS * standard_error:
            return steady_mean(newer)
    return float(values.mean())
