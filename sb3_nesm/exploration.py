"""The behaviour policy: a softer copy of the policy, with noise that persists, and optimism where states repeat."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise

from sb3_nesm.compilation import BatchGraph, suits_graph
from sb3_nesm.heads.base import Head
from sb3_nesm.observations import Obs, leaves, to_tensor
from sb3_nesm.policies import EVALPolicy

# Visit counts start afresh past this many state-action pairs.
MAX_COUNTS = 2**21
# The chance that noise is held for more than n steps is n ** (−1 / HOLD_TAIL).
HOLD_TAIL = 0.8


class HeldNoise:
    """
    Noise that each environment keeps for a heavy-tailed number of steps, so that exploration has a direction.

    :param draw: Draws one environment's noise
    :param n_envs: The number of environments
    :param longest: The most steps that a draw is kept
    :param rng: The source of randomness
    """

    def __init__(self, draw: Callable[[], np.ndarray], n_envs: int, longest: int, rng: np.random.Generator):
        self.draw, self.longest, self.rng = draw, longest, rng
        self.noise = np.stack([draw() for _ in range(n_envs)])
        self.left = [0] * n_envs

    def step(self) -> np.ndarray:
        """The noise for this step, one row for each environment."""
        for env, left in enumerate(self.left):
            if left == 0:
                self.noise[env], left = self.draw(), min(int((1 - self.rng.random()) ** -HOLD_TAIL), self.longest)
            self.left[env] = left - 1
        return self.noise


class VisitCounts:
    """
    How often each action was taken in each state.

    :param n_actions: The number of actions
    """

    def __init__(self, n_actions: int):
        self.n_actions = n_actions
        self.table: dict[bytes, np.ndarray] = {}

    @staticmethod
    def suits(space: spaces.Space) -> bool:
        """Whether observations are whole numbers, and few enough of them that states may repeat."""
        if isinstance(space, spaces.Dict):
            return all(map(VisitCounts.suits, space.spaces.values()))
        return np.dtype(space.dtype).kind in "iub" and math.prod(space.shape or ()) <= 32

    def rows(self, obs: Obs) -> list[np.ndarray]:
        """Each environment's counts, to read and to add to."""
        if len(self.table) * (self.n_actions + 16) > MAX_COUNTS:
            self.table.clear()
        keys = [b"".join(part.tobytes() for part in parts) for parts in zip(*leaves(obs), strict=True)]
        for key in keys:
            if key not in self.table:
                self.table[key] = np.zeros(self.n_actions)
        return [self.table[key] for key in keys]


class Behaviour:
    """
    Gives a network's ``behaviour`` as arrays, which hold until the next call.

    :param head: The network
    :param device: Where it is
    :param compile: Whether to run it as a compiled graph, where that pays
    """

    def __init__(self, head: Head, device: th.device, compile: bool):
        self.head, self.device, self.compile = head, device, compile and suits_graph(head)
        self.graph: BatchGraph | None = None

    def rebind(self) -> None:
        """Follow weights that have moved to other memory, as they do in ``load_from_vector`` and in a deep copy."""
        if self.graph:
            self.graph.bind(self.head.tensors)
            self.obs, self.outputs = self.graph.inputs[0].numpy(), [part.numpy() for part in self.graph.outputs]

    def __call__(self, obs: Any, base: Sequence[th.Tensor] = ()) -> list[np.ndarray]:
        if not self.compile:
            with th._C._InferenceMode(True):  # th.inference_mode(), less a tenth of the cost of acting
                return [part.numpy(force=True) for part in self.head.behaviour(to_tensor(obs, self.device), *base)]
        if self.graph is None:
            with th.no_grad():
                self.graph = BatchGraph(
                    self.head.behaviour, self.head.tensors, (th.from_numpy(obs), *base), len(obs), 1
                )
            self.rebind()
        self.obs[:] = obs
        if base:
            th._foreach_copy_(self.graph.inputs[1:], list(base))
        self.graph.run()
        return self.outputs


class DiscreteExplorer:
    """
    Takes argmax(logits + Gumbel noise), which samples the softmax while letting the noise persist.

    :param policy: The policy
    :param n_envs: The number of environments
    :param noise_hold: The most steps that noise is kept
    :param optimism: The bonus for rarely tried actions, in units of the reward scale
    :param rng: The source of randomness
    :param compile: Whether to compile the network
    """

    def __init__(
        self, policy: EVALPolicy, n_envs: int, noise_hold: int, optimism: float, rng: np.random.Generator, compile: bool
    ):
        self.policy, self.optimism = policy, optimism
        # The online network's jitter explores well, but it would overrule a user's prior for no good reason.
        self.behaviour = Behaviour(policy.online if policy.prior is None else policy.averaged, policy.device, compile)
        n_actions = policy.online.n_actions
        self.noise = HeldNoise(lambda: rng.gumbel(size=n_actions), n_envs, noise_hold, rng)
        self.counts = VisitCounts(n_actions) if optimism and VisitCounts.suits(policy.observation_space) else None
        self.envs = np.arange(n_envs)

    def act(self, obs: Any, base: Any, action_noise: ActionNoise | None) -> tuple[Any, Any, Any]:
        """The actions for the environments, the same for the buffer, and their log-probabilities."""
        policy = self.policy
        (preferences,) = self.behaviour(obs)
        if self.counts is not None:
            counts = self.counts.rows(obs)
            # An untried action comes first, however bad it looks from other states.
            reach = 1 + np.ptp(preferences, axis=1, keepdims=True)
            preferences = preferences + self.optimism * reach * (1 + np.array(counts)) ** -2
        logits = np.multiply(preferences, policy.estimates.behaviour_sharpness, dtype=np.float64)
        if base is not None:
            logits += base.numpy(force=True)
        choices = (logits + self.noise.step()).argmax(1)
        if self.counts is not None:
            for row, choice in zip(counts, choices, strict=True):
                row[choice] += 1
        actions = policy.to_env(choices)
        return actions, actions, logits[self.envs, choices] - np.logaddexp.reduce(logits, axis=1)


class BoxExplorer:
    """
    Samples a widened copy of the actor's Gaussian.

    :param policy: The policy
    :param n_envs: The number of environments
    :param noise_hold: The most steps that noise is kept
    :param rng: The source of randomness
    :param compile: Whether to compile the network
    """

    def __init__(self, policy: EVALPolicy, n_envs: int, noise_hold: int, rng: np.random.Generator, compile: bool):
        self.policy, self.behaviour = policy, Behaviour(policy.online, policy.device, compile)
        self.noise = HeldNoise(lambda: rng.standard_normal(policy.online.action_dim), n_envs, noise_hold, rng)

    def act(self, obs: Any, base: Any, action_noise: ActionNoise | None) -> tuple[Any, Any, Any]:
        """The actions for the environments, the same scaled to [−1, 1], and their log-densities before the squash."""
        policy, estimates = self.policy, self.policy.estimates
        mean, log_std = self.behaviour(obs, base or ())
        log_std = log_std + 0.5 * math.log(estimates.sharpness / estimates.behaviour_sharpness)
        noise = self.noise.step()
        scaled = np.tanh(mean + np.exp(log_std) * noise)
        if action_noise is not None:
            scaled = np.clip(scaled + action_noise(), -1, 1)
        log_mu = -(0.5 * noise**2 + log_std + 0.5 * math.log(2 * math.pi)).sum(1)
        return policy.to_env(scaled), scaled, log_mu
