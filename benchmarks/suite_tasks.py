"""The suite's own tasks. Pass ``--gym-packages benchmarks.suite_tasks`` to use them elsewhere."""

from typing import Any

import gymnasium as gym
import numpy as np

from sb3_nesm import envs


class LimitAsEnding(gym.Wrapper):
    """Report a time limit as ``terminated``, as many hand-written environments do."""

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        return observation, reward, terminated or truncated, False, info


class Switches(gym.Env):
    """Random bits. Each switch is paid for matching its bit, or each pair of switches for differing."""

    def __init__(self, n: int = 20, paired: bool = False, render_mode: str | None = None):
        self.observation_space, self.action_space = gym.spaces.MultiBinary(n), gym.spaces.MultiBinary(n)
        self.paired, self.most = paired, n // 2 if paired else n

    def reward(self, bits: np.ndarray, action: np.ndarray) -> np.ndarray:
        """For one observation and its action, or for a batch."""
        return (action[..., ::2] != action[..., 1::2] if self.paired else action == bits).sum(-1)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        return self._draw(), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        reward = float(self.reward(self.bits, action))
        return self._draw(), reward, False, False, {}

    def _draw(self) -> np.ndarray:
        self.bits = self.np_random.integers(2, size=self.action_space.shape, dtype=np.int8)
        return self.bits


class Mobile(gym.Wrapper):
    """
    mobile-env's central task, with the same dynamics. It remembers signal strengths, which are most of a step's cost,
    and it heeds the seed of ``reset``: otherwise every copy's users would walk the same paths.
    """

    def __init__(self, size: str, render_mode: str | None = None):
        super().__init__(gym.make(f"mobile_env:mobile-{size}-central-v0").unwrapped)
        snr, known = self.env.channel.snr, {}

        def remembered(station: Any, user: Any) -> float:
            if (key := (station.bs_id, int(user.x), int(user.y))) not in known:  # the users are alike
                known[key] = snr(station, user)
            return known[key]

        self.env.channel.snr, self.env.strongest_cell = remembered, self.strongest_cell

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        if seed is not None:
            self.env.movement.rng = np.random.default_rng(seed)
        return self.env.reset(seed=seed, options=options)

    def strongest_cell(self, observations: np.ndarray) -> np.ndarray:
        """Connect each user to its strongest cell, and then drop its others. Action i toggles cell i − 1."""
        users, cells = observations.reshape(len(observations), self.env.NUM_USERS, -1), self.env.NUM_STATIONS
        connected, best = users[..., :cells] > 0, users[..., cells : 2 * cells].argmax(-1, keepdims=True)
        wrong = (connected != (np.arange(cells) == best)) * (2 - connected)
        return np.where(wrong.any(-1), wrong.argmax(-1) + 1, 0)


def terminating_pendulum(render_mode: str | None = None) -> gym.Env:
    """Pendulum, whose 200th step is terminated."""
    return LimitAsEnding(gym.make("Pendulum-v1"))


def frozen_lake_8x8(render_mode: str | None = None) -> envs.EpisodicMDP:
    """Gymnasium's lake, in a form whose return can be computed."""
    lake = gym.make("FrozenLake8x8-v1")
    return envs.EpisodicMDP(lake.unwrapped.P, lake.unwrapped.initial_state_distrib, lake.spec.max_episode_steps)


def flat_minigrid(name: str, render_mode: str | None = None) -> gym.Env:
    """A MiniGrid task whose observation is its image, flattened."""
    from minigrid.wrappers import ImgObsWrapper

    return gym.wrappers.FlattenObservation(ImgObsWrapper(gym.make(f"MiniGrid-{name}-v0")))


gym.register("Suite/TerminatingPendulum-v0", f"{__name__}:terminating_pendulum")
gym.register("Suite/FrozenLake8x8-v0", f"{__name__}:frozen_lake_8x8", max_episode_steps=200)
gym.register("Suite/Switches-v0", f"{__name__}:Switches")
for size in ("small", "medium"):
    gym.register(f"Suite/Mobile{size.title()}-v0", f"{__name__}:Mobile", kwargs={"size": size})
for grid in ("Empty-5x5", "DoorKey-5x5"):
    gym.register(f"Suite/{grid}-v0", f"{__name__}:flat_minigrid", kwargs={"name": grid})
