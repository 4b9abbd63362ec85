"""
What speeds up the first steps of learning and would bias the answer if it stayed.

Most are terms added to the residual. All fall to exactly zero with the model's age, and never return.
"""

import math

import numpy as np
import torch as th

from sb3_nesm.actions import JointActions
from sb3_nesm.buffers import Windows
from sb3_nesm.estimates import Estimates
from sb3_nesm.replay import Replay
from sb3_nesm.targets import Steps

SHORT_FADE, LONG_FADE = 20_000, 40_000
# A low V is damped less than a high one, so that a distant failure is still seen coming.
BAD_NEWS_SHARE = 0.6
# What full caution multiplies these by.
CAUTIOUS_WINDOW, CAUTIOUS_THETA_STEP, CAUTIOUS_DAMPING, CAUTIOUS_RIDGE = 0.375, 1 / 6, 4 / 3, 2.0
# The share of the rewards' variance that the actions may leave unexplained, for curiosity to go on.
UNEXPLAINED = 1e-4
# Once a reward has depended on the state, curiosity shrinks by this factor each round, and soon stops.
CURIOSITY_DECAY, LEAST_CURIOSITY = 0.8, 0.01


def strength(estimates: Estimates, automatic: bool, box: bool) -> float:
    """
    From 1 at birth to exactly 0.

    It lasts longer where episodes end, and for Box actions, unless a numeric β asks for exactness.
    """
    steps = LONG_FADE if automatic and (box or 0 < estimates.first_ending < SHORT_FADE) else SHORT_FADE
    return max(0.0, 1 - (estimates.age / steps) ** 2)


def damping_share(estimates: Estimates) -> float:
    """From a third, where all rewards are alike and only a distant ending tells states apart, to 1."""
    return min(1.0, 1 / 3 + 2 * math.sqrt(estimates.reward_variance) / estimates.scale)


def caution(estimates: Estimates) -> float:
    """
    From 0 to 1 on a task that has endings: the share of the rewards' mean square that is their variance.

    Such rewards guide a network locally, while long sums of them are mostly noise, and so is θ, which every ending
    multiplies by the reset delay. Caution shortens the windows, slows θ, and strengthens the damping and the ridge.
    """
    if not estimates.first_ending or estimates.age >= LONG_FADE:
        return 0.0
    return min(1.0, estimates.reward_variance / estimates.scale**2)


def damping_term(steps: Steps) -> np.ndarray:
    """Pulls V(s') to the mean V. As a discount does, it keeps errors from travelling far."""
    shortfall = steps.evaluation.value.sum() / steps.v_next.size - steps.v_next
    return np.where(steps.terminated, 0.0, np.minimum(shortfall, BAD_NEWS_SHARE * shortfall))


def delay_refund(steps: Steps, duration: np.ndarray, estimates: Estimates) -> np.ndarray:
    """Prices the reset delay at the rate really earned. An early θ is too hopeful, which makes stalling look good."""
    earned = float(steps.reward.sum()) / max(float(duration.sum()), 1e-6)
    return (duration - steps.duration) * ((estimates.theta - earned) / estimates.scale)


def novelty(replay: Replay) -> np.ndarray:
    """Each observation's distance from the mean in standard deviations, less the average, so that θ is left alone."""
    encoder = replay.policy.lagged.encoder
    distance = th.cat([encoder.squared_distance(chunk.obs) for chunk in replay.chunks()]).sqrt()
    return (distance - distance.mean()).view(replay.shape).numpy(force=True)


def update_curiosity(estimates: Estimates, windows: Windows, joint: JointActions | None) -> None:
    """
    Stay curious until a reward or an ending says something about the state.

    Until then every state is worth the same and there is nothing to learn. Paying for novelty meanwhile takes the
    learner to the far parts of the task, where a sparse reward may be.
    """
    if estimates.curious == 1 and not windows.terminated.any() and reward_ignores_state(windows, joint):
        return
    estimates.curious *= CURIOSITY_DECAY if estimates.updates and estimates.curious > LEAST_CURIOSITY else 0.0


def reward_ignores_state(windows: Windows, joint: JointActions | None) -> bool:
    """Whether the rewards are a function of the action alone: any function if discrete, and a plain cost for a Box."""
    rewards = windows.rewards.ravel().astype(np.float64)
    rewards -= rewards.mean()
    if joint is None:
        actions = windows.actions
        terms = np.hstack([np.ones((len(actions), 1)), actions, np.abs(actions), actions**2])
        explained = terms @ np.linalg.lstsq(terms, rewards, rcond=None)[0]
    else:
        index = joint.index(windows.actions)
        explained = (np.bincount(index, rewards) / np.bincount(index).clip(min=1))[index]
    return bool(np.square(rewards - explained).sum() <= UNEXPLAINED * np.square(rewards).sum())
