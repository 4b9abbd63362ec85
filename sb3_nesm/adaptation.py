"""What EVAL adapts by itself: the reward's scale, the temperatures, the learning rate and the L2 penalty."""

import math

import numpy as np

from sb3_nesm.buffers import Windows
from sb3_nesm.estimates import Estimates
from sb3_nesm.heads.base import Spread

#: Targets are computed for this many gradient steps at once. Rates below are per full round.
ROUND_STEPS = 32
#: Running statistics cover this share of the gradient steps so far.
STATISTICS_SPAN = 0.1
FIRST_LEARNING_RATE = 3e-3
#: The L2 penalty is at its strongest between these ages.
RIDGE_FROM, RIDGE_UNTIL = 8000, 20_000
#: At this age an automatic β has let go of a user's prior by half.
LETTING_GO_STEPS = 8000
#: Limits on β times the reward scale: for the exploring policy under a uniform prior, and for a Box actor.
LEAST_SHARPNESS, MOST_BEHAVIOUR_SHARPNESS, MOST_BOX_SHARPNESS = 0.1, 10.0, 1000.0
#: How much sharper an automatic objective is than the policy that explores.
SHARPENING = 10.0
#: On an endless task without a user's prior, it grows as much again from this age.
SHARPER_FROM = 10_000
#: A Box actor's KL from the uniform policy, for each dimension, under an automatic β.
BOX_DIVERGENCE = 1.1


def recent_weight(estimates: Estimates, steps: int, span: float) -> float:
    """The weight of the latest ``steps`` in an average over the last ``span`` of all the gradient steps."""
    return steps / (steps + span * estimates.updates)


def variance(x: np.ndarray) -> float:
    """numpy's ``var``, at a third of its overhead."""
    deviations = x - x.sum() / x.size
    return float(np.vdot(deviations, deviations)) / x.size


def learning_rate(estimates: Estimates, shallow: bool) -> float:
    """
    The default learning rate. It falls as experience and updates both grow, and needs no budget.

    :param estimates: Gives the model's age
    :param shallow: Whether the network is a plain perceptron, with no features extractor to train
    """
    return FIRST_LEARNING_RATE * (1 if shallow else 1 / 3) / math.sqrt(1 + min(estimates.age, estimates.updates) / 1000)


def overfitting_risk(estimates: Estimates, target_variance: float) -> float:
    """
    The share of the targets that is noise, over the amount of experience, as in a Bayesian ridge regression.

    A young network explains little even of exact targets, so this starts from zero.
    """
    noise = min(1.0, estimates.loss / target_variance) if target_variance else 0.0
    age = max(estimates.age, 1)
    return noise * min((age / RIDGE_FROM) ** 2, 1, RIDGE_UNTIL / age)


def update_scale(
    estimates: Estimates, windows: Windows, reset_reward: float, weight: float, beta: float | None
) -> None:
    """
    Follow the size of the rewards: their spread on an endless task, and their RMS once episodes end.

    :param estimates: Updated in place
    :param windows: Replayed steps
    :param reset_reward: The reward for a termination
    :param weight: Their weight in the running moments
    :param beta: β, if it is fixed
    """
    rewards, durations = windows.rewards.ravel().astype(np.float64), windows.durations.ravel()
    if windows.terminated.any():
        rewards[windows.terminated.ravel()] += reset_reward
        estimates.first_ending = estimates.first_ending or estimates.age
    estimates.duration_mean += weight * (float(durations.sum()) / len(durations) - estimates.duration_mean)
    step_time, batch_mean = estimates.duration_mean or 1.0, float(rewards.sum()) / len(rewards)
    if step_time != 1:  # what a step earns by merely lasting longer is no spread
        rewards -= batch_mean / step_time * durations
    shift = batch_mean - estimates.reward_mean
    estimates.reward_mean += weight * shift
    estimates.reward_variance += weight * (variance(rewards) + (1 - weight) * shift**2 - estimates.reward_variance)

    mean, spread = estimates.reward_mean, math.sqrt(estimates.reward_variance)
    scale = math.hypot(mean, spread) if estimates.first_ending or spread <= 1e-9 * abs(mean) else spread
    scale = max(scale or 1.0, 0.0 if beta is None else 0.01 / beta)
    centre = 0.0 if estimates.first_ending else mean / step_time
    if estimates.updates:
        estimates.theta = centre + (estimates.theta - centre) * scale / estimates.scale
    elif not estimates.first_ending:  # hopeful at first, so that the states tried so far look worse than the rest
        estimates.theta = centre + scale / step_time
    estimates.scale = scale


