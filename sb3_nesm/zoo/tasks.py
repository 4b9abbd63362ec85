"""What the commands need to know about an environment to score an agent on it in finite time."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from rl_zoo3.exp_manager import ExperimentManager
from rl_zoo3.utils import get_wrapper_class

from sb3_nesm.envs import EpisodicMDP

_ENDLESS_CAP = 1_000
_EPISODE_CAP = 2_000
_PROBE_STEPS = 10_000
# Gymnasium gives these no threshold, or one that the optimal policy often misses over ten episodes.
_THRESHOLDS = {"Pendulum": -200.0, "CliffWalking": -13.0, "Taxi": 7.0, "FrozenLake": 0.70}


@dataclass(frozen=True)
class Task:
    """How an environment is scored.

    :param endless: whether the score is the reward per step
    :param episode_cap: the time limit that evaluation needs, or None if the environment has its own
    :param threshold: the mean return at which it counts as solved, if there is one
    """

    endless: bool
    episode_cap: int | None
    threshold: float | None

    @classmethod
    def of(cls, env_id: str, entry: dict[str, Any]) -> Task:
        """Describe an environment from its registration or, where that says nothing, from a run of random actions.

        :param env_id: a registered environment
        :param entry: zoo hyperparameters, whose ``env_kwargs`` and ``env_wrapper`` count
        """
        spec = gym.spec(env_id)
        threshold = _THRESHOLDS.get(spec.name, spec.reward_threshold)
        asked = entry.get("env_kwargs", {}).get("max_episode_steps") or 0
        if "sb3_nesm.envs" in ExperimentManager.entry_point(env_id):
            with make_env(env_id, entry) as env:
                if isinstance(env.unwrapped, EpisodicMDP):
                    return cls(False, None, threshold)
            # A registered limit only restarts training. Scored within it, hell would beat heaven.
            return cls(True, None if asked > 0 else _ENDLESS_CAP, threshold)
        limited = (asked or spec.max_episode_steps or 0) > 0 or ExperimentManager.is_atari(env_id)
        if limited or spec.name in _THRESHOLDS:
            return cls(False, None if limited else _EPISODE_CAP, threshold)
        with make_env(env_id, entry) as env:
            env.reset(seed=0)
            env.action_space.seed(0)
            for length in range(1, _PROBE_STEPS + 1):
                _, _, terminated, truncated, _ = env.step(_random_action(env))
                if terminated or truncated:
                    return cls(False, None if truncated else max(_EPISODE_CAP, 2 * length), threshold)
        return cls(True, _ENDLESS_CAP, threshold)


def make_env(env_id: str, entry: dict[str, Any]) -> gym.Env:
    """One environment, with a zoo entry's arguments and wrappers.

    :param env_id: a registered environment
    :param entry: zoo hyperparameters
    """
    env = gym.make(env_id, **entry.get("env_kwargs", {}))
    wrap = get_wrapper_class(entry)
    return wrap(env) if wrap else env


def _random_action(env: gym.Env) -> Any:
    if not env.has_wrapper_attr("action_masks"):
        return env.action_space.sample()
    mask, space = np.asarray(env.get_wrapper_attr("action_masks")(), dtype=np.int8).ravel(), env.action_space
    if isinstance(space, gym.spaces.MultiDiscrete):
        return space.sample(tuple(np.split(mask, np.cumsum(space.nvec)[:-1])))
    if isinstance(space, gym.spaces.MultiBinary):
        # Gymnasium's mask forces a bit to 0 or 1, or leaves it free with 2.
        may_be_0, may_be_1 = mask.reshape(-1, 2).T
        return space.sample((may_be_1 * (1 + may_be_0)).reshape(space.shape))
    return space.sample(mask)
