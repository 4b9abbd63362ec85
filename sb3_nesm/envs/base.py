"""What the bundled environments have in common."""

from typing import Any

import gymnasium as gym

Step = tuple[Any, float, bool, bool, dict[str, Any]]


class EndlessEnv(gym.Env):
    """
    An environment that never ends an episode and draws nothing.

    :param render_mode: Accepted because training scripts pass it, and ignored
    """

    def __init__(self, render_mode: str | None = None) -> None:
        self.render_mode = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self._restart()
        return self._observe(), {}

    def render(self) -> None:
        return None

    def _restart(self) -> None:
        """Draw the first state."""
        raise NotImplementedError

    def _observe(self) -> Any:
        """Return the observation of the present state, sharing no memory with it."""
        raise NotImplementedError


def action_index(action: Any, n_actions: int) -> int:
    """Return a Discrete action as an int. This is many times faster than ``Discrete.contains``."""
    index = int(action)
    if not 0 <= index < n_actions:
        raise ValueError(f"The action must be from 0 to {n_actions - 1}, not {action}")
    return index
