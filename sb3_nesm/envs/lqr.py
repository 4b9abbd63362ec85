"""A noisy linear-quadratic regulator."""

from functools import cached_property
from typing import Any

import numpy as np
from gymnasium import spaces
from scipy import linalg

from sb3_nesm.envs.base import EndlessEnv, Step

DECAY = 0.95
COUPLING = 0.3
PUSH = 0.5
ACTION_COST = 0.5
NOISE = 0.3
MAX_ACTION = 3.0
MAX_STATE = 10.0


class NoisyLQR(EndlessEnv):
    """
    Hold a damped mass at the origin against noise: x' = A x + B u + noise, with reward −(|x|² + ``ACTION_COST`` u²).

    The state is (position, velocity). The bounds on it and on the action keep a bad policy's cost finite.
    They lie so far out that the optimum is that of the unbounded problem.

    :param render_mode: Ignored
    """

    def __init__(self, render_mode: str | None = None) -> None:
        super().__init__(render_mode)
        self.A = np.array([[DECAY, COUPLING], [0.0, DECAY]])
        self.B = np.array([[0.0], [PUSH]])
        self.observation_space = spaces.Box(-MAX_STATE, MAX_STATE, (2,))
        self.action_space = spaces.Box(-MAX_ACTION, MAX_ACTION, (1,))
        self.state = (0.0, 0.0)

    def step(self, action: Any) -> Step:
        force = _clip(np.asarray(action).item(), MAX_ACTION)
        position, velocity = self.state
        noise = self.np_random.standard_normal
        self.state = (
            _clip(DECAY * position + COUPLING * velocity + NOISE * noise(), MAX_STATE),
            _clip(DECAY * velocity + PUSH * force + NOISE * noise(), MAX_STATE),
        )
        return self._observe(), -(position**2 + velocity**2 + ACTION_COST * force**2), False, False, {}

    def optimal_rate(self) -> float:
        """Return the best reward per step, from the Riccati equation."""
        return -(NOISE**2) * float(np.trace(self._riccati))

    def optimal_action(self, observations: Any) -> np.ndarray:
        """
        Return the action of the optimal linear controller.

        :param observations: One observation or a batch
        """
        weighted = self.B.T @ self._riccati
        gain = weighted @ self.A / (ACTION_COST + weighted @ self.B)
        return np.clip(-np.asarray(observations) @ gain.T, -MAX_ACTION, MAX_ACTION).astype(np.float32)

    @cached_property
    def _riccati(self) -> np.ndarray:
        return linalg.solve_discrete_are(self.A, self.B, np.eye(2), [[ACTION_COST]])

    def _restart(self) -> None:
        self.state = (NOISE * self.np_random.standard_normal(), NOISE * self.np_random.standard_normal())

    def _observe(self) -> np.ndarray:
        return np.array(self.state, dtype=np.float32)


def _clip(value: float, bound: float) -> float:
    return min(max(value, -bound), bound)
