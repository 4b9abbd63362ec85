"""A driven lattice gas: the totally asymmetric exclusion process on a ring."""

from functools import cached_property
from itertools import combinations
from typing import Any

import numpy as np
from gymnasium import spaces
from scipy import sparse

from sb3_nesm.envs.base import EndlessEnv, Step, action_index


class LatticeGas(EndlessEnv):
    """
    Each step one site is drawn, and its particle hops right if that site is empty. A hop pays 1.

    There is one action, so this is a Markov chain. The observation says which sites are occupied.

    :param n_sites: Length of the ring
    :param n_particles: Number of particles, placed uniformly at the start
    :param render_mode: Ignored
    """

    durations = None

    def __init__(self, n_sites: int = 10, n_particles: int = 5, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        if not 0 < n_particles < n_sites:
            raise ValueError(f"n_particles must be above 0 and below n_sites={n_sites}, not {n_particles}")
        self.n_sites, self.n_particles = n_sites, n_particles
        self.observation_space = spaces.MultiBinary(n_sites)
        self.action_space = spaces.Discrete(1)
        self.state = (np.arange(n_sites) < n_particles).astype(np.int8)

    def step(self, action: Any) -> Step:
        action_index(action, 1)
        hopped = _hop(self.state, int(self.np_random.random() * self.n_sites))
        return self._observe(), float(hopped), False, False, {}

    @cached_property
    def observations(self) -> np.ndarray:
        """The observation of each state."""
        occupied = np.array(list(combinations(range(self.n_sites), self.n_particles)))
        observations = np.zeros((len(occupied), self.n_sites), dtype=np.int8)
        np.put_along_axis(observations, occupied, 1, axis=1)
        return observations

    @cached_property
    def start(self) -> np.ndarray:
        """Distribution of the first state. It is also the stationary one."""
        return np.full(len(self.observations), 1 / len(self.observations))

    @cached_property
    def P(self) -> sparse.csr_array:
        """Transition probabilities, of shape (S, S)."""
        index = {sites.tobytes(): state for state, sites in enumerate(self.observations)}
        states = np.repeat(np.arange(len(index)), self.n_sites)
        after = self.observations[states]
        for draw, sites in enumerate(after):
            _hop(sites, draw % self.n_sites)
        next_states = [index[sites.tobytes()] for sites in after]
        return sparse.csr_array((np.full(len(states), 1 / self.n_sites), (states, next_states)))

    @cached_property
    def R(self) -> sparse.csr_array:
        """Rewards ``R[s, s']``: every change of state is a hop."""
        return (self.P - sparse.diags_array(self.P.diagonal())).sign()

    def _restart(self) -> None:
        self.state = self.np_random.permutation(np.sort(self.state))

    def _observe(self) -> np.ndarray:
        return self.state.copy()


def _hop(sites: np.ndarray, site: int) -> bool:
    """Move the particle at ``site`` to the right, in place, and say whether it could."""
    right = (site + 1) % len(sites)
    if not sites[site] or sites[right]:
        return False
    sites[site], sites[right] = 0, 1
    return True
