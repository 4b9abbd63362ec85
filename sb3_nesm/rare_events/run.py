"""Steps of a Markov chain on observations, as every estimator here takes them."""

from dataclasses import dataclass, replace

import numpy as np


@dataclass(frozen=True)
class Run:
    """
    Steps, in unbroken paths that follow one another.

    :param observations: Each distinct observation, flattened. A Discrete one is a single index from 0.
    :param n_indices: The size of a Discrete observation space, and otherwise ``None``
    :param sources: The row of ``observations`` that each step left
    :param targets: The row that it reached. After a termination that is the restart.
    :param rewards: The rewards
    :param durations: The time that each step took
    :param cuts: The steps that end a path: at a time limit, or where another copy of the simulator takes over
    :param steered: Whether copies were sent where the tilts need them, so that this is no ordinary run
    :param homes: After cloning, each step's share of the population at each tilt, with a column for each
    """

    observations: np.ndarray
    n_indices: int | None
    sources: np.ndarray
    targets: np.ndarray
    rewards: np.ndarray
    durations: np.ndarray
    cuts: np.ndarray
    steered: bool = False
    homes: np.ndarray | None = None

    def __post_init__(self) -> None:
        if not self.durations.any():
            raise ValueError("Every duration is 0, so there is no rate per unit of time.")

    def __len__(self) -> int:
        return len(self.rewards)

    def take(self, steps: np.ndarray) -> Run:
        """Return the steps with these numbers. A path is cut wherever they are not consecutive."""
        columns = {name: getattr(self, name)[steps] for name in ("sources", "targets", "rewards", "durations")}
        return replace(self, **columns, cuts=self.cuts[steps] | (np.diff(steps, append=-1) != 1))

    def path_starts(self) -> np.ndarray:
        """Return, for each step, the number of the first step of its path."""
        return np.maximum.accumulate(np.where(np.roll(self.cuts, 1), np.arange(len(self)), 0))
