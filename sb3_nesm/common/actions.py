"""Action spaces as the networks see them: a choice for each dimension, or a box scaled to [−1, 1]."""

import math
import operator
from functools import cached_property, reduce
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces

from sb3_nesm.common.spaces import plain_space

#: The most joint actions that are ever listed.
MAX_JOINT_ACTIONS = 65_536
#: The most dimensions, and the most outputs: the dimensions times the largest one's number of choices.
MAX_DIMENSIONS, MAX_OUTPUTS = 1024, 65_536
#: An integer Box with more values than this in a dimension is learned as a continuous one, and rounded.
MAX_INTEGER_CHOICES = 32
#: Its range is stretched by this much and then clipped, so that a squashed actor can reach the bounds.
OVERSHOOT = 1.2
SUM_TOLERANCE = 1e-4
FACTORED_HEADS = ("factored", "independent")


def is_continuous(space: spaces.Space) -> bool:
    """Whether a space's actions are too many to choose from one by one."""
    if not isinstance(space, spaces.Box):
        return False
    return space.low.dtype.kind == "f" or bool((_widths(space) >= MAX_INTEGER_CHOICES).any())


def _widths(box: spaces.Box) -> np.ndarray:
    return box.high.astype(np.float64) - box.low.astype(np.float64)


def check_action_space(space: spaces.Space) -> None:
    """Raise a ``ValueError`` unless EVAL can act in this space."""
    known = isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary | spaces.Box)
    if not known or 0 in (space.shape or ()):
        raise ValueError(f"EVAL's action space must be Discrete, MultiDiscrete, MultiBinary or Box, not {space}.")
    if not isinstance(space, spaces.Box) or not is_continuous(space):
        return
    with np.errstate(over="ignore", invalid="ignore"):
        width = _widths(space) + (space.low.dtype.kind != "f")
    if not (space.is_bounded() and ((width > 0) & (width < np.finfo(np.float32).max)).all()):  # which stands for ∞
        raise ValueError(
            f"EVAL needs a bounded action box with low < high, for a uniform prior, but the action space is {space}."
        )


def choose_head(head: str, action_space: spaces.Space) -> str:
    """Joint actions get an output each, as long as that is at most twice the outputs of the factored head."""
    allowed = ["gaussian"] if isinstance(action_space, spaces.Box) else []
    allowed += [] if is_continuous(action_space) else ["joint", *FACTORED_HEADS]
    if head in allowed:
        return head
    if head != "auto":
        raise ValueError(f"For the actions {action_space}, `head` must be one of {['auto', *allowed]}, not {head!r}.")
    if is_continuous(action_space):
        return "gaussian"
    choices = Choices(action_space)
    return "joint" if choices.n <= 2 * choices.width else "factored"


