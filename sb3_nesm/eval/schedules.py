"""The defaults that follow the sizes of the spaces, and the two schedules on the model's age."""

import math
from typing import NamedTuple

from gymnasium import spaces

from sb3_nesm.common.spaces import count_numbers, is_grid
from sb3_nesm.eval.state import Clock

#: Targets are computed for this many gradient steps at once. Rates of change are given for a full round.
ROUND_STEPS = 32
#: Running statistics cover this share of the model's life.
STATISTICS_SPAN = 0.1
FIRST_LEARNING_RATE = 3e-3
#: The steps to maturity: for discrete actions, or for each dimension of a Box.
PATIENCE = 20_000
#: A task with Box actions is large from this many observed numbers times action dimensions.
LARGE = 32
#: The width of a large task's critics. They are narrow, which saves a third of a step, unless their input is wider.
NARROW, WIDE = 192, 256


class Sizes(NamedTuple):
    """What follows the sizes of the spaces."""

    batch_size: int
    learning_starts: int
    n_steps: int
    weight_averaging: float
    #: The hidden widths.
    net_arch: list[int] | dict[str, list[int]]
    #: The steps to maturity.
    patience: float
    #: The maturity by which a Box actor has narrowed to its target.
    ramp: float = 1e-9
    #: The critics' gradient steps for each of the actor's.
    actor_period: int = 1
    #: The power of ``noise_hold`` that noise is held for, once the rewards give a direction.
    persistence: float = 1.0
    #: For Box actions, from 0 to 1.
    size: float = 0.0
    #: A slow θ stays hopeful, which explores. It also blurs the targets, for longer than a small Box task needs.
    theta_step: float = 0.03
    #: The steps over which recency comes in. A quick learner would forget how it reached the goal where it now stays.
    recency_steps: float = 1.0


def sizes(observation_space: spaces.Space, action_space: spaces.Space, head: str) -> Sizes:
    """Small tasks get small networks and start at once. Large ones need a broad start, or they settle too soon."""
    numbers, dimensions = count_numbers(observation_space), math.prod(action_space.shape or ())
    if head != "gaussian":
        joint = head == "joint"
        widths, holds = [64 if joint and numbers < 8 else 128] * 2, joint and not is_grid(observation_space)
        return Sizes(128, 256, 16, 0.1, widths, PATIENCE, persistence=float(holds))
    size = min(1.0, numbers * dimensions / LARGE)
    warm_up, patience = max(256, round(2500 * size**2)), PATIENCE * dimensions
    ramp = max(500, 15_000 * size**2) / patience
    if size < 1:
        small = {"pi": [64] * 2, "qf": [128] * 2}
        return Sizes(128, warm_up, round(4 + 4 * size), 0.05, small, patience, ramp, 1, 1 - size, size, 0.15, 10_000)
    # The weight of each input jitters by a step's size, so it takes longer to average a wide input's jitter away.
    width, averaging = (NARROW, 0.05) if numbers + dimensions <= NARROW else (WIDE, 0.15)
    return Sizes(256, warm_up, 8, averaging, {"pi": [128] * 2, "qf": [width] * 3}, patience, ramp, 2, 0.0, size)


def learning_rate(clock: Clock, shallow: bool) -> float:
    """
    The default learning rate. It falls as experience and updates both grow, and needs no budget.

    :param clock: Gives the model's age
    :param shallow: Whether the network is a plain perceptron, with no features extractor to train
    """
    return FIRST_LEARNING_RATE * (1 if shallow else 1 / 3) / math.sqrt(1 + min(clock.age, clock.updates) / 1000)


def maturity(clock: Clock, patience: float) -> float:
    """The model's age in units of the task's patience. Whatever else changes with age reads this."""
    return clock.age / patience


def youth(maturity: float) -> float:
    """From 1 at birth to exactly 0: the strength of what speeds up the first steps, and would bias the answer."""
    return max(0.0, 1 - (maturity / 2) ** 2)


def recent_weight(steps: float, so_far: float, span: float = STATISTICS_SPAN) -> float:
    """The weight of the latest ``steps`` in an average over the last ``span`` of all the steps so far."""
    return steps / (steps + span * so_far)
