"""Small environments for the command-line tests, which load them with --gym-packages, and how each is scored."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

from sb3_nesm.zoo.tasks import Task


class Toy(gym.Env):
    """Pays 1 for any action. It can end, forbid an action, raise, crash its process or wait for a file."""

    observation_space = gym.spaces.Box(-1, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length=None, truncates=False, fault=None, render_mode=None):
        self.length, self.truncates, self.fault = length, truncates, fault

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        if self.fault == "raise":
            raise RuntimeError("a | b <i>broke</i>")
        if self.fault == "crash":
            os._exit(9)
        while self.fault == "wait" and not Path("go").exists():
            time.sleep(0.05)
        self.t += 1
        ended = self.t == self.length
        return np.zeros(1, np.float32), 1.0, ended and not self.truncates, ended and self.truncates, {}


class Masked(Toy):
    """Allows one action at a time, which the observation does not reveal."""

    def action_masks(self):
        return np.arange(2) == self.t % 2

    def step(self, action):
        assert self.action_masks()[action], "a forbidden action"
        return super().step(action)


for name, kwargs in {"Raises": {"fault": "raise"}, "Crashes": {"fault": "crash"}, "Waits": {"fault": "wait"}}.items():
    gym.register(f"{name}-v0", Toy, max_episode_steps=5, kwargs=kwargs)
gym.register("toys/Short-v0", Toy, max_episode_steps=5, reward_threshold=5)
gym.register("Toy-v0", Toy)
gym.register("Masked-v0", Masked, kwargs={"length": 6})


@pytest.mark.parametrize(
    ("env_id", "entry", "expected"),
    [
        ("CartPole-v1", {}, Task(False, None, 475)),
        ("Pendulum-v1", {}, Task(False, None, -200)),
        ("CliffWalking-v1", {}, Task(False, 2000, -13)),
        ("AccessControl-v0", {}, Task(True, 1000, None)),
        ("HeavenAndHell-v0", {}, Task(True, 1000, None)),
        ("HeavenAndHell-v0", {"env_kwargs": {"max_episode_steps": 50}}, Task(True, None, None)),
        ("Toy-v0", {}, Task(True, 1000, None)),
        ("Toy-v0", {"env_kwargs": {"length": 1500}}, Task(False, 3000, None)),
        ("Toy-v0", {"env_kwargs": {"length": 5000, "truncates": True}}, Task(False, None, None)),
        (
            "Toy-v0",
            {"env_wrapper": {"gymnasium.wrappers.TimeLimit": {"max_episode_steps": 9}}},
            Task(False, None, None),
        ),
        ("Masked-v0", {}, Task(False, 2000, None)),
    ],
)
def test_how_a_task_is_scored(env_id, entry, expected):
    assert Task.of(env_id, entry) == expected
