"""EVAL's side of SB3's rollout loop: acting, checking, storing and logging."""

import io
import pathlib
from functools import cached_property
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, RolloutReturn, TrainFreq
from stable_baselines3.common.vec_env import VecEnv, VecTransposeImage, unwrap_vec_wrapper

from sb3_nesm.buffers import Annotations, DictWindowBuffer, WindowBuffer
from sb3_nesm.exploration import BoxExplorer, DiscreteExplorer
from sb3_nesm.files import atomic_write
from sb3_nesm.guards import check_durations, check_finite
from sb3_nesm.monitor import EndlessMonitor
from sb3_nesm.observations import map_obs, to_tensor
from sb3_nesm.persistence import check_buffer
from sb3_nesm.policies import EVALPolicy
from sb3_nesm.priors import FunctionSource
from sb3_nesm.replay import StartStates

# Where episodes do not end, ``log_interval`` counts this many steps as one.
STEPS_PER_LOG = 250


class Collector(OffPolicyAlgorithm):
    """The part of ``EVAL`` that gathers experience. The public attributes are its arguments."""

    policy: EVALPolicy
    replay_buffer: ReplayBuffer
    prior: Any
    prior_smoothing: float | None
    noise_hold: int
    optimism: float
    compile: bool
    #: Whether the model learned from observations that ``VecNormalize`` had normalised.
    needs_vec_normalize = False
    #: The environment's own observation space, if SB3 transposes its images for the policy.
    env_observation_space: spaces.Space | None = None
    _starts: StartStates
    #: The masks of the current observations, if the environment has any.
    _masks: np.ndarray | None = None
    #: Whether the next transition directly follows the buffer's newest.
    _follows = False
    #: Whether the environments may have moved past ``_last_obs``: a step was begun and never stored.
    _step_lost = False

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        if monitor_wrapper and isinstance(env, gym.Env) and not is_wrapped(env, Monitor):
            env = EndlessMonitor(env)
        return OffPolicyAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    def _setup_model(self) -> None:
        # SB3 takes `n_steps` for a request for its own buffer, and builds the policy from `policy_kwargs` alone.
        given = self.n_steps, self.replay_buffer_class, self.policy_kwargs
        windows = DictWindowBuffer if isinstance(self.observation_space, spaces.Dict) else WindowBuffer
        self.n_steps = 1
        if self.replay_buffer_class in (None, ReplayBuffer, DictReplayBuffer):
            self.replay_buffer_class = windows
        self.policy_kwargs = {**self.policy_kwargs, "prior": self.prior, "prior_smoothing": self.prior_smoothing}
        super()._setup_model()
        self.n_steps, self.replay_buffer_class, self.policy_kwargs = given
        self._setup_exploration()
        self._restart_log()

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed SB3's generators, and the one that explores and samples windows."""
        super().set_random_seed(seed)
        if seed is not None and hasattr(self, "policy"):
            self._setup_exploration()

    def _setup_exploration(self) -> None:
        # A generator of its own, so that an evaluation between steps leaves the run as it is.
        self._rng = np.random.default_rng(np.random.randint(2**31))
        vars(self).pop("_explorer", None)

    @cached_property
    def _explorer(self) -> DiscreteExplorer | BoxExplorer:
        if self.policy.joint:
            return DiscreteExplorer(self.policy, self.n_envs, self.noise_hold, self.optimism, self._rng, self.compile)
        return BoxExplorer(self.policy, self.n_envs, self.noise_hold, self._rng, self.compile)

    def _excluded_save_params(self) -> list[str]:
        transient = ["_rng", "_explorer", "_masks", "_base", "_masked", "_follows", "_log_mu", "_where"]
        return [*super()._excluded_save_params(), *transient, "_unlogged_steps", "_reward_sum", "_time_sum"]

    def _setup_learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        reset_num_timesteps: bool = True,
        tb_log_name: str = "run",
        progress_bar: bool = False,
    ) -> tuple[int, BaseCallback]:
        if self.env is None:
            raise ValueError("learn() needs an environment: pass env= to load(), or call set_env().")
        self._note_wrappers()
        if isinstance(self.prior, FunctionSource) and self.needs_vec_normalize:
            raise ValueError(
                "The prior function would be given VecNormalize's drifting observations, and not the environment's. "
                "Pass norm_obs=False: EVAL normalises observations itself."
            )
        if self._step_lost:
            self._last_obs = None
        restarts = reset_num_timesteps or self._last_obs is None
        # SB3 would mark the newest step as a termination, which a window buffer has no need of.
        buffer = self.replay_buffer
        self.replay_buffer = None if isinstance(buffer, WindowBuffer) else buffer  # type: ignore[assignment]
        try:
            result = super()._setup_learn(total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar)
        finally:
            self.replay_buffer = buffer
        self._step_lost, where = True, "after the reset"
        self._masked = self.policy.joint is not None and self.env.has_attr("action_masks")
        self._masks = self._read_masks(where)
        check_finite(self._last_obs, "observation", where)
        self._base = self._read_base(self._last_obs, self._masks, where)
        if restarts:
            self._follows = False
            self._note_starts(np.arange(self.n_envs))
        self._step_lost = False
        return result

    def _collect(self, callback: BaseCallback, log_interval: int | None) -> RolloutReturn:
        """One of SB3's rollouts. The log is also written when no episode has ended for long."""
        if log_interval and self._unlogged_steps >= log_interval * STEPS_PER_LOG * self.n_envs:
            self.dump_logs()
        self._explorer.behaviour.rebind()
        env, train_freq = cast(VecEnv, self.env), cast(TrainFreq, self.train_freq)
        return self.collect_rollouts(env, callback, train_freq, self.replay_buffer, self.action_noise, 0, log_interval)

    def _warmed_up(self) -> bool:
        """Whether the buffer holds enough to train on."""
        buffer = self.replay_buffer
        if isinstance(buffer, HerReplayBuffer) and not buffer.ep_length.any():  # it samples only finished episodes
            return False
        return buffer.full or buffer.size() * self.n_envs >= max(self.learning_starts, 1)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        """An untrained network's outputs are zero, so the warm-up samples from the prior."""
        self._step_lost, self._where = True, f"at step {self.num_timesteps + n_envs}"
        actions, stored, self._log_mu = self._explorer.act(self._last_obs, self._base, action_noise)
        return actions, stored

    def _store_transition(
        self,
        replay_buffer: ReplayBuffer,
        buffer_action: np.ndarray,
        new_obs: np.ndarray | dict[str, np.ndarray],
        reward: np.ndarray,
        dones: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        where, normalizer = self._where, self._vec_normalize_env
        raw_reward = reward if normalizer is None else normalizer.get_original_reward()
        check_finite(raw_reward, "reward", where)
        check_finite(new_obs if normalizer is None else normalizer.get_original_obs(), "observation", where)
        ended = dones.nonzero()[0].tolist()
        for i in ended:
            self._check_ending(infos[i], where)
        durations: Any = 1.0
        if timed := [info for info in infos if "duration" in info]:
            durations = check_durations([info.get("duration", 1.0) for info in infos], where)

        masks = next_masks = self._read_masks(where)
        base = self._read_base(new_obs, masks, where)
        if masks is not None and ended:
            # These environments have already reset, so their masks are not those of their last observations.
            next_masks = masks & ~dones[:, None]
        if isinstance(replay_buffer, WindowBuffer):
            replay_buffer.annotations = Annotations(self._follows, self._log_mu, durations, self._masks, next_masks)
        elif timed or masks is not None:
            raise ValueError(
                f"{type(replay_buffer).__name__} cannot hold {'durations' if timed else 'action masks'}: "
                "leave `replay_buffer_class` out, or derive it from sb3_nesm.buffers.WindowBuffer."
            )
        if ended or normalizer is not None:
            super()._store_transition(replay_buffer, buffer_action, new_obs, reward, dones, infos)
        else:  # SB3 would copy the observations, which it changes only in those cases
            replay_buffer.add(self._last_obs, new_obs, buffer_action, reward, dones, infos)  # type: ignore[arg-type]
            self._last_original_obs, self._last_obs = self._last_obs, new_obs
        self._masks, self._base, self._follows, self._step_lost = masks, base, True, False
        if ended:
            self._note_starts(ended)
        self.policy.estimates.age += len(infos)
        self._unlogged_steps += len(infos)
        self._reward_sum += sum(raw_reward.tolist())
        self._time_sum += float(durations.sum()) if timed else len(infos)

    def _check_ending(self, info: dict[str, Any], where: str) -> None:
        if "terminal_observation" in info:
            last = map_obs(lambda part: np.array(part)[None], info["terminal_observation"])
            check_finite(last, "observation", where)
            if info.get("TimeLimit.truncated"):  # it will be bootstrapped from
                self._read_base(last, None, where)

    def _note_wrappers(self) -> None:
        """Remember what lies between the environment and the policy, for a model that is later loaded without it."""
        self.needs_vec_normalize = bool(getattr(self._vec_normalize_env, "norm_obs", False))
        transposer = unwrap_vec_wrapper(cast(VecEnv, self.env), VecTransposeImage)
        self.env_observation_space = None if transposer is None else transposer.venv.observation_space

    def _read_masks(self, where: str) -> np.ndarray | None:
        if not self._masked:
            return None
        return self.policy.joint.check_masks(self.env.env_method("action_masks"), self.n_envs, where)  # type: ignore[union-attr]

    def _read_base(self, obs: Any, masks: np.ndarray | None, where: str) -> Any:
        """The checked prior, with any masks, that the next actions will be drawn against."""
        if masks is None and self.prior is None:
            return None
        return self.policy.base(to_tensor(obs, self.policy.device), masks, where)

    def _note_starts(self, envs: Any) -> None:
        obs = self._last_obs if self._vec_normalize_env is None else self._last_original_obs
        self._starts.add(obs, self._masks, envs)  # type: ignore[arg-type]

    def _restart_log(self) -> None:
        self._unlogged_steps, self._reward_sum, self._time_sum = 0, 0.0, 0.0

    def dump_logs(self) -> None:
        """Write the log, with the reward per unit of time observed since it was last written."""
        if self._time_sum:
            self.logger.record("rollout/reward_rate", self._reward_sum / self._time_sum)
        self._restart_log()
        super().dump_logs()

    def save_replay_buffer(self, path: str | pathlib.Path | io.BufferedIOBase) -> None:
        """As in SB3, except that a save that fails or is killed leaves any previous file as it was."""
        with atomic_write(path, ".pkl") as file:
            super().save_replay_buffer(file)

    def load_replay_buffer(self, path: str | pathlib.Path | io.BufferedIOBase, truncate_last_traj: bool = True) -> None:
        """As in SB3. A buffer that DQN or SAC saved gives one-step targets. A failure keeps the present buffer."""
        present = self.replay_buffer
        try:
            super().load_replay_buffer(path, truncate_last_traj)
            check_buffer(self.replay_buffer, self)
        except BaseException:
            self.replay_buffer = present
            raise
        self._follows = False
