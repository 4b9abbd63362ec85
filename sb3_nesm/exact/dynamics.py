"""The process that a policy drives: its long-run statistics, and its trajectories."""

from bisect import bisect_right
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy import sparse

from sb3_nesm.exact.chains import LongRun, spectral_gap
from sb3_nesm.tabular import MDP


class Trajectory(NamedTuple):
    """One entry per step: the state, the action taken in it, and the step's reward and duration."""

    states: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray
    durations: np.ndarray


@dataclass(frozen=True, eq=False)
class Dynamics:
    """
    A policy and the transition probabilities that it acts under. The statistics are computed on first use.

    :param mdp: The MDP
    :param policy: Action probabilities, of shape (S, A)
    :param probabilities: Probability of each of the MDP's outcomes. Under a tilt these are the driven ones.
    :param start: Distribution of the first state
    """

    mdp: MDP = field(repr=False)
    policy: np.ndarray
    probabilities: np.ndarray = field(repr=False)
    start: np.ndarray = field(repr=False)

    @cached_property
    def P(self) -> sparse.csr_array:
        """The driven (Doob-transformed) transition probabilities, of shape (S·A, S). At risk 0 they are the MDP's."""
        mdp = self.mdp
        return sparse.csr_array((self.probabilities, (mdp.rows, mdp.next_states)), (self.policy.size, mdp.n_states))

    @cached_property
    def chain(self) -> sparse.csr_array:
        """The Markov chain on states, of shape (S, S)."""
        return self.mdp.state_matrix(self._flows)

    @cached_property
    def occupancy(self) -> np.ndarray:
        """The long-run share of steps in each state and action, from the start, of shape (S, A)."""
        return self._long_run.distribution(self.start)[:, None] * self.policy

    @cached_property
    def reward_rate(self) -> float:
        """The long-run reward per unit of time, from the start, with no KL cost."""
        mdp, mean = self.mdp, self._long_run.mean
        rewards, durations = (mean(mdp.state_sums(self._flows * each)) for each in (mdp.rewards, mdp.durations))
        return float(self.occupancy.sum(axis=1) @ (rewards / durations))

    @cached_property
    def spectral_gap(self) -> float:
        """1 − |λ₂| of the chain. It is 0 if the chain is periodic or has several closed classes."""
        return spectral_gap(self.chain)

    @property
    def mixing_time(self) -> float:
        """−1 / log |λ₂|: the steps in which the chain's memory of its start falls by a factor of e."""
        gap = self.spectral_gap
        return np.inf if gap == 0 else 0.0 if gap == 1 else float(-1 / np.log1p(-gap))

    def sample(self, n_steps: int, seed: int | np.random.Generator | None = None) -> Trajectory:
        """
        Draw a trajectory from the start.

        :param n_steps: Its length
        :param seed: A seed or a generator
        """
        mdp, rng = self.mdp, np.random.default_rng(seed)
        possible = np.flatnonzero(self._flows)
        offsets = np.searchsorted(mdp.states[possible], np.arange(mdp.n_states + 1)).tolist()
        cumulative = np.cumsum(self._flows[possible])  # State s covers the interval from s to s + 1.
        outcomes = np.empty(n_steps, dtype=int)
        state = int(rng.choice(mdp.n_states, p=self.start))
        for step, draw in enumerate(rng.random(n_steps).tolist()):
            index = bisect_right(cumulative, state + draw, offsets[state], offsets[state + 1] - 1)
            outcomes[step] = outcome = possible.item(index)
            state = mdp.next_states.item(outcome)
        states, actions = np.divmod(mdp.rows[outcomes], mdp.n_actions)
        return Trajectory(states, actions, mdp.rewards[outcomes], mdp.durations[outcomes])

    @cached_property
    def _flows(self) -> np.ndarray:
        return self.policy.ravel()[self.mdp.rows] * self.probabilities

    @cached_property
    def _long_run(self) -> LongRun:
        return LongRun(self.chain)
