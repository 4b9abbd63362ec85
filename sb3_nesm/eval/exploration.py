"""The behaviour policy: a softer copy of the policy, with noise that persists, and optimism where states repeat."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.noise import ActionNoise

from sb3_nesm.common.kernels import copy_all
from sb3_nesm.common.spaces import Obs, count_numbers, leaves, space_parts, to_tensor
from sb3_nesm.eval.compile import BatchGraph, suits_graph
from sb3_nesm.eval.equations import gaussian_log_density
from sb3_nesm.eval.schedules import youth
from sb3_nesm.networks.head import Head

if TYPE_CHECKING:
    from sb3_nesm.eval.algorithm import EVAL

# Visit counts start afresh past this many state-action pairs.
MAX_COUNTS = 2**21
# Larger observations hardly ever repeat.
MAX_COUNTED_NUMBERS = 256
# The chance that noise is held for more than n steps is n ** (−1 / HOLD_TAIL).
HOLD_TAIL = 0.8


class HeldNoise:
    """
    Noise that each environment keeps for a heavy-tailed number of steps, so that exploration has a direction.

    :param draw: Draws one environment's noise
    :param n_envs: The number of environments
    :param rng: The source of randomness
    """

    def __init__(self, draw: Callable[[], np.ndarray], n_envs: int, rng: np.random.Generator):
        self.draw, self.rng = draw, rng
        self.noise = np.stack([draw() for _ in range(n_envs)])
        self.left = [0] * n_envs

    def step(self, longest: int) -> np.ndarray:
        """The noise for this step, one row for each environment. A new draw is kept for at most ``longest`` steps."""
        for env, left in enumerate(self.left):
            if left == 0:
                self.noise[env], left = self.draw(), min(int((1 - self.rng.random()) ** -HOLD_TAIL), longest)
            self.left[env] = left - 1
        return self.noise


class VisitCounts:
    """
    How often each action was taken in each state.

    :param n_actions: The number of actions
    """

    def __init__(self, n_actions: int):
        self.n_actions = n_actions
        self.table: dict[int, np.ndarray] = {}

    @staticmethod
    def suits(space: spaces.Space) -> bool:
        """Whether observations are whole numbers, and few enough of them that states may repeat."""
        whole = all(np.dtype(part.dtype).kind in "iub" for part in space_parts(space).values())
        return whole and count_numbers(space) <= MAX_COUNTED_NUMBERS

    def rows(self, obs: Obs) -> list[np.ndarray]:
        """Each environment's counts, to read and to add to."""
        if len(self.table) * (self.n_actions + 16) > MAX_COUNTS:
            self.table.clear()
        keys = [hash(b"".join(part.tobytes() for part in parts)) for parts in zip(*leaves(obs), strict=True)]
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
        # An extractor may keep a tensor for later, which training could not use if it came from inference mode.
        self.mode = th.inference_mode() if head.encoder.weightless else th.no_grad()

    def rebind(self) -> None:
        """Follow weights that have moved to other memory, as they do in ``load_from_vector``."""
        if self.graph:
            self.graph.bind(self.head.tensors())
            self.obs, self.outputs = self.graph.inputs[0].numpy(), [part.numpy() for part in self.graph.outputs]

    def __call__(self, obs: Any, inputs: Sequence[th.Tensor] = ()) -> list[np.ndarray]:
        if not self.compile:
            with self.mode:
                return [part.numpy(force=True) for part in self.head.behaviour(to_tensor(obs, self.device), *inputs)]
        if self.graph is None:
            with th.no_grad():
                columns = to_tensor(obs, self.device), *inputs
                self.graph = BatchGraph(self.head.behaviour, self.head.tensors(), columns, len(obs), 1)
            self.rebind()
        self.obs[:] = obs
        if inputs:
            copy_all(self.graph.inputs[1:], inputs)
        self.graph.run()
        return self.outputs


