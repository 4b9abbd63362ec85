"""Replayed windows as the networks take them."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecNormalize

from sb3_nesm.buffers import Windows
from sb3_nesm.observations import Obs, batch_length, concatenate, map_obs, take, to_tensor
from sb3_nesm.policies import EVALPolicy

# A pass through a network takes about this much input at most, or one batch if that is more.
CHUNK_BYTES = 2**22
MAX_START_STATES = 64
STATISTICS_SAMPLE = 512


class StartStates:
    """The latest observations that began an episode. An ending is valued by their mean V."""

    def __init__(self) -> None:
        self.states: deque[tuple[Obs, np.ndarray | None]] = deque(maxlen=MAX_START_STATES)
        self._stacked: tuple[Obs, np.ndarray | None] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {"states": self.states, "_stacked": None}

    def add(self, obs: Obs, masks: np.ndarray | None, indices: Any) -> None:
        """Keep some of a batch of observations, with their masks."""
        for i in indices:
            self.states.append((map_obs(np.copy, take(obs, [i])), None if masks is None else masks[[i]]))
        self._stacked = None

    def stacked(self, mask_width: int | None) -> tuple[Obs, np.ndarray | None]:
        """All of them as one batch, with masks of this width unless it is ``None``."""
        if not self.states:
            raise ValueError("The buffer holds terminations, but no start state is known: call learn() first.")
        if self._stacked is None or (self._stacked[1] is None) != (mask_width is None):
            everything = np.ones((1, mask_width or 0), dtype=bool)
            masks = (
                np.concatenate([everything if mask is None else mask for _, mask in self.states])
                if mask_width
                else None
            )
            self._stacked = concatenate(*(obs for obs, _ in self.states)), masks
        return self._stacked


class Chunk(NamedTuple):
    """Some replayed steps, as tensors."""

    obs: Any
    actions: th.Tensor
    base: Any


def steps_that_fit(policy: EVALPolicy, batch_size: int) -> int:
    """How many steps pass through a network together: whole batches, within ``CHUNK_BYTES``."""
    return batch_size * max(1, CHUNK_BYTES // (4 * policy.numbers_per_step * batch_size))


class Replay:
    """
    The windows of one round of gradient steps.

    :param windows: The windows
    :param policy: The policy that learns from them
    :param normalizer: The environment's ``VecNormalize``, if any. Rewards stay in the environment's own units.
    :param batch_size: The steps in a batch
    """

    def __init__(self, windows: Windows, policy: EVALPolicy, normalizer: VecNormalize | None, batch_size: int):
        self.windows, self.policy, self.normalizer, self.batch_size = windows, policy, normalizer, batch_size
        self.size, self.shape = windows.rewards.size, windows.rewards.shape
        joint = policy.joint
        self.actions = self.tensor(joint.index(windows.actions) if joint else windows.actions.astype(np.float32))
        self.chunk_size = steps_that_fit(policy, batch_size)
        self._whole = self._read(slice(None)) if self.size <= self.chunk_size else None

    def tensor(self, array: np.ndarray) -> th.Tensor:
        """An array on the policy's device."""
        return th.as_tensor(array, device=self.policy.device)

    def chunks(self, order: np.ndarray | None = None) -> Iterator[tuple[Any, Chunk]]:
        """The steps at these positions, or all in turn, in pieces that keep memory small, each after its positions."""
        if order is None and self._whole is not None:
            yield None, self._whole
            return
        order = np.arange(self.size) if order is None else order
        for i in range(0, len(order), self.chunk_size):
            positions = order[i : i + self.chunk_size]
            index = self.tensor(positions)
            yield index, self._read(positions) if self._whole is None else Chunk(*_select(self._whole, index))

    def sample_observations(self) -> Any:
        """Enough of the observations to estimate their statistics."""
        return take(next(self.chunks())[1].obs, slice(STATISTICS_SAMPLE))

    def boundary_chunks(self, starts: StartStates | None) -> Iterator[tuple[Any, Any]]:
        """The observations and base priors after each cut, and then those of the start states if given."""
        obs, masks = self.windows.cut_observations, self.windows.cut_masks
        if starts is not None:
            start_obs, start_masks = starts.stacked(None if masks is None else masks.shape[1])
            obs = map_obs(lambda cut, start: np.concatenate([cut, start.reshape(-1, *cut.shape[1:])]), obs, start_obs)
            masks = None if masks is None or start_masks is None else np.concatenate([masks, start_masks])
        for i in range(0, batch_length(obs), self.chunk_size):
            part = slice(i, i + self.chunk_size)
            yield self._states(take(obs, part), None if masks is None else masks[part])

    def _states(self, obs: Any, masks: np.ndarray | None) -> tuple[Any, Any]:
        obs = to_tensor(obs if self.normalizer is None else self.normalizer.normalize_obs(obs), self.policy.device)
        return obs, self.policy.base(obs, masks)

    def _read(self, positions: Any) -> Chunk:
        masks = None if self.windows.masks is None else self.windows.masks[positions]
        obs, base = self._states(self.windows.observations(positions), masks)
        return Chunk(obs, self.actions[positions], base)


def _select(part: Any, index: th.Tensor) -> Any:
    if isinstance(part, tuple):
        return tuple(_select(item, index) for item in part)
    return None if part is None else map_obs(lambda tensor: tensor.index_select(0, index), part)
