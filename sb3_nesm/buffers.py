"""Replay buffers that give windows of consecutive steps."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_nesm.observations import Obs, map_obs, take

BUFFER_FORMAT = 1


class Windows(NamedTuple):
    """Replayed steps. Arrays have shape (length, windows), and positions count through them in C order."""

    #: The observations at some positions. Images are read from the buffer a few at a time.
    observations: Callable[[Any], Obs]
    #: The actions as they were stored, one row for each position.
    actions: np.ndarray
    rewards: np.ndarray
    durations: np.ndarray
    #: The log-probability with which each action was taken, or +∞ where that is unknown.
    log_mu: np.ndarray
    terminated: np.ndarray
    #: Whether the next step of the window is the one that really followed.
    continues: np.ndarray
    #: The positions that neither continue nor terminate, and the observations that followed them.
    cuts: np.ndarray
    cut_observations: Obs
    #: Masks for each position and each cut, or ``None``. A cut's mask is all false where it is unknown.
    masks: np.ndarray | None = None
    cut_masks: np.ndarray | None = None


class Annotations(NamedTuple):
    """What EVAL knows of a step, for each environment, beyond the arguments of SB3's ``add``."""

    #: Whether it directly follows the step stored before it.
    follows: Any = False
    log_mu: Any = np.inf
    durations: Any = 1.0
    masks: np.ndarray | None = None
    next_masks: np.ndarray | None = None


_NO_ANNOTATIONS = Annotations()


