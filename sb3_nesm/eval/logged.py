"""Filling a replay buffer from logged transitions."""

import math
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.preprocessing import maybe_transpose

from sb3_nesm.buffers import Annotations, WindowBuffer
from sb3_nesm.common.checks import check_durations, check_finite
from sb3_nesm.common.spaces import batch_length, leaves, map_obs, take, to_tensor
from sb3_nesm.eval.replay import KEPT_STARTS, Starts, add_starts
from sb3_nesm.policies import EVALPolicy

WHERE = "in the log"
# A log is in order if this share of its steps begin where the one before ended.
IN_ORDER = 0.9
# The prior is checked on this many steps at a time.
PRIOR_ROWS = 256


def _read(name: str, values: Any, space: spaces.Space, n: int | None) -> Any:
    """A column of the log as an array of the space's dtype, after checking its shape and its values."""
    if isinstance(space, spaces.Dict):
        if not isinstance(values, dict) or set(values) != set(space.spaces):
            raise ValueError(f"`{name}` must be a dict of arrays with the keys {list(space.spaces)}.")
        n = batch_length(values) if n is None else n
        return {key: _read(f"{name}[{key!r}]", values[key], part, n) for key, part in space.spaces.items()}
    array, shape = maybe_transpose(np.asarray(values), space), space.shape or ()
    n = array.shape[0] if n is None and array.ndim else n
    if array.dtype.kind not in "biuf" or not n or array.shape[:1] != (n,) or array.size != n * math.prod(shape):
        raise ValueError(f"`{name}` must be numbers of shape {(n or 'n', *shape)}, not {array.dtype} of {array.shape}.")
    array = array.reshape(n, *shape)
    bad = ~np.isfinite(array)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        low = getattr(space, "start", 0)
        size = (
            2
            if isinstance(space, spaces.MultiBinary)
            else space.n
            if isinstance(space, spaces.Discrete)
            else space.nvec
        )
        bad |= (array < low) | (array >= low + size) | (array != np.round(array))
    _refuse(bad, array, f"`{name}` is NaN, infinite or outside {space}")
    return array.astype(space.dtype, copy=False)


def _refuse(bad: np.ndarray, array: np.ndarray, problem: str) -> None:
    if len(rows := np.flatnonzero(bad.reshape(len(bad), -1).any(1))):
        raise ValueError(f"{problem} at step {rows[0]} of the log: {array[rows[0]]}.")


def _numbers(name: str, values: Any, n: int, default: float) -> np.ndarray:
    column = np.full(n, default) if values is None else values
    array = _read(name, column, spaces.Box(-np.inf, np.inf, ()), n)
    check_finite(array, f"`{name}` column, in single precision,", WHERE)
    return array


