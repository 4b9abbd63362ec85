"""Sampled windows against a plain list of what the environments did."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_nesm import EVAL
from sb3_nesm.buffers import WindowBuffer, regroup


class Numbered(gym.Env):
    """Every observation is a new number. Episodes terminate or are truncated at random."""

    observation_space, action_space = spaces.Box(0, np.inf, (1,)), spaces.Discrete(3)

    def __init__(self, first, log):
        self.number, self.log = first, log

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.number += 1
        return np.float32([self.number]), {}

    def step(self, action):
        luck, reward = self.np_random.random(), float(self.np_random.integers(100))
        terminated, truncated = luck < 0.08, 0.06 < luck < 0.16
        self.log[self.number] = (action, reward, terminated, truncated, 1 + luck)
        self.number += 1
        return np.float32([self.number]), reward, terminated, truncated, {"duration": 1 + luck}


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    n_envs=st.integers(1, 3),
    regrouped=st.integers(0, 3),
    rows=st.integers(2, 60),
    optimize=st.booleans(),
    length=st.integers(1, 12),
    calls=st.lists(st.tuples(st.integers(1, 40), st.booleans(), st.booleans()), min_size=1, max_size=5),
)
def test_windows_are_what_happened(n_envs, regrouped, rows, optimize, length, calls):
    log, stored = {}, []
    env = DummyVecEnv([lambda i=i: Numbered(10_000 * i, log) for i in range(n_envs)])
    arguments = {"buffer_size": rows * n_envs, "optimize_memory_usage": optimize, "train_freq": 1, "gradient_steps": 0}
    model = EVAL("MlpPolicy", env, seed=0, **arguments)
    for steps, reset, stopped in calls:
        taken = []

        def callback(local, _, taken=taken, limit=steps, stopped=stopped):
            if stopped and len(taken) == limit:
                return False
            taken.append(local["self"]._last_obs[:, 0].tolist())
            return True

        model.learn((steps + stopped) * n_envs, callback=callback, reset_num_timesteps=reset)
        stored += taken
    if regrouped:
        model.replay_buffer = regroup(model.replay_buffer, regrouped)
    lost = optimize or not regrouped  # the row that a full buffer overwrites next
    kept = {number for row in (stored[lost - rows :] if len(stored) >= rows else stored) for number in row}

    windows = model.replay_buffer.sample_windows(3000, length, np.random.default_rng(0))
    numbers = windows.observations.reshape(length, -1)
    after = np.roll(numbers, -1, axis=0)
    after.ravel()[windows.cuts] = windows.cut_observations[:, 0]
    actions, rewards, terminated, truncated, durations = np.moveaxis([[log[n] for n in row] for row in numbers], -1, 0)

    assert set(numbers.ravel()) == kept
    assert np.array_equal(windows.actions.reshape(length, -1), actions) and np.array_equal(windows.rewards, rewards)
    assert np.array_equal(windows.terminated, terminated) and np.allclose(windows.durations, durations)
    assert np.array_equal(after[terminated == 0], numbers[terminated == 0] + 1)
    follows = np.isin(numbers + 1, list(kept)) & (terminated + truncated == 0)
    assert (windows.continues[:-1] <= follows[:-1]).all() and not windows.continues[-1].any()
    assert regrouped or np.array_equal(windows.continues[:-1], follows[:-1])

    samples = model.replay_buffer.sample(200)
    assert (samples.next_observations == samples.observations + 1).all()


@pytest.mark.parametrize("recency", [0, 1, 2])
def test_recency_weighs_a_step_by_its_place(recency):
    model = EVAL("MlpPolicy", Numbered(0, {}), gradient_steps=0, seed=0).learn(1024)
    numbers = model.replay_buffer.sample_windows(20_000, 1, np.random.default_rng(0), recency).observations
    assert np.mean(numbers < model.replay_buffer.observations[512]) == pytest.approx(0.5 ** (1 + recency), abs=0.01)


def test_extend_takes_the_arrays_of_another_buffer():
    old, new = (EVAL("MlpPolicy", Numbered(0, {}), buffer_size=64, gradient_steps=0, seed=0) for _ in range(2))
    old, new = old.learn(64).replay_buffer, new.replay_buffer
    infos = [[{"TimeLimit.truncated": truncated}] for truncated in old.timeouts]
    new.extend(old.observations, old.next_observations, old.actions, old.rewards, old.dones, infos)
    assert (
        old.timeouts.any() and np.array_equal(new.timeouts, old.timeouts) and np.array_equal(new.rewards, old.rewards)
    )


@pytest.mark.parametrize("n_envs", [1, 3])
def test_windows_of_the_newest_steps_never_wrap_to_the_oldest(n_envs):
    buffer = WindowBuffer(50 * n_envs, spaces.Discrete(2), spaces.Discrete(2), n_envs=n_envs)
    zeros = np.zeros(n_envs, dtype=int)
    for step in range(80):
        buffer.add(zeros, zeros, zeros, zeros + step, zeros, [{}] * n_envs)
    rewards = buffer.sample_windows(200, 4, np.random.default_rng(0), newest=10 * n_envs).rewards
    assert (np.diff(rewards, axis=0) == 1).all() and set(rewards[-1]) == set(range(70, 80))
