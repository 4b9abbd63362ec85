"""Small environments whose best behaviour is plain to see."""

import gymnasium as gym
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor


class Matching(gym.Env):
    """Each step shows one of ``n`` cues, and pays 1 for the action that matches it. It never ends."""

    def __init__(self, n=3, observation_space=None, show=None, action_space=None, answer=None):
        self.n = n
        self.observation_space = spaces.Discrete(n) if observation_space is None else observation_space
        self.action_space = spaces.Discrete(n) if action_space is None else action_space
        self.show, self.answer = show or (lambda cue: cue), answer or (lambda cue: cue)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self._next(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        reward = float(np.array_equal(action, self.answer(self.cue)))
        return self._next(), reward, False, False, {}

    def _next(self):
        self.cue = int(self.np_random.integers(self.n))
        return self.show(self.cue)

    def solved_by(self, model, normalize=lambda obs: obs):
        actions = (model.predict(normalize(self.show(cue)), deterministic=True)[0] for cue in range(self.n))
        return all(np.array_equal(action, self.answer(cue)) for cue, action in enumerate(actions))


def vector_matching(offset=0.0, gain=1.0):
    space = spaces.Box(-np.inf, np.inf, (3,))
    return Matching(3, space, lambda cue: (offset + gain * np.eye(3)[cue]).astype(np.float32))


def image(cue):
    pixels = np.zeros((36, 36, 1), dtype=np.uint8)
    pixels[12 * cue : 12 * cue + 12] = 255
    return pixels


def image_matching():
    return Matching(3, spaces.Box(0, 255, (36, 36, 1), np.uint8), image)


def dict_matching():
    space = spaces.Dict(level=spaces.Box(0, 2000, (1,)), flag=spaces.Discrete(2))
    return Matching(4, space, lambda cue: {"level": np.float32([1000 * (cue // 2)]), "flag": cue % 2})


class Neighbours(gym.Env):
    """A player stands anywhere on a grid, with a coin on one side. Naming that side pays 1."""

    observation_space, action_space = spaces.Box(0, 1, (12, 14, 2), bool), spaces.Discrete(4)

    def draw(self, n, rng=None):
        rng, grids = rng or np.random.default_rng(0), np.zeros((n, 12, 14, 2), dtype=bool)
        rows, columns, sides = rng.integers((1, 1, 0), (11, 13, 4), (n, 3)).T
        grids[range(n), rows, columns, 0] = True
        grids[range(n), rows + np.take([-1, 1, 0, 0], sides), columns + np.take([0, 0, -1, 1], sides), 1] = True
        return grids, sides

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        (grid,), (self.side,) = self.draw(1, self.np_random)
        return grid, {}

    def step(self, action):
        reward = float(action == self.side)
        return self.reset()[0], reward, False, False, {}


class Masked(gym.Env):
    """Action 2 pays most, then 1, then 0. Action 2 is forbidden in state 1, and taking it there is an error."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = 0
        return 0, {}

    def action_masks(self):
        return np.array([True, True, self.state == 0])

    def step(self, action):
        assert self.action_masks()[action], "a forbidden action was taken"
        self.state = 1 - self.state
        return self.state, float(action), False, False, {}


class Quadratic(gym.Env):
    """One state, and a reward of −(a/unit − 0.2)² for an action in [−unit, unit]."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, unit=1.0):
        self.unit, self.action_space = unit, spaces.Box(-unit, unit, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), -float((action[0] / self.unit - 0.2) ** 2), False, False, {}


class Tamper(gym.Wrapper):
    """Passes step number ``at`` through ``change``."""

    def __init__(self, env, at, change):
        super().__init__(env)
        self.at, self.change, self.steps = at, change, 0

    def step(self, action):
        self.steps += 1
        result = self.env.step(action)
        return self.change(*result) if self.steps == self.at else result


class BatchNormed(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 16)
        self.net = th.nn.Sequential(th.nn.BatchNorm1d(3), th.nn.Linear(3, 16), th.nn.Dropout(0.1))
        self.unused = th.nn.Linear(1, 1)

    def forward(self, obs):
        return self.net(obs)


class Constant:
    """A controller with SB3's ``predict``."""

    def predict(self, obs, deterministic):
        return 2, None


class Bandit(gym.Env):
    """One state, in which each arm pays its own number."""

    observation_space = spaces.Box(-1, 1, (1,))

    def __init__(self, pays=(0, 1, 2)):
        self.pays, self.action_space = pays, spaces.Discrete(len(pays))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(self.pays[action]), False, False, {}


def collect(env, n, seed=0, choose=None):
    """A log of ``n`` steps under a random policy, as the columns that ``add_transitions`` takes."""
    env.action_space.seed(seed)
    obs, rows = env.reset(seed=seed)[0], []
    for _ in range(n):
        action = env.action_space.sample() if choose is None else choose(obs)
        after, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, reward, after, terminated, truncated))
        obs = env.reset()[0] if terminated or truncated else after
    return [np.array(column) for column in zip(*rows, strict=True)]
