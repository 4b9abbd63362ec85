"""EVAL's side of SB3's rollout loop: acting, checking and storing."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch as th
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.type_aliases import TrainFreq, TrainFrequencyUnit

from sb3_nesm.buffers import Annotations, WindowBuffer
from sb3_nesm.common.checks import check_durations, check_finite
from sb3_nesm.common.spaces import map_obs, to_tensor
from sb3_nesm.eval.exploration import make_explorer
from sb3_nesm.eval.ledger import Ledger
from sb3_nesm.eval.replay import add_starts

if TYPE_CHECKING:
    from sb3_nesm.eval.algorithm import EVAL

#: For an episodic ``train_freq``, so many steps without an ending count as an episode.
LONGEST_EPISODE = 1000


class CappedEpisodes:
    """An episodic ``train_freq`` for one of SB3's rollouts, which turns into one of steps after too long a wait."""

    def __init__(self, model: EVAL, train_freq: TrainFreq):
        self.model, self.frequency = model, train_freq.frequency
        self.deadline = model.num_timesteps + LONGEST_EPISODE * train_freq.frequency

    @property
    def unit(self) -> TrainFrequencyUnit:
        """SB3 asks before each step."""
        return TrainFrequencyUnit.EPISODE if self.model.num_timesteps < self.deadline else TrainFrequencyUnit.STEP


class Rollout:
    """
    Acts for a model, and stores what follows. Nothing of a step with bad data is stored.

    :param model: The model
    """

    def __init__(self, model: EVAL):
        self.model, self.policy = model, model.policy
        self.explorer, self.ledger = make_explorer(model), Ledger(model)
        #: Whether the next transition directly follows the buffer's newest.
        self.follows = False
        #: The masks and the base prior of the current observations.
        self.masks: np.ndarray | None = None
        self.base: Any = None
        self._masked = False

    def begin(self, restarted: bool) -> None:
        """Read the environments at the start of ``learn``, which may have reset them."""
        model, where = self.model, "after the reset"
        model._step_lost = True
        self._masked = self.policy.choices is not None and model.env.has_attr("action_masks")
        self.masks = self._read_masks(where)
        check_finite(model._last_obs, "observation", where)
        self.base = self._read_base(model._last_obs, self.masks, where)
        self.explorer.behaviour.rebind()
        if restarted:
            self.follows = False
            self.ledger.restart()
            self._note_starts(np.arange(model.n_envs))
        model._step_lost = False

    def act(self, action_noise: ActionNoise | None) -> tuple[np.ndarray, np.ndarray]:
        """The actions for the environments and for the buffer. An untrained network samples the prior."""
        model, policy = self.model, self.policy
        model._step_lost, self._where = True, f"at step {model.num_timesteps + model.n_envs}"
        coded, self._log_mu = self.explorer.act(model._last_obs, self.base, action_noise)
        if trials := list(self.ledger.on_trial):
            with th.no_grad():
                obs, sharpness = to_tensor(model._last_obs, model.device), policy.state.temperature.sharpness
                coded[trials] = policy.averaged.act(obs, self.base, sharpness, True).numpy(force=True)[trials]
            if policy.choices:
                self._log_mu[trials] = 0.0
        actions = policy.online.to_env(coded)
        return actions, actions if policy.choices else coded

    def store(
        self, buffer: ReplayBuffer, action: np.ndarray, new_obs: Any, reward: Any, dones: Any, infos: Any
    ) -> None:
        """The arguments are those of SB3's ``_store_transition``."""
        model, where, normalizer = self.model, self._where, self.model._vec_normalize_env
        raw_reward = reward if normalizer is None else normalizer.get_original_reward()
        check_finite(raw_reward, "reward", where)
        check_finite(new_obs if normalizer is None else normalizer.get_original_obs(), "observation", where)
        ended = {i: self._check_ending(buffer, infos[i], where) for i in dones.nonzero()[0].tolist()}
        durations: Any = 1.0
        if timed := [info for info in infos if "duration" in info]:
            durations = check_durations([info.get("duration", 1.0) for info in infos], where)

        masks = next_masks = self._read_masks(where)
        base = self._read_base(new_obs, masks, where)
        if masks is not None and ended:
            # These environments have already reset, so their masks are not those of their last observations.
            next_masks = masks & ~dones[:, None]
        if isinstance(buffer, WindowBuffer):
            buffer.annotations = Annotations(self.follows, self._log_mu, durations, self.masks, next_masks)
        elif timed or masks is not None:
            raise ValueError(
                f"{type(buffer).__name__} cannot hold {'durations' if timed else 'action masks'}: "
                "leave `replay_buffer_class` out, or derive it from sb3_nesm.buffers.WindowBuffer."
            )
        if ended or normalizer is not None:
            OffPolicyAlgorithm._store_transition(model, buffer, action, new_obs, reward, dones, infos)
        else:  # SB3 would copy the observations, which it changes only in those cases
            buffer.add(model._last_obs, new_obs, action, reward, dones, infos)
            model._last_original_obs, model._last_obs = model._last_obs, new_obs
        self.masks, self.base, self.follows, model._step_lost = masks, base, True, False
        if ended:
            self._note_starts(list(ended))
        clock = self.policy.state.clock
        clock.age += len(infos)
        clock.experience += len(infos)
        self.ledger.note(raw_reward.tolist(), durations.tolist() if timed else None, ended)

    def _check_ending(self, buffer: ReplayBuffer, info: dict[str, Any], where: str) -> bool:
        """Return whether it is a truncation, and the buffer will know."""
        truncated = bool(info.get("TimeLimit.truncated")) and buffer.handle_timeout_termination
        if "terminal_observation" in info:
            last = map_obs(lambda part: np.array(part)[None], info["terminal_observation"])
            check_finite(last, "observation", where)
            if truncated:  # it will be bootstrapped from
                self._read_base(last, None, where)
        return truncated

    def _read_masks(self, where: str) -> np.ndarray | None:
        if not self._masked:
            return None
        return self.policy.actions.check_masks(self.model.env.env_method("action_masks"), self.model.n_envs, where)

    def _read_base(self, obs: Any, masks: np.ndarray | None, where: str) -> Any:
        """The checked prior, with any masks, that the next actions will be drawn against."""
        if masks is None and self.policy.prior is None:
            return None
        return self.policy.base(to_tensor(obs, self.policy.device), masks, where)

    def _note_starts(self, envs: Any) -> None:
        model = self.model
        obs: Any = model._last_obs if model._vec_normalize_env is None else model._last_original_obs
        add_starts(model._starts, obs, self.masks, envs)
