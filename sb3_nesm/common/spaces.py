"""Observation spaces, and batches of observations, which are one array or a dict of arrays."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import maybe_transpose

Obs = np.ndarray | dict[str, np.ndarray]

# Past these sizes, counting a grid's pairs of flags would cost more than the network does.
MOST_CELLS, MOST_CHANNELS = 1024, 12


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
    # torch has few operations for the wider unsigned integers.
    wide = obs.dtype.kind == "u" and obs.itemsize > 1
    return th.from_numpy(obs.astype(np.int64) if wide else obs).to(device)


def count_numbers(space: spaces.Space) -> int:
    """How many numbers an observation holds."""
    return sum(math.prod(part.shape) for part in space_parts(space).values())


def check_observation_space(space: spaces.Space) -> None:
    """Raise a ``ValueError`` unless EVAL can read this space."""
    simple = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary
    if not all(isinstance(part, simple) for part in space_parts(space).values()) or not count_numbers(space):
        raise ValueError(
            "EVAL's observation space must be a Box, Discrete, MultiDiscrete or MultiBinary that is not empty, "
            f"or a Dict of those, not {space}. gymnasium's FlattenObservation wrapper makes one of most others."
        )


def plain_space(space: Any) -> Any:
    """The space in a shape that SB3's buffers and extractors take: no Box without axes, and a flat MultiDiscrete."""
    if isinstance(space, spaces.Dict):
        parts = {key: plain_space(part) for key, part in space.spaces.items()}
        return space if all(parts[key] is space[key] for key in parts) else spaces.Dict(list(parts.items()))
    if isinstance(space, spaces.MultiDiscrete) and space.nvec.ndim != 1:
        return spaces.MultiDiscrete(space.nvec.ravel(), space.dtype, start=space.start.ravel())
    if isinstance(space, spaces.Box) and not space.shape:
        return spaces.Box(space.low.reshape(1), space.high.reshape(1), dtype=space.dtype)
    return space


def grid_layout(shape: tuple[int, ...]) -> tuple[bool, tuple[int, int, int]]:
    """Whether a grid's channels come first, and its rows, columns and channels. The two likest sizes are the sides."""
    first, middle, last = shape
    channels_first = abs(middle - last) < abs(middle - first)
    return channels_first, (middle, last, first) if channels_first else (first, middle, last)


def is_grid(space: spaces.Space) -> bool:
    """Whether observations are a small board with a channel of flags for each kind of thing on it."""
    if not (isinstance(space, spaces.Box) and len(space.shape) == 3 and (space.low == 0).all()):
        return False
    rows, columns, channels = grid_layout(space.shape)[1]
    return bool((space.high == 1).all()) and rows * columns <= MOST_CELLS and channels <= MOST_CHANNELS


def shaped_as(space: spaces.Space, obs: Any) -> Any:
    """A batch of observations, as arrays or tensors, in the shape of this space."""
    parts = dict(space.spaces) if isinstance(space, spaces.Dict) else space
    return map_obs(lambda part, x: x.reshape(-1, *part.shape), parts, obs)


def read_observation(space: spaces.Space, observation: Any) -> tuple[Obs, bool]:
    """A copy of a user's observation as a batch, with images' channels first, and whether it was a batch already."""
    if isinstance(space, spaces.Dict):
        if not isinstance(observation, dict) or set(observation) != set(space.spaces):
            raise ValueError(f"The observation must be a dict with the keys {list(space.spaces)}.")
        parts: Any = {key: read_observation(part, observation[key]) for key, part in space.spaces.items()}
        if len({len(array) for array, _ in parts.values()}) > 1:
            raise ValueError("The parts of the observation are batches of different lengths.")
        return {key: array for key, (array, _) in parts.items()}, any(batched for _, batched in parts.values())
    array, shape = maybe_transpose(np.array(observation), space), space.shape
    if array.dtype.kind not in "biuf" or shape not in (array.shape, array.shape[1:]):
        raise ValueError(
            f"Expected an observation of shape {shape}, or a batch of them, but got {array.dtype} of {array.shape}."
        )
    return (array[None], False) if array.shape == shape else (array, True)
