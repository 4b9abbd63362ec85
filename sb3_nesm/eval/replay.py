"""Replayed windows as the networks take them."""

from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.vec_env import VecNormalize

from sb3_nesm.buffers import Windows
from sb3_nesm.common.spaces import Obs, batch_length, concatenate, leaves, map_obs, take, to_tensor
from sb3_nesm.networks.head import Head
from sb3_nesm.policies import EVALPolicy

#: An ending is valued by the mean V of so many start states.
VALUED_STARTS = 32
#: More are kept, to judge a trial's luck: up to this many, while they hold no more numbers than the second.
KEPT_STARTS, KEPT_NUMBERS = 1024, 2**15
STATISTICS_SAMPLE = 256

#: The latest observations that began an episode, under "obs", and their "masks".
Starts = dict[str, Any]


def add_starts(starts: Starts, obs: Obs, masks: np.ndarray | None, indices: Any) -> None:
    """Keep some of a batch of observations, with their masks."""
    obs, masks = map_obs(np.ascontiguousarray, take(obs, indices)), None if masks is None else masks[indices]
    if starts["obs"] is not None and (masks is None) == (starts["masks"] is None):
        obs = concatenate(starts["obs"], obs)
        masks = None if masks is None else concatenate(starts["masks"], masks)
    room = KEPT_NUMBERS * batch_length(obs) // sum(part.size for part in leaves(obs))
    starts |= latest_starts({"obs": obs, "masks": masks}, max(VALUED_STARTS, min(KEPT_STARTS, room)))


def latest_starts(starts: Starts, n: int) -> Starts:
    """The newest ``n`` of them."""
    return {name: None if rows is None else take(rows, slice(-n, None)) for name, rows in starts.items()}


def map_states(function: Any, *parts: Any) -> Any:
    """Apply a function to the matching tensors of some observations, base priors, or tuples of those."""
    if isinstance(parts[0], tuple):
        return tuple(map_states(function, *items) for items in zip(*parts, strict=True))
    return None if parts[0] is None else map_obs(function, *parts)


def read_states(policy: EVALPolicy, normalizer: VecNormalize | None, obs: Any, masks: Any) -> tuple[Any, Any]:
    """Stored observations as the networks take them, and their base priors."""
    obs = to_tensor(obs if normalizer is None else normalizer.normalize_obs(obs), policy.device)
    return obs, policy.base(obs, masks)


class Replay:
    """
    The windows of one round of gradient steps, with their observations, actions and base priors as tensors.

    :param windows: The windows
    :param policy: The policy that learns from them
    :param normalizer: The environment's ``VecNormalize``, if any. Rewards stay in the environment's own units.
    :param swapped: PPI's prior for this round, if any
    :param n_batches: The round's gradient steps
    :param batch_size: The steps in a batch
    """

    def __init__(
        self,
        windows: Windows,
        policy: EVALPolicy,
        normalizer: VecNormalize | None,
        swapped: Head | None,
        n_batches: int,
        batch_size: int,
    ):
        self.windows, self.policy, self.normalizer, self.swapped = windows, policy, normalizer, swapped
        self.n_batches, self.batch_size = n_batches, batch_size
        self.size, self.shape = windows.rewards.size, windows.rewards.shape
        self.coded = policy.online.encode(windows.actions)
        self.actions = self.tensor(self.coded)
        self.obs, self.base = read_states(policy, normalizer, windows.observations, windows.masks)

    def tensor(self, array: np.ndarray) -> th.Tensor:
        """An array on the policy's device."""
        return th.as_tensor(array, device=self.policy.device)

    def select(self, positions: np.ndarray, obs: Any) -> tuple[Any, th.Tensor, Any]:
        """The given form of the observations, the actions and the base priors, at some positions."""
        index = self.tensor(positions)
        return map_states(lambda x: x.index_select(0, index), (obs, self.actions, self.base))

    def sample(self) -> tuple[Any, th.Tensor, Any]:
        """Enough of those to estimate their statistics."""
        rows = STATISTICS_SAMPLE if self.policy.online.encoder.weightless else self.batch_size
        return map_states(lambda x: x[:rows], (self.obs, self.actions, self.base))

    def with_boundary(self, starts: Starts | None) -> tuple[Any, th.Tensor, Any]:
        """All the steps, then the state after each cut, and then the start states if given, with arbitrary actions."""
        obs, masks = self.windows.cut_observations, self.windows.cut_masks
        if starts is not None:
            if starts["obs"] is None:
                raise ValueError("The buffer holds terminations, but no start state is known: call learn() first.")
            starts = latest_starts(starts, VALUED_STARTS)
            obs = concatenate(obs, starts["obs"])
            if masks is not None:
                unmasked = np.ones((batch_length(starts["obs"]), masks.shape[1]), dtype=bool)
                masks = concatenate(masks, unmasked if starts["masks"] is None else starts["masks"])
        states, base = read_states(self.policy, self.normalizer, obs, masks)
        boundary = states, self.actions.new_zeros(batch_length(obs), *self.actions.shape[1:]), base
        return map_states(lambda *pieces: th.cat(pieces), (self.obs, self.actions, self.base), boundary)
