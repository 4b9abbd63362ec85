"""What EVAL adapts by itself: the reward's scale, the temperatures, the damping and the learning rate."""

import math

import numpy as np

from sb3_nesm.estimates import Estimates
from sb3_nesm.knobs import K

#: Targets are computed for this many gradient steps at once. Rates below are per full round.
ROUND_STEPS = 32
#: Running statistics cover this share of the gradient steps so far.
STATISTICS_SPAN = 0.1


def recent_weight(estimates: Estimates, steps: int, span: float) -> float:
    """The weight of the latest ``steps`` in an average over the last ``span`` of all the gradient steps."""
    return steps / (steps + span * estimates.updates)


def learning_rate(estimates: Estimates) -> float:
    """The default learning rate. It falls as experience and updates both grow, and needs no budget."""
    return K["lr"] / (1 + min(estimates.age, estimates.updates) / K["lr_steps"]) ** K["lr_pow"]


def early_phase(estimates: Estimates) -> float:
    """From 1 to exactly 0, for good: the strength of what helps early and would bias the answer later."""
    return max(0.0, 1 - estimates.age / K["damp_steps"])


def update_scale(estimates: Estimates, rewards: np.ndarray, ended: bool, weight: float, beta: float | None) -> None:
    """
    Follow the size of the rewards: their spread on an endless task, and their RMS once episodes end.

    :param estimates: Updated in place
    :param rewards: Replayed rewards
    :param ended: Whether a termination was among them
    :param weight: Their weight in the running moments
    :param beta: β, if it is fixed
    """
    rewards = rewards.astype(np.float64)
    shift = float(rewards.mean()) - estimates.reward_mean
    variance = float(rewards.var()) + (1 - weight) * shift**2
    estimates.reward_mean += weight * shift
    estimates.reward_variance += weight * (variance - estimates.reward_variance)
    estimates.episodic = float(estimates.episodic or ended)

    mean, spread = estimates.reward_mean, math.sqrt(estimates.reward_variance)
    scale = math.hypot(mean, spread) if estimates.episodic or spread <= 1e-9 * abs(mean) else spread
    scale = max(scale or 1.0, 0.0 if beta is None else 0.01 / beta)
    centre = 0.0 if estimates.episodic else mean
    if estimates.updates == 0:
        estimates.theta = centre if estimates.episodic else mean + K["theta0"] * scale
    else:
        estimates.theta = centre + (estimates.theta - centre) * scale / estimates.scale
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
    estimates.prior_floor = K["floor"] / (1 + estimates.swaps / K["floor_swaps"]) if fades else 0.5


def letting_go(estimates: Estimates) -> float:
    """From 0 to 1 as evidence builds: how far an automatic β may stray from a user's prior."""
    return (1 + estimates.age) / (K["letgo"] + estimates.age)


def steer_discrete(
    estimates: Estimates, divergence: float, share: float, fixed: bool, entropy: float | None, freedom: float
) -> None:
    """
    Steer the exploring policy's entropy, and keep an automatic β sharper than that policy.

    :param estimates: Updated in place
    :param divergence: The exploring policy's KL from the prior, as a share of log(number of actions)
    :param share: The share of a full round that has passed
    :param fixed: Whether β is a number
    :param entropy: The exploring policy's entropy, as a share of the most. ``None`` explores with the policy itself.
    :param freedom: How far to let go of the prior, from 0 to 1
    """
    target = (0.5 if entropy is None else entropy) / (1 + estimates.age / K["ent_steps"])
    soft = estimates.behaviour_sharpness if estimates.updates else K["b0"]
    soft *= math.exp(0.2 * share * (1 - target - divergence))
    if fixed:
        soft = min(max(soft, 0.1 * min(1.0, estimates.sharpness)), K["bmax"], estimates.sharpness)
    else:
        soft = min(max(soft, K["bmin"]), K["bmax"] * freedom)
        estimates.sharpness = soft * (1 + freedom * (K["sharpen"] * (1 + estimates.age / K["sharpen_steps"]) - 1))
    estimates.behaviour_sharpness = estimates.sharpness if entropy is None else soft


def steer_box(
    estimates: Estimates,
    divergence: float,
    share: float,
    fixed: bool,
    entropy: float | None,
    freedom: float,
    target: float | None,
) -> None:
    """
    Steer an automatic β by the actor's width, and widen the exploring policy where the actor is narrow.

    The arguments are those of :func:`steer_discrete`, except:

    :param divergence: The actor's KL from the prior, for each action dimension
    :param target: The KL to steer to, if not the default
    """
    if not fixed:
        error = freedom * (K["box_kl"] if target is None else target) - divergence
        sharpness = estimates.sharpness if estimates.updates else K["box_b0"]
        sharpness *= math.exp(K["box_rate"] * share * min(max(error, -1.0), 1.0))
        estimates.sharpness = min(max(sharpness, 0.1), K["box_max"])
    widening = 0.0 if entropy is None else max(0.0, divergence - K["box_bkl"] * (1 - entropy))
    estimates.behaviour_sharpness = estimates.sharpness * math.exp(-2 * min(widening, 5.0))
