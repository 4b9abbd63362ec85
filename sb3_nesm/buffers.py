"""Replay buffers that give windows of consecutive steps."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.type_aliases import ReplayBufferSamples
from stable_baselines3.common.vec_env import VecNormalize

from sb3_nesm.common.spaces import Obs, map_obs, take

BUFFER_FORMAT = 1
# Its multiples spread evenly over an interval, in step with no period.
GOLDEN_RATIO = (1 + 5**0.5) / 2
# A buffer is dealt to another number of environments in stretches of this many steps.
STRETCH = 256


class Windows(NamedTuple):
    """Replayed steps. Arrays have shape (length, windows), and positions count through them in C order."""

    #: The observations and the actions as they were stored, one row for each position.
    observations: Obs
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
    It handles time limits too, so ``handle_timeout_termination=False``, which SB3 demands with it, is overruled.
    """

    #: Set before ``add``, which takes it.
    annotations = _NO_ANNOTATIONS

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
        self.handle_timeout_termination = handle_timeout_termination or optimize_memory_usage
        self.format_version = BUFFER_FORMAT
        shape = (self.buffer_size, self.n_envs)
        self.follows = np.zeros(shape, dtype=bool)
        self.log_mu = np.zeros(shape, dtype=np.float32)
        self.durations = np.zeros(shape, dtype=np.float32)
        #: The masks of each observation and of the next, allocated when the first arrives.
        self.masks: np.ndarray | None = None
        #: With ``optimize_memory_usage``: by row, the next observations where the following row does not hold them.
        self.last_observations: dict[int, np.ndarray] = {}

    def add(self, obs: Any, next_obs: Any, action: Any, reward: Any, done: Any, infos: list[dict[str, Any]]) -> None:
        row, notes = self.pos, vars(self).pop("annotations", _NO_ANNOTATIONS)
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
        # SB3's own ``add`` makes copies that take as long again. Its arrays give a Discrete value an axis of its own.
        following = (row + 1) % self.buffer_size
        _put(self.observations, row, obs)
        _put(
            *((self.observations, following) if self.optimize_memory_usage else (self.next_observations, row)), next_obs
        )
        self.actions[row], self.rewards[row], self.dones[row] = action.reshape(self.n_envs, -1), reward, done
        if self.handle_timeout_termination:
            self.timeouts[row] = [bool(info.get("TimeLimit.truncated")) for info in infos]
        self.pos, self.full = following, self.full or not following

    def reset(self) -> None:
        super().reset()
        self.last_observations.clear()

    def sample_windows(
        self,
        n_windows: int,
        length: int,
        rng: np.random.Generator,
        recency: float = 0,
        even: float = 0,
        newest: int = 0,
    ) -> Windows:
        """
        Draw windows of consecutive steps. One that runs past the newest goes on at the oldest.

        :param n_windows: How many
        :param length: The steps in each
        :param rng: The source of randomness
        :param recency: A step's weight is its place in the buffer to this power, so 0 covers all equally often
        :param even: The share of the windows that are drawn evenly all the same
        :param newest: If given, the windows end instead at places spread evenly among so many of the newest steps
        """
        # In a full buffer the row at ``pos`` may be half overwritten.
        oldest, size = (self.pos + 1, self.buffer_size - 1) if self.full else (0, self.pos)
        if newest:  # without the generator, so that measuring leaves a run as it is
            last = max(size - length + 1, 1) * self.n_envs
            places = last - (np.arange(1, n_windows + 1) * GOLDEN_RATIO % 1) * min(newest, last)
        else:
            places = rng.random(n_windows)
            places[round(even * n_windows) :] **= 1 / (1 + recency)
            places *= size * self.n_envs - 1e-6
        first, envs = np.divmod(places.astype(np.int64), self.n_envs)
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
            observations=map_obs(lambda array: _gather(array, flat), self.observations),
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
            if row in getattr(self, "last_observations", ()):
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


class DictWindowBuffer(WindowBuffer, DictReplayBuffer):
    """The same for Dict observations."""


def _put(arrays: Any, row: int, obs: Any) -> None:
    if isinstance(arrays, dict):
        for key, array in arrays.items():
            _put(array, row, obs[key])
    else:
        arrays[row] = obs.reshape(arrays.shape[1:])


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
        observations=obs,
        actions=samples.actions.cpu().numpy(),
        rewards=rewards,
        durations=np.ones_like(rewards),
        log_mu=np.full_like(rewards, np.inf),
        terminated=terminated,
        continues=np.zeros_like(terminated),
        cuts=cuts,
        cut_observations=take(next_obs, cuts),
    )


def regroup(buffer: ReplayBuffer, n_envs: int) -> WindowBuffer:
    """The steps of one of our buffers, or of a plain one of SB3's, in a buffer for another number of environments."""
    old: Any = buffer
    annotated, optimized = isinstance(buffer, WindowBuffer), buffer.optimize_memory_usage
    kind = DictWindowBuffer if isinstance(buffer, DictReplayBuffer) else WindowBuffer
    capacity = (buffer.buffer_size + 1) * buffer.n_envs + 2 * n_envs
    new = kind(capacity, buffer.observation_space, buffer.action_space, buffer.device, n_envs, optimized)
    before, oldest = np.full(n_envs, -1), (buffer.pos + optimized) % buffer.buffer_size * buffer.full
    for slots in _dealt(buffer, n_envs):
        if annotated:
            follows = old.follows.take(slots) & (before >= 0) & ((slots - before) % old.dones.size == old.n_envs)
            follows &= slots // old.n_envs != oldest
            masks = () if old.masks is None else _gather(old.masks, slots).swapaxes(0, 1)
            new.annotations = Annotations(follows, old.log_mu.take(slots), old.durations.take(slots), *masks)
        obs = map_obs(lambda array, slots=slots: _gather(array, slots), old.observations)
        infos = [{"TimeLimit.truncated": timeout} for timeout in old.timeouts.take(slots)]
        after = WindowBuffer._next_observations(old, slots)
        new.add(obs, after, _gather(old.actions, slots), old.rewards.take(slots), old.dones.take(slots), infos)
        before = slots
    return new


def _dealt(buffer: ReplayBuffer, n_envs: int) -> Iterator[np.ndarray]:
    """Rows of the buffer's slots, oldest first. The last row is filled up with repeats."""
    skipped = int(buffer.full and buffer.optimize_memory_usage)  # that row is half overwritten
    rows = (np.arange(skipped, buffer.size()) + buffer.pos * buffer.full) % buffer.buffer_size
    slots = rows[:, None] * buffer.n_envs + np.arange(buffer.n_envs)
    line = np.concatenate([part.T.ravel() for part in np.split(slots, range(STRETCH, len(rows), STRETCH))])
    for i in range(0, len(line), STRETCH * n_envs):
        part = line[i : i + STRETCH * n_envs]
        yield from np.resize(part, (n_envs, -(-len(part) // n_envs))).T