class Choices:
    """
    Discrete actions, as a choice from 0 up for each dimension. Joint actions are numbered in C order.

    :param space: A Discrete, MultiDiscrete or MultiBinary space, or a Box of integers
    """

    def __init__(self, space: Any):
        start: Any = 0
        if isinstance(space, spaces.Discrete):
            sizes, start = [int(space.n)], int(space.start)
        elif isinstance(space, spaces.MultiDiscrete):
            sizes, start = space.nvec.ravel().tolist(), space.start.ravel().astype(np.int64)
        elif isinstance(space, spaces.Box):
            sizes, start = [int(width) + 1 for width in _widths(space).ravel()], space.low.ravel().astype(np.int64)
        else:
            sizes = [2] * math.prod(space.shape)
        if len(sizes) > MAX_DIMENSIONS or len(sizes) * max(sizes) > MAX_OUTPUTS:
            raise ValueError(
                f"The action space has {len(sizes):,} dimension(s) of up to {max(sizes):,} choices. "
                f"At most {MAX_DIMENSIONS:,} dimensions fit, and at most {MAX_OUTPUTS:,} dimensions times choices."
            )
        self.space, self.sizes, self.start, self.n = space, sizes, start, math.prod(sizes)
        #: Where each dimension's choices begin when they stand side by side, as in a mask.
        self.offsets, self.width = np.cumsum([0, *sizes[:-1]]), sum(sizes)

    @property
    def stored_space(self) -> spaces.Space:
        """The space of the actions in a replay buffer."""
        if isinstance(self.space, spaces.Box):
            return spaces.MultiDiscrete(self.sizes, start=self.start)
        if isinstance(self.space, spaces.MultiBinary) and not isinstance(self.space.n, int):
            return spaces.MultiBinary(len(self.sizes))
        return plain_space(self.space)

    @cached_property
    def listing(self) -> np.ndarray:
        """The choices of every joint action."""
        if self.n > MAX_JOINT_ACTIONS:
            raise ValueError(
                f"The action space has 10^{math.log10(self.n):.1f} joint actions, and at most {MAX_JOINT_ACTIONS:,} "
                "can be listed. Use predict(observation), or log_u(observation, action)."
            )
        strides = [math.prod(self.sizes[i + 1 :]) for i in range(len(self.sizes))]
        return np.arange(self.n)[:, None] // strides % self.sizes

    @cached_property
    def table(self) -> np.ndarray:
        """The environment's action for each number."""
        return self.to_env(self.listing)

    def to_env(self, parts: np.ndarray) -> np.ndarray:
        """The environment's actions for a batch of choices."""
        return (parts + self.start).astype(self.space.dtype).reshape(-1, *self.space.shape)

    def parts(self, actions: np.ndarray) -> np.ndarray:
        """The choices in a batch of the environment's actions."""
        return actions.reshape(-1, len(self.sizes)).astype(np.int64) - self.start

    def index(self, actions: np.ndarray) -> np.ndarray:
        """The numbers of a batch of the environment's actions."""
        parts = self.parts(actions)
        return parts[:, 0] if len(self.sizes) == 1 else np.ravel_multi_index(tuple(parts.T), self.sizes)

    def contains(self, actions: np.ndarray) -> np.ndarray:
        """For each of a batch, whether it is an action."""
        parts = actions.reshape(-1, len(self.sizes)).astype(np.float64) - self.start
        return ((parts >= 0) & (parts < self.sizes) & (parts == parts.round())).all(1)

    def read_answer(self, answer: Any, who: str) -> np.ndarray:
        """
        What a policy said for one observation, as probabilities: of the joint actions, or side by side.

        :param answer: An action, or such probabilities
        :param who: Names the policy in an error
        """
        answer = np.asarray(answer)
        one_number = answer.size == len(self.sizes) == 1 < self.n
        if answer.dtype.kind in "biuf" and (answer.shape == self.space.shape or one_number):
            if not self.contains(answer)[0]:
                raise ValueError(f"{who} returned {answer!r}, which is no action of {self.space}")
            if self.n == self.width:  # side by side would be read as joint
                return np.arange(self.n) == self.index(answer)
            return np.bincount(self.parts(answer)[0] + self.offsets, minlength=self.width)
        if answer.dtype.kind not in "biuf" or answer.shape not in ((self.n,), (self.width,)):
            raise ValueError(f"{who} returned {answer!r}, not an action or {self._counts()} probabilities")
        return answer

    def check_distribution(self, probabilities: np.ndarray, who: str, where: str) -> None:
        """Raise a ``ValueError`` unless each row is a distribution over joint actions, or one for each dimension."""
        if probabilities.shape[1:] not in ((self.n,), (self.width,)):
            shape = tuple(probabilities.shape[1:])
            raise ValueError(f"{who} must give {self._counts()} probabilities, but has shape {shape} {where}.")
        sums = np.add.reduceat(probabilities, [0] if probabilities.shape[1] == self.n else self.offsets, axis=1)
        valid = (probabilities.min(1) >= 0) & (np.abs(sums - 1) <= SUM_TOLERANCE).all(1)
        if not valid.all():
            row = probabilities[~valid][0].tolist()
            raise ValueError(f"{who} is no probability distribution {where}: {row} must be ≥ 0 and sum to 1.")

    def _counts(self) -> str:
        return " or ".join(str(count) for count in dict.fromkeys((self.n, self.width)) if count <= MAX_JOINT_ACTIONS)

    def check_masks(self, masks: Any, n: int, where: str, exempt: Any = False) -> np.ndarray:
        """
        Read masks in sb3-contrib's layout, with each dimension's choices side by side.

        :param masks: One mask for each of ``n`` observations
        :param where: Completes an error's sentence, as in "at step 12"
        :param exempt: Which of the masks may allow nothing
        """
        try:
            masks = np.asarray(masks, dtype=bool)
        except ValueError as error:
            raise ValueError(f"An action mask must be one flat array of {self.width} entries {where}.") from error
        if masks.size != n * self.width:
            raise ValueError(f"Expected {n} action mask(s) of {self.width} entries {where}, got shape {masks.shape}.")
        masks = masks.reshape(n, self.width)
        if not (self.each_allows(masks) | exempt).all():
            raise ValueError(f"An action mask is all false {where}: it must allow at least one action.")
        return masks

    def each_allows(self, masks: np.ndarray) -> Any:
        """For each of a batch of masks, whether every dimension has a choice left."""
        return np.logical_or.reduceat(masks, self.offsets, axis=1).all(1)

    def joined(self, side_by_side: Any, combine: Any = operator.mul) -> Any:
        """A batch of values for each dimension's choices, as their product for each joint action. Arrays or tensors."""
        if len(self.sizes) == 1:
            return side_by_side
        return reduce(combine, (side_by_side[:, columns] for columns in (self.listing + self.offsets).T))

    def joint_masks(self, masks: Any) -> Any:
        """Which joint actions a batch of checked masks allows."""
        return self.joined(masks, operator.and_)


class Scaling:
    """
    Continuous actions, scaled to [−1, 1]. Those of an integer Box are rounded.

    :param space: A bounded Box
    """

    def __init__(self, space: Any):
        self.space, self.whole = space, space.low.dtype.kind != "f"
        low, high = (bound.astype(np.float64).ravel() for bound in (space.low, space.high))
        self.low, self.high, self.n_dimensions = low, high, len(low)
        self.centre, self.radius = low / 2 + high / 2, (high / 2 - low / 2)
        if self.whole:
            self.radius = OVERSHOOT * self.radius + 0.5

    @property
    def stored_space(self) -> spaces.Space:
        """The space of the actions in a replay buffer, which takes its dtype from it."""
        return self.space if self.space.low.itemsize >= 4 and not self.whole else spaces.Box(-1, 1, self.space.shape)

    def to_env(self, scaled: np.ndarray) -> np.ndarray:
        """The environment's actions for a batch of scaled ones."""
        actions = self.centre + self.radius * scaled
        actions = np.minimum(np.maximum(actions.round() if self.whole else actions, self.low), self.high)
        return actions.astype(self.space.dtype).reshape(-1, *self.space.shape)

    def scaled(self, actions: Any) -> Any:
        """The reverse, for an array or a tensor."""
        centre, radius = self.centre, self.radius
        if isinstance(actions, th.Tensor):
            centre, radius = actions.new_tensor(centre.tolist()), actions.new_tensor(radius.tolist())
        return (actions.reshape(-1, self.n_dimensions) - centre) / radius