class Explorer(ABC):
    """
    Acts for a model while it learns.

    :param model: The model
    :param draw: Draws one environment's noise
    """

    def __init__(self, model: EVAL, draw: Callable[[], np.ndarray]):
        self.model, self.policy = model, model.policy
        # The online network's jitter explores well, but between choices it would overrule a user's prior for no reason.
        steady = self.policy.choices and self.policy.prior is not None
        self.behaviour = Behaviour(self.policy.averaged if steady else self.policy.online, model.device, model.compile)
        self.noise = HeldNoise(draw, model.n_envs, model._rng)

    def _noise(self) -> np.ndarray:
        """Noise that persists less in a larger task, unless the rewards give no direction."""
        model, state = self.model, self.policy.state
        power = 1 if state.fit.curious and state.clock.updates else model.sizes.persistence
        return self.noise.step(round(model.noise_hold**power))

    @abstractmethod
    def act(self, obs: Any, base: Any, action_noise: ActionNoise | None) -> tuple[np.ndarray, np.ndarray]:
        """An action in the head's code for each environment, and its log-probability."""


class JointExplorer(Explorer):
    """Takes argmax(logits + Gumbel noise), which samples the softmax while letting the noise persist."""

    def __init__(self, model: EVAL):
        n_actions, rng = model.policy.online.n_actions, model._rng
        super().__init__(model, lambda: rng.gumbel(size=n_actions))
        self.counts = VisitCounts(n_actions) if VisitCounts.suits(model.observation_space) else None
        self.envs = np.arange(model.n_envs)

    def act(self, obs: Any, base: Any, action_noise: ActionNoise | None) -> tuple[np.ndarray, np.ndarray]:
        model, counts = self.model, []
        (preferences,) = self.behaviour(obs)
        if self.counts is not None and (optimism := model.optimism * youth(model.maturity)):
            counts = self.counts.rows(obs)
            # An untried action comes first, however bad it looks, and again as the root of the state's visits grows.
            reach, tries = 1 + np.ptp(preferences, axis=1, keepdims=True), np.array(counts)
            due = np.maximum(1, np.sqrt(tries.sum(1, keepdims=True)))
            preferences = preferences + optimism * reach * (1 + tries / due) ** -2
        logits = np.multiply(preferences, self.policy.state.temperature.behaviour_sharpness, dtype=np.float64)
        if base is not None:
            logits += base.numpy(force=True)
        choices = (logits + self._noise()).argmax(1)
        for row, choice in zip(counts, choices, strict=False):
            row[choice] += 1
        return choices, logits[self.envs, choices] - np.logaddexp.reduce(logits, axis=1)


class FactoredExplorer(Explorer):
    """Samples one dimension's softmax after another."""

    def __init__(self, model: EVAL):
        head, rng = model.policy.online, model._rng
        super().__init__(model, lambda: rng.gumbel(size=(head.n_dimensions, head.n_choices)).astype(np.float32))

    def act(self, obs: Any, base: Any, action_noise: ActionNoise | None) -> tuple[np.ndarray, np.ndarray]:
        model = self.model
        noise = th.from_numpy(self._noise()).to(model.device)
        sharpness = noise.new_full((len(noise), 1), self.policy.state.temperature.behaviour_sharpness)
        actions, log_mu = self.behaviour(obs, (noise, sharpness) if base is None else (noise, sharpness, base))
        return actions, log_mu


class BoxExplorer(Explorer):
    """Samples the actor's Gaussian."""

    def __init__(self, model: EVAL):
        n_dimensions, rng = model.policy.online.n_dimensions, model._rng
        super().__init__(model, lambda: rng.standard_normal(n_dimensions))

    def act(self, obs: Any, base: Any, action_noise: ActionNoise | None) -> tuple[np.ndarray, np.ndarray]:
        temperature = self.policy.state.temperature
        mean, log_std = self.behaviour(obs, base or ())
        log_std = log_std + 0.5 * math.log(temperature.sharpness / temperature.behaviour_sharpness)
        noise = self._noise()
        scaled = np.tanh(mean + np.exp(log_std) * noise)
        if action_noise is not None:
            scaled = np.clip(scaled + action_noise().reshape(-1, scaled.shape[1]), -1, 1)
        return scaled, gaussian_log_density(noise, log_std)


def make_explorer(model: EVAL) -> Explorer:
    """The explorer for a model's head."""
    policy = model.policy
    return (BoxExplorer if policy.squash_output else JointExplorer if policy.lists_actions else FactoredExplorer)(model)
