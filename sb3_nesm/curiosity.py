"""
What to look for while the rewards give no hint.

Until some reward depends on the state, every state is worth the same and there is nothing to learn. Meanwhile the
learner is paid for unusual observations, which takes it to the far parts of the task where a sparse reward may be.
"""

import numpy as np
import torch as th

from sb3_nesm.actions import JointActions
from sb3_nesm.buffers import Windows
from sb3_nesm.knobs import K
from sb3_nesm.replay import Replay

# The share of the rewards' variance that the actions may leave unexplained.
UNEXPLAINED = 1e-4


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


def novelty(replay: Replay) -> th.Tensor | float:
    """Each observation's distance from the mean in standard deviations, less the average, so that θ is left alone."""
    encoder = replay.policy.lagged.encoder
    if not encoder.normalizers or not replay.policy.estimates.updates:
        return 0.0
    distance = th.cat([encoder.squared_distance(chunk.obs) for _, chunk in replay.chunks()]).pow(K["npow"])
    return (distance - distance.mean()).view(replay.shape)
