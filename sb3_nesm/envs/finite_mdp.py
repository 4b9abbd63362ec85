"""Any finite MDP, given as arrays, as a Gymnasium environment."""

from bisect import bisect_right
from typing import Any

import numpy as np
from gymnasium import spaces

from sb3_nesm.envs.base import EndlessEnv, Step, action_index
from sb3_nesm.exact.graphs import check_time_passes
from sb3_nesm.tabular import MDP, as_array


class FiniteMDP(EndlessEnv):
    """
    A finite MDP that never ends. The observation is the index of the state.

    An empty row of ``P`` masks its action. The environment then has the method ``action_masks()``.

    :param P: ``P[s, a, s']``; a matrix of shape (S·A, S), dense or sparse; or a list of a matrix per action
    :param R: ``R[s]``, ``R[s, a]``, or any of the forms of ``P``
    :param start: Distribution of the first state, or its index. Uniform by default.
    :param durations: Length of a step, in any of the shapes of ``R``. If given, it is reported as ``info["duration"]``.
        It may be 0, unless a cycle then takes no time.
    :param render_mode: Ignored
    """

    def __init__(
        self, P: Any, R: Any, start: Any = None, durations: Any = None, render_mode: str | None = None
    ) -> None:
        super().__init__(render_mode)
        self._mdp = MDP.from_arrays(P, R, start, durations)
        self.P, self.R, self.durations = (
            None if array is None else as_array(array, "an array").copy() for array in (P, R, durations)
        )
        empty = self._mdp.empty
        self._allowed = np.ones((self._mdp.n_states, self._mdp.n_actions), dtype=bool) if empty is None else ~empty
        check_time_passes(self._mdp, self._allowed)
        if empty is not None:  # Learners mask their actions whenever this method exists.
            self.action_masks = self._action_masks
        self.start = self._mdp.start
        self.observations: Any = np.arange(self._mdp.n_states)
        self.observation_space = spaces.Discrete(self._mdp.n_states)
        self.action_space = spaces.Discrete(self._mdp.n_actions)
        self.state = 0
        # One running sum serves all rows: as each sums to 1, row i covers the interval from i to i + 1.
        self._cumulative = np.cumsum(self._mdp.probabilities)

    def step(self, action: Any) -> Step:
        mdp = self._mdp
        row = self.state * mdp.n_actions + action_index(action, mdp.n_actions)
        if not self._allowed.item(row):
            raise ValueError(f"Action {action} is masked in state {self.state}, as its row of P is empty")
        first, last = mdp.offsets.item(row), mdp.offsets.item(row + 1) - 1
        outcome = bisect_right(self._cumulative, row + self.np_random.random(), first, last)
        self.state = mdp.next_states.item(outcome)
        info = {} if self.durations is None else {"duration": mdp.durations.item(outcome)}
        return self._observe(), mdp.rewards.item(outcome), False, False, info

    def _action_masks(self) -> np.ndarray:
        return self._allowed[self.state].copy()

    def _restart(self) -> None:
        self.state = int(self.np_random.choice(len(self.start), p=self.start))

    def _observe(self) -> Any:
        return self.state
