"""Replayed windows as the networks take them."""

from collections.abc import Callable, Iterator
from operator import methodcaller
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
STATISTICS_SAMPLE = 256


class StartStates:
    """The latest observations that began an episode. An ending is valued by their mean V."""

    __slots__ = ("masks", "obs")  # SB3 spends milliseconds printing the attributes of an object that has a dict

    def __init__(self) -> None:
        self.obs: Any = None
        self.masks: np.ndarray | None = None

    def add(self, obs: Obs, masks: np.ndarray | None, indices: Any) -> None:
        """Keep some of a batch of observations, with their masks."""
        obs, masks = map_obs(np.ascontiguousarray, take(obs, indices)), None if masks is None else masks[indices]
        if self.obs is not None and (masks is None) == (self.masks is None):
            obs = concatenate(self.obs, obs)
            masks = None if masks is None else concatenate(self.masks, masks)
        self.obs = take(obs, slice(-MAX_START_STATES, None))
        self.masks = None if masks is None else masks[-MAX_START_STATES:]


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

    def chunks(self) -> Iterator[Chunk]:
        """All the steps in turn, in pieces that keep memory small."""
        for i in range(0, self.size, self.chunk_size):
            yield self._whole or self._read(slice(i, i + self.chunk_size))

    def shuffled(self, order: np.ndarray) -> Iterator[tuple[np.ndarray, Chunk]]:
        """The same for the steps at these positions, with each piece after its positions."""
        for i in range(0, len(order), self.chunk_size):
            positions = order[i : i + self.chunk_size]
            if self._whole is None:
                yield positions, self._read(positions)
            else:
                select = methodcaller("index_select", 0, self.tensor(positions))
                yield positions, Chunk(*_map_states(select, self._whole))

    def sample_states(self) -> tuple[Any, Any]:
        """Enough observations, with their base priors, to estimate their statistics."""
        chunk = self._whole or self._read(slice(min(self.chunk_size, STATISTICS_SAMPLE)))
        part = slice(STATISTICS_SAMPLE)
        return _map_states(lambda tensor: tensor[part], (chunk.obs, chunk.base))  # type: ignore[no-any-return]

    def chunks_and_boundary(self, starts: StartStates | None) -> Iterator[Chunk]:
        """All the steps, then the state after each cut, and then the start states if given, with arbitrary actions."""
        if self._whole is None:
            yield from self.chunks()
            yield from self._boundary(starts)
        else:
            yield Chunk(*_map_states(lambda *pieces: th.cat(pieces), self._whole, *self._boundary(starts)))

    def _boundary(self, starts: StartStates | None) -> Iterator[Chunk]:
        obs, masks = self.windows.cut_observations, self.windows.cut_masks
        if starts is not None:
            if starts.obs is None:
                raise ValueError("The buffer holds terminations, but no start state is known: call learn() first.")
            obs = concatenate(obs, starts.obs)
            if masks is not None:
                unmasked = np.ones((batch_length(starts.obs), masks.shape[1]), dtype=bool)
                masks = concatenate(masks, unmasked if starts.masks is None else starts.masks)
        for i in range(0, batch_length(obs), self.chunk_size):
            part = slice(i, i + self.chunk_size)
            states, base = self._states(take(obs, part), None if masks is None else masks[part])
            yield Chunk(states, self.actions.new_zeros(batch_length(states), *self.actions.shape[1:]), base)

    def _states(self, obs: Any, masks: np.ndarray | None) -> tuple[Any, Any]:
        obs = to_tensor(obs if self.normalizer is None else self.normalizer.normalize_obs(obs), self.policy.device)
        return obs, self.policy.base(obs, masks)

    def _read(self, positions: Any) -> Chunk:
        masks = None if self.windows.masks is None else self.windows.masks[positions]
        obs, base = self._states(self.windows.observations(positions), masks)
        return Chunk(obs, self.actions[positions], base)


def _map_states(function: Callable[..., th.Tensor], *parts: Any) -> Any:
    if isinstance(parts[0], tuple):
        return tuple(_map_states(function, *items) for items in zip(*parts, strict=True))
    return None if parts[0] is None else map_obs(function, *parts)