class Log:
    """Checked transitions. The arguments are those of ``EVAL.add_transitions``."""

    def __init__(
        self,
        policy: EVALPolicy,
        observations: Any,
        actions: Any,
        rewards: Any,
        next_observations: Any,
        terminated: Any,
        truncated: Any,
        action_probabilities: Any,
        durations: Any,
        action_masks: Any,
        next_action_masks: Any,
        start_observations: Any,
    ):
        space, choices = policy.observation_space, policy.choices
        self.obs = _read("observations", observations, space, None)
        n = self.n = batch_length(self.obs)
        self.actions = _read("actions", actions, policy.action_space, n)
        self.next_obs = _read("next_observations", next_observations, space, n)
        self.rewards = _numbers("rewards", rewards, n, math.nan)
        self.terminated = _numbers("terminated", terminated, n, 0) > 0
        self.done = self.terminated | (_numbers("truncated", truncated, n, 0) > 0)
        self.durations = check_durations(_numbers("durations", durations, n, 1), WHERE)

        self.log_mu = np.full(n, np.inf)
        if action_probabilities is not None:
            if choices is None:
                raise ValueError("`action_probabilities` needs discrete actions.")
            probabilities = _numbers("action_probabilities", action_probabilities, n, 1)
            _refuse((probabilities <= 0) | (probabilities > 1), probabilities, "A probability is outside (0, 1]")
            self.log_mu = np.log(probabilities)
        if choices is None:
            scaled = policy.actions.scaled(self.actions)
            low, high = (policy.actions.scaled(bound) for bound in (policy.actions.low, policy.actions.high))
            _refuse(
                (scaled < low - 1e-5) | (scaled > high + 1e-5),
                self.actions,
                f"An action is outside {policy.action_space}",
            )
            self.actions = scaled
        else:
            _refuse(
                ~choices.contains(np.asarray(actions)),
                np.asarray(actions),
                f"An action is outside {policy.action_space}",
            )

        self.masks = self.next_masks = None
        if action_masks is not None or next_action_masks is not None:
            if choices is None or action_masks is None or next_action_masks is None:
                raise ValueError("Masks need discrete actions, and both `action_masks` and `next_action_masks`.")
            self.masks = choices.check_masks(action_masks, n, WHERE)
            self.next_masks = choices.check_masks(next_action_masks, n, WHERE, exempt=self.done)
            allowed = np.take_along_axis(self.masks, choices.parts(self.actions) + choices.offsets, 1)
            _refuse(~allowed, self.actions, "An action is forbidden by its own mask")

        same = map_obs(
            lambda after, obs: (after[:-1] == obs[1:]).reshape(n - 1, after[0].size).all(1), self.next_obs, self.obs
        )
        self.follows = np.append(False, np.logical_and.reduce(leaves(same)) & ~self.done[:-1])
        self.starts = (
            None if start_observations is None else _read("start_observations", start_observations, space, None)
        )
        self._check_prior(policy)
        if self.terminated.any() and self.starts is None and self.follows.sum() < IN_ORDER * (~self.done[:-1]).sum():
            raise ValueError("The log has terminations and is not in order of time: pass `start_observations`.")

    def _check_prior(self, policy: EVALPolicy) -> None:
        if policy.prior is None:
            return
        for i in range(0, self.n, PRIOR_ROWS):
            rows, where = slice(i, i + PRIOR_ROWS), f"in steps {i} to {min(i + PRIOR_ROWS, self.n) - 1} of the log"
            masks = None if self.masks is None else self.masks[rows]
            policy.base(to_tensor(take(self.obs, rows), policy.device), masks, where)
            if (alive := ~self.terminated[rows]).any():
                policy.base(to_tensor(take(take(self.next_obs, rows), alive), policy.device), None, where)

    def store(self, buffer: ReplayBuffer, starts: Starts) -> None:
        """Add the transitions to a buffer, one stretch of the log for each environment, and note the start states."""
        rows = math.ceil(self.n / buffer.n_envs)
        if rows > buffer.buffer_size:
            raise ValueError(f"The log has {self.n} transitions, which is more than `buffer_size`.")
        annotated = isinstance(buffer, WindowBuffer)
        if not annotated and (self.masks is not None or (self.durations != 1).any()):
            raise ValueError(f"{type(buffer).__name__} cannot hold action masks or durations.")
        timeouts = self.done & ~self.terminated
        # The last stretch is filled up from the beginning of the log.
        for row, i in enumerate((np.arange(rows * buffer.n_envs) % self.n).reshape(-1, rows).T):
            if isinstance(buffer, WindowBuffer):
                masks = () if self.masks is None or self.next_masks is None else (self.masks[i], self.next_masks[i])
                buffer.annotations = Annotations(self.follows[i] & (row > 0), self.log_mu[i], self.durations[i], *masks)
            infos = [{"TimeLimit.truncated": timeout} for timeout in timeouts[i]]
            buffer.add(take(self.obs, i), take(self.next_obs, i), self.actions[i], self.rewards[i], self.done[i], infos)
        if self.starts is not None:
            add_starts(starts, self.starts, None, np.arange(batch_length(self.starts))[-KEPT_STARTS:])
        elif self.done.any():
            add_starts(starts, self.obs, self.masks, np.flatnonzero(np.append(True, self.done[:-1]))[-KEPT_STARTS:])