class WindowBuffer(ReplayBuffer):
    """
    SB3's buffer, with its arguments, that also knows which steps follow each other.

    ``optimize_memory_usage`` loses nothing here: the last observation of an episode is kept on the side.
    """

    def __init__(
        self,
        buffer_size: int,
        observation_space: Any,
        action_space: Any,
        device: Any = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
    ):
        rows = max(buffer_size, 2 * n_envs)  # one row is always the next to be overwritten
        super().__init__(rows, observation_space, action_space, device, n_envs, optimize_memory_usage, False)
        self.handle_timeout_termination = handle_timeout_termination
        self.format_version = BUFFER_FORMAT
        shape = (self.buffer_size, self.n_envs)
        self.follows = np.zeros(shape, dtype=bool)
        self.log_mu = np.zeros(shape, dtype=np.float32)
        self.durations = np.zeros(shape, dtype=np.float32)
        #: The masks of each observation and of the next, allocated when the first arrives.
        self.masks: np.ndarray | None = None
        #: With ``optimize_memory_usage``: by row, the next observations where the following row does not hold them.
        self.last_observations: dict[int, np.ndarray] = {}
        #: Set before ``add``, which takes it.
        self.annotations = Annotations()

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[dict[str, Any]]) -> None:
        row, notes, self.annotations = self.pos, self.annotations, _NO_ANNOTATIONS
        self.follows[row], self.log_mu[row], self.durations[row] = notes.follows, notes.log_mu, notes.durations
        if notes.masks is not None and self.masks is None:
            self.masks = np.zeros((self.buffer_size, self.n_envs, 2, notes.masks.shape[-1]), dtype=bool)
            self.masks[: self.size()] = True
        if self.masks is not None:
            self.masks[row, :, 0] = True if notes.masks is None else notes.masks
            self.masks[row, :, 1] = True if notes.next_masks is None else notes.next_masks
        if self.optimize_memory_usage:
            self.last_observations.pop(row, None)
            if self.size() and not np.array_equal(self.observations[row].ravel(), np.ravel(obs)):
                self.last_observations[(row - 1) % self.buffer_size] = self.observations[row].copy()
        if self.optimize_memory_usage or isinstance(obs, dict):
            super().add(obs, next_obs, action, reward, done, infos)
            return
        # The same without SB3's copies, in half the time. Its arrays start a Discrete value's row with an extra axis.
        shape = self.observations.shape[1:]
        self.observations[row], self.next_observations[row] = obs.reshape(shape), next_obs.reshape(shape)
        self.actions[row], self.rewards[row], self.dones[row] = action.reshape(self.n_envs, -1), reward, done
        if self.handle_timeout_termination:
            self.timeouts[row] = [info.get("TimeLimit.truncated", False) for info in infos]
        self.pos = (row + 1) % self.buffer_size
        self.full = self.full or not self.pos

    def reset(self) -> None:
        super().reset()
        self.last_observations.clear()

    def sample_windows(self, n_windows: int, length: int, rng: np.random.Generator) -> Windows:
        """
        Draw windows that cover every stored step equally often. One that runs past the newest goes on at the oldest.

        :param n_windows: How many
        :param length: The steps in each
        :param rng: The source of randomness
        """
        # In a full buffer the row at ``pos`` may be half overwritten.
        oldest, size = (self.pos + 1, self.buffer_size - 1) if self.full else (0, self.pos)
        first, envs = np.divmod(rng.integers(size * self.n_envs, size=n_windows), self.n_envs)
        order = first + np.arange(length)[:, None]
        if first.max() + length > size:
            order[order >= size] %= size
        slots = (order + oldest) * self.n_envs + envs
        if oldest:
            slots[slots >= self.dones.size] -= self.dones.size
        flat = slots.ravel()

        done = self.dones.take(slots) > 0
        terminated = done & (self.timeouts.take(slots) == 0)
        continues = np.zeros_like(done)
        continues[:-1] = self.follows.take(slots[1:]) & (order[1:] > 0) & ~done[:-1]
        cuts = np.flatnonzero(~(continues | terminated))
        masks = None if self.masks is None else _gather(self.masks, flat)
        return Windows(
            observations=lambda positions: map_obs(lambda array: _gather(array, flat[positions]), self.observations),
            actions=_gather(self.actions, flat),
            rewards=self.rewards.take(slots),
            durations=self.durations.take(slots),
            log_mu=self.log_mu.take(slots),
            terminated=terminated,
            continues=continues,
            cuts=cuts,
            cut_observations=self._next_observations(flat[cuts]),
            masks=None if masks is None else masks[:, 0],
            cut_masks=None if masks is None else masks[cuts, 1],
        )

    def _next_observations(self, slots: np.ndarray) -> Obs:
        if not self.optimize_memory_usage:
            return map_obs(lambda array: _gather(array, slots), self.next_observations)
        observations = _gather(self.observations, (slots + self.n_envs) % self.dones.size)
        for i, slot in enumerate(slots.tolist()):
            row, env = divmod(slot, self.n_envs)
            if row in self.last_observations:
                observations[i] = self.last_observations[row][env]
        return observations

    def _get_samples(self, batch_inds: np.ndarray, env: VecNormalize | None = None) -> Any:
        if not self.optimize_memory_usage:
            return super()._get_samples(batch_inds, env)
        slots = batch_inds * self.n_envs + np.random.randint(self.n_envs, size=len(batch_inds))
        data = (
            self._normalize_obs(_gather(self.observations, slots), env),
            _gather(self.actions, slots),
            self._normalize_obs(self._next_observations(slots), env),
            (self.dones.take(slots) * (1 - self.timeouts.take(slots)))[:, None],
            self._normalize_reward(self.rewards.take(slots)[:, None], env),
        )
        return ReplayBufferSamples(*map(self.to_torch, data))  # type: ignore[arg-type]


class DictWindowBuffer(WindowBuffer, DictReplayBuffer):  # type: ignore[misc]
    """The same for Dict observations."""


def _gather(array: np.ndarray, slots: np.ndarray) -> np.ndarray:
    """Index an array of shape (rows, environments, ...) by row × environments + environment."""
    return array.reshape(-1, *array.shape[2:]).take(slots, axis=0)


def sample_steps(buffer: ReplayBuffer, n: int) -> Windows:
    """Windows of one step, from any buffer's own ``sample``, such as HER's."""
    samples = buffer.sample(n)
    obs, next_obs = (map_obs(lambda x: x.cpu().numpy(), x) for x in (samples.observations, samples.next_observations))
    rewards, terminated = samples.rewards.cpu().numpy().reshape(1, n), samples.dones.cpu().numpy().reshape(1, n) > 0
    cuts = np.flatnonzero(~terminated)
    return Windows(
        observations=lambda positions: take(obs, positions),
        actions=samples.actions.cpu().numpy(),
        rewards=rewards,
        durations=np.ones_like(rewards),
        log_mu=np.full_like(rewards, np.inf),
        terminated=terminated,
        continues=np.zeros_like(terminated),
        cuts=cuts,
        cut_observations=take(next_obs, cuts),
    )
