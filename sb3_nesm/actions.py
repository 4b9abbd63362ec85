"""Discrete, MultiDiscrete and MultiBinary actions as one numbered list of joint actions."""

import math
import operator
from functools import reduce
from typing import Any

import numpy as np
from gymnasium import spaces

MAX_JOINT_ACTIONS = 65_536


class JointActions:
    """
    Numbers the joint actions in C order: the last dimension changes fastest.

    :param space: A Discrete, MultiDiscrete or MultiBinary space
    """

    def __init__(self, space: spaces.Space):
        start: Any = 0
        if isinstance(space, spaces.Discrete):
            sizes, start = [int(space.n)], space.start
        elif isinstance(space, spaces.MultiDiscrete):
            sizes, start = space.nvec.ravel().tolist(), space.start.ravel()
        else:
            sizes = [2] * math.prod(space.shape or ())
        self.sizes, self.start, self.n = sizes, start, math.prod(sizes)
        if self.n > MAX_JOINT_ACTIONS:
            raise ValueError(
                f"The action space {space} has {self.n:,} joint actions: at most {MAX_JOINT_ACTIONS:,} fit."
            )
        parts = np.indices(sizes).reshape(len(sizes), -1).T
        #: The environment's action for each number.
        self.table = (parts + start).astype(space.dtype).reshape(self.n, *(space.shape or ()))
        self._mask_columns = (parts + np.cumsum([0, *sizes[:-1]])).T

    def index(self, actions: np.ndarray) -> np.ndarray:
        """The numbers of a batch of the environment's actions."""
        parts = actions.reshape(-1, len(self.sizes)).astype(np.int64) - self.start
        return parts[:, 0] if len(self.sizes) == 1 else np.ravel_multi_index(tuple(parts.T), self.sizes)

    def one_hot(self, action: np.ndarray) -> np.ndarray:
        """True at the number of one of the environment's actions, and nowhere if it is none of them."""
        return (self.table.reshape(self.n, -1) == action.ravel()).all(1)

    def check_masks(self, masks: Any, n: int, where: str, exempt: Any = False) -> np.ndarray:
        """
        Read masks in sb3-contrib's layout, with each dimension's choices side by side.

        :param masks: One mask for each of ``n`` observations
        :param where: Completes an error's sentence, as in "at step 12"
        :param exempt: Which of the masks may allow nothing
        """
        masks, width = np.asarray(masks, dtype=bool), sum(self.sizes)
        if masks.size != n * width:
            raise ValueError(f"Expected {n} action mask(s) of {width} entries {where}, got shape {masks.shape}.")
        masks = masks.reshape(n, width)
        if not (np.logical_or.reduceat(masks, self._mask_columns[:, 0], axis=1).all(1) | exempt).all():
            raise ValueError(f"An action mask is all false {where}: it must allow at least one action.")
        return masks

    def joint_masks(self, masks: Any) -> Any:
        """Which joint actions a batch of checked masks allows, for an array or a tensor."""
        if len(self.sizes) == 1:
            return masks
        return reduce(operator.and_, (masks[:, columns] for columns in self._mask_columns))