def note_swap(estimates: Estimates, fades: bool) -> None:
    """
    Count one of PPI's swaps.

    :param estimates: Updated in place
    :param fades: Whether the floor under the prior fades, as it must if θ is to reach the unregularised optimum
    """
    estimates.swaps += 1
    estimates.swaps_due -= 1
    estimates.swapped_sharpness = estimates.sharpness
    estimates.prior_floor = 0.05 / (1 + estimates.swaps / 20) if fades else 0.5


def letting_go(estimates: Estimates) -> float:
    """From 0 to 1 as evidence builds: how far an automatic β may stray from a user's prior."""
    return (1 + estimates.age) / (LETTING_GO_STEPS + estimates.age)


def steer_discrete(
    estimates: Estimates, spread: Spread, share: float, fixed: bool, entropy: float | None, freedom: float
) -> None:
    """
    Steer the exploring policy's entropy, and keep an automatic β sharper than that policy.

    :param estimates: Updated in place
    :param spread: How soft the policies are now
    :param share: The share of a full round that has passed
    :param fixed: Whether β is a number
    :param entropy: The exploring policy's entropy, as a share of the prior's. ``None`` explores with the policy itself.
    :param freedom: How far to let go of the prior, from 0 to 1
    """
    error = 1 - (0.5 if entropy is None else entropy) - spread.divergence
    soft = estimates.behaviour_sharpness * math.exp(0.2 * share * max(error, -1.0))
    # It takes a sharper β to overrule a confident prior.
    most = MOST_BEHAVIOUR_SHARPNESS / max(spread.prior_softness, 0.05) ** 1.5
    if fixed:
        soft = min(max(soft, LEAST_SHARPNESS * min(1.0, estimates.sharpness)), most, estimates.sharpness)
    else:
        soft = min(max(soft, LEAST_SHARPNESS), most * freedom)
        estimates.sharpness = soft * (1 + freedom * spread.prior_softness * (SHARPENING - 1))
        if freedom == 1 and not estimates.first_ending:
            # The KL cost is paid by the step, so it would favour long steps and states with few allowed actions.
            estimates.sharpness *= min(max(1.0, estimates.age / SHARPER_FROM) ** 2, SHARPENING)
    estimates.behaviour_sharpness = estimates.sharpness if entropy is None else soft


def steer_box(
    estimates: Estimates,
    spread: Spread,
    share: float,
    fixed: bool,
    entropy: float | None,
    freedom: float,
    target: float = BOX_DIVERGENCE,
) -> None:
    """
    Steer an automatic β by the actor's width, and widen the exploring policy where the actor is narrow.

    The arguments are those of :func:`steer_discrete`, and:

    :param target: The actor's KL from the prior to steer to, for each dimension
    """
    if not fixed:
        error = freedom * target - spread.divergence
        sharpness = estimates.sharpness * math.exp(0.1 * share * min(max(error, -1.0), 1.0))
        estimates.sharpness = min(max(sharpness, LEAST_SHARPNESS), MOST_BOX_SHARPNESS)
    widening = 0.0 if entropy is None else max(0.0, spread.divergence - 2 * (1 - entropy))
    estimates.behaviour_sharpness = estimates.sharpness * math.exp(-2 * min(widening, 5.0))
