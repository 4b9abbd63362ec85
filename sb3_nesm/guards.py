"""Checks that keep bad data from the buffer and the weights."""

import math
from typing import Any

import numpy as np


def check_finite(values: Any, what: str, where: str) -> None:
    """
    Raise a ``ValueError`` if an array, or a dict of arrays, holds a NaN or an infinity.

    :param values: The array or arrays
    :param what: What they are, as in "reward"
    :param where: Completes the sentence, as in "at step 12"
    """
    if isinstance(values, dict):
        for array in values.values():
            check_finite(array, what, where)
    elif values.dtype.kind == "f" and not (
        # For a few numbers Python's own sum is several times quicker than numpy's.
        math.isfinite(sum(values.ravel().tolist())) if values.size <= 64 else np.isfinite(values).all()
    ):
        raise ValueError(f"The {what} is {'NaN' if np.isnan(values).any() else 'infinite'} {where}.")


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
