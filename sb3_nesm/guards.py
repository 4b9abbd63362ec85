"""Checks that keep bad data from the buffer and the weights."""

import math
from typing import Any

import numpy as np

from sb3_nesm.observations import leaves


def check_finite(values: Any, what: str, where: str) -> None:
    """
    Raise a ``ValueError`` if an array, or a dict of arrays, holds a NaN or an infinity.

    :param values: The array or arrays
    :param what: What they are, as in "reward"
    :param where: Completes the sentence, as in "at step 12"
    """
    for array in leaves(values):
        if array.dtype.kind != "f":
            continue
        # For a few numbers Python's own sum is several times quicker than numpy's.
        if not (math.isfinite(sum(array.ravel().tolist())) if array.size <= 64 else np.isfinite(array).all()):
            raise ValueError(f"The {what} is {'NaN' if np.isnan(array).any() else 'infinite'} {where}.")


def check_durations(durations: Any, where: str) -> np.ndarray:
    """Return the durations as an array, or raise a ``ValueError`` unless all are finite and not negative."""
    try:
        array = np.asarray(durations, dtype=np.float32)
    except (TypeError, ValueError) as error:
        raise ValueError(f"A duration must be a number, but got {durations!r} {where}.") from error
    check_finite(array, "duration", where)
    if array.min() < 0:
        raise ValueError(f"A duration is negative {where}: {array.min()}.")
    return array
