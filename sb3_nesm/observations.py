"""Batches of observations, which are one array or a dict of arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

Obs = np.ndarray | dict[str, np.ndarray]


def map_obs(function: Callable[..., Any], *observations: Any) -> Any:
    """Apply a function to the matching arrays (or tensors) of some observations."""
    if isinstance(observations[0], dict):
        return {key: function(*(obs[key] for obs in observations)) for key in observations[0]}
    return function(*observations)


def leaves(obs: Any) -> list[Any]:
    """The arrays (or tensors) that an observation is made of."""
    return list(obs.values()) if isinstance(obs, dict) else [obs]


def space_parts(space: spaces.Space) -> dict[Any, Any]:
    """A Dict space's parts by key, or any other space under the key ``None``."""
    return dict(space.spaces) if isinstance(space, spaces.Dict) else {None: space}


def batch_length(obs: Any) -> int:
    """The number of observations in a batch."""
    return len(leaves(obs)[0])


def take(obs: Any, index: Any) -> Any:
    """Index a batch along its first axis."""
    return map_obs(lambda array: array[index], obs)


def concatenate(first: Any, second: Any) -> Any:
    """Join two batches in the first one's shape, since SB3's buffers give a Discrete observation an extra axis."""
    return map_obs(lambda a, b: np.concatenate([a, b.reshape(-1, *a.shape[1:])]), first, second)


def to_tensor(obs: Obs, device: th.device) -> Any:
    """Move a batch to a device, without a copy on the CPU."""
    if isinstance(obs, dict):
        return {key: to_tensor(array, device) for key, array in obs.items()}
    return th.from_numpy(obs).to(device)
