"""Any finite MDP, given as arrays, as a Gymnasium environment."""

from bisect import bisect_right
from typing import Any

import numpy as np
from gymnasium import spaces
from scipy import sparse

from sb3_nesm.envs.base import EndlessEnv, Step, action_index
from sb3_nesm.tabular import MDP


class FiniteMDP(EndlessEnv):
    """
    A finite MDP that never ends. The observation is the index of the state.

    :param P: ``P[s, a, s']``, or a matrix of shape (S·A, S), dense or sparse
    :param R: ``R[s]``, ``R[s, a]``, ``R[s, a, s']``, or a matrix of shape (S·A, S)
    :param start: Distribution of the first state, or its index. Uniform by default.
    :param durations: Length of a step, in any of the shapes of ``R``. If given, it is reported as ``info["duration"]``.
    :param render_mode: Ignored
    """

    def __init__(
        self, P: Any, R: Any, start: Any = None, durations: Any = None, render_mode: str | None = None
    ) -> None:
        super().__init__(render_mode)
        self._mdp = MDP.from_arrays(P, R, start, durations)
        self.P, self.R, self.durations = (
            array if array is None or sparse.issparse(array) else np.array(array, dtype=float)
            for array in (P, R, durations)
        )
        self.start = self._mdp.start
        self.observations = np.arange(self._mdp.n_states)
        self.observation_space = spaces.Discrete(self._mdp.n_states)
        self.action_space = spaces.Discrete(self._mdp.n_actions)
        self.state = 0
        # One running sum serves all rows: as each sums to 1, row i covers the interval from i to i + 1.
        self._cumulative = np.cumsum(self._mdp.probabilities)

    def step(self, action: Any) -> Step:
        mdp = self._mdp
        row = self.state * mdp.n_actions + action_index(action, mdp.n_actions)
        first, last = mdp.offsets.item(row), mdp.offsets.item(row + 1) - 1
        outcome = bisect_right(self._cumulative, row + self.np_random.random(), first, last)
        self.state = mdp.next_states.item(outcome)
        info = {} if self.durations is None else {"duration": mdp.durations.item(outcome)}
        return self._observe(), mdp.rewards.item(outcome), False, False, info

    def _restart(self) -> None:
        self.state = int(self.np_random.choice(len(self.start), p=self.start))

    def _observe(self) -> Any:
        return self.state
