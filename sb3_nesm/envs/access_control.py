"""The access-control queuing task of Sutton and Barto."""

from collections.abc import Sequence

import numpy as np
from gymnasium import spaces
from scipy import stats

from sb3_nesm.envs.finite_mdp import FiniteMDP


class AccessControl(FiniteMDP):
    """
    Refuse (0) or accept (1) a customer, who pays their priority if a server is free.

    Then each busy server, the new one included, may free. The observation is (free servers, index of the priority).

    :param n_servers: Number of servers, all free at the start
    :param priorities: What each kind of customer pays. The kinds are equally likely.
    :param free_probability: Probability that a busy server frees in one step
    :param render_mode: Ignored
    """

    def __init__(
        self,
        n_servers: int = 10,
        priorities: Sequence[float] = (1, 2, 4, 8),
        free_probability: float = 0.06,
        render_mode: str | None = None,
    ) -> None:
        if n_servers < 1 or len(priorities) < 1 or not 0 <= free_probability <= 1:
            raise ValueError("AccessControl needs a server, a priority, and a free_probability from 0 to 1")
        shape = (n_servers + 1, len(priorities))
        observations = np.array(list(np.ndindex(shape)))
        free, kind = observations.T
        served = np.outer(free > 0, [0, 1])
        still_free = (free[:, None] - served)[..., None]
        P = stats.binom.pmf(free - still_free, n_servers - still_free, free_probability) / len(priorities)
        R = served * np.asarray(priorities)[kind, None]
        super().__init__(P, R, (free == n_servers) / len(priorities), render_mode=render_mode)
        self.observations = observations
        self.observation_space = spaces.MultiDiscrete(list(shape))

    def _observe(self) -> np.ndarray:
        return self.observations[self.state].copy()
