"""EVAL: eigenvector-based average-reward learning (Adamczyk, Makarenko, Tiomkin and Kulkarni, arXiv 2501.09770)."""

import inspect
import io
import pathlib
from collections.abc import Iterable
from typing import Any, ClassVar, TypeVar

import numpy as np
import torch as th
from stable_baselines3 import DQN, SAC
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule

from sb3_nesm.arguments import check_action_space, check_arguments, translate
from sb3_nesm.compilation import require_compiler
from sb3_nesm.files import atomic_write
from sb3_nesm.learner import Learner
from sb3_nesm.logged import Log
from sb3_nesm.observations import Obs
from sb3_nesm.persistence import MODEL_FORMAT, check_model_file
from sb3_nesm.policies import CnnPolicy, EVALPolicy, MlpPolicy, MultiInputPolicy
from sb3_nesm.priors import make_source, same_source
from sb3_nesm.replay import StartStates

SelfEVAL = TypeVar("SelfEVAL", bound="EVAL")

_STOCK_POLICIES = {policy: name for peer in (DQN, SAC) for name, policy in peer.policy_aliases.items()}
_PASSED_TO_SB3 = set(inspect.signature(Learner.__init__).parameters) - {"self"}


class EVAL(Learner):
    """
    Learns the policy with the best long-run average reward, less a KL cost of 1/β against a prior policy.

    Paper: https://arxiv.org/abs/2501.09770. The equations are put to work in ``Learner.train``.

    :param policy: "MlpPolicy", "CnnPolicy" or "MultiInputPolicy"
    :param env: The environment, or its id
    :param learning_rate: A number, a schedule, or "auto", which falls with the model's age
    :param buffer_size: The size of the replay buffer
    :param learning_starts: The transitions that the buffer must hold before training starts
    :param batch_size: The transitions in a gradient step
    :param tau: How far the lagged network moves at each update
    :param gamma: Ignored, with a warning
    :param train_freq: The steps, or a tuple such as ``(2, "episode")``, between calls to ``train``
    :param gradient_steps: The gradient steps in each call. -1 takes one for each transition collected.
    :param replay_buffer_class: Another replay buffer, such as ``HerReplayBuffer``
    :param replay_buffer_kwargs: Its arguments
    :param optimize_memory_usage: Whether to store each observation once
    :param n_steps: The length of the windows along which residuals are summed
    :param target_update_interval: The timesteps between updates of the lagged network
    :param exploration_fraction: Ignored, with a warning
    :param exploration_initial_eps: Ignored, with a warning
    :param exploration_final_eps: Ignored, with a warning
    :param max_grad_norm: The norm to clip gradients to
    :param stats_window_size: The episodes that the log averages over
    :param tensorboard_log: A folder for TensorBoard
    :param policy_kwargs: Arguments of :class:`~sb3_nesm.policies.EVALPolicy`
    :param verbose: 0 is quiet, and 1 prints the log
    :param seed: Seeds everything
    :param device: "cpu", "cuda" or "auto"
    :param beta: The inverse temperature, in the environment's reward units. "auto" keeps the KL cost small.
    :param risk: κ. 0 is the true optimum, 1 the eigenvector of the tilted dynamics, and below 0 is risk-averse.
    :param reset_delay: The steps of zero reward that a termination stands for, before the restart
    :param reset_reward: The reward for a termination
    :param prior: π0: a probability vector, a function of one observation, a torch module or a trained model
    :param prior_smoothing: The share of the uniform policy in the prior, or for Box actions its variance.
        By default it is 0.05 where the prior names one action, and 0 elsewhere.
    :param compile: Whether to run the gradient step, the targets and acting as compiled graphs
    :param loss: "residual", or "u" for the paper's squared loss on u
    :param behaviour_entropy: How soft the exploring policy is, from 0 to 1. ``None`` explores with the policy itself.
    :param noise_hold: The most steps that the exploration noise is kept
    :param optimism: The exploring policy's bonus for untried actions, where observations are whole numbers
    :param curiosity: An early reward for unusual observations, paid only while rewards say nothing about the state
    :param damping: How much V(s') is mixed with the mean V at first. It fades to exactly zero.
    :param ridge: The strength of an L2 penalty that grows with the targets' noise and fades with experience
    :param weight_averaging: The share of the gradient steps so far over which ``predict``'s weights are averaged
    :param theta_step: How far θ moves to its batch estimate in 32 gradient steps
    :param normalize_values: Whether values are centred, and in units of a typical reward rather than of 1/β
    :param ent_coef: SAC's name for 1/β
    :param target_entropy: For Box actions and ``beta="auto"``, the policy's entropy, as in SAC
    :param action_noise: For Box actions, more exploration noise
    :param use_sde: Ignored, with a warning
    :param sde_sample_freq: Ignored, with a warning
    :param use_sde_at_warmup: Ignored, with a warning
    :param _init_setup_model: Whether to build the networks now
    """

    policy_aliases: ClassVar[dict[str, type[BasePolicy]]] = {
        "MlpPolicy": MlpPolicy,
        "CnnPolicy": CnnPolicy,
        "MultiInputPolicy": MultiInputPolicy,
    }

    def __init__(
        self,
        policy: str | type[EVALPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule | str = "auto",
        buffer_size: int = 1_000_000,
        learning_starts: int = 256,
        batch_size: int = 128,
        tau: float = 1.0,
        gamma: float | None = None,
        train_freq: int | tuple[int, str] = 32,
        gradient_steps: int = -1,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int = 16,
        target_update_interval: int = 32,
        exploration_fraction: float | None = None,
        exploration_initial_eps: float | None = None,
        exploration_final_eps: float | None = None,
        max_grad_norm: float | None = None,
        stats_window_size: int = 100,
        tensorboard_log: str | None = None,
        policy_kwargs: dict[str, Any] | None = None,
        verbose: int = 0,
        seed: int | None = None,
        device: th.device | str = "auto",
        *,
        beta: float | str = "auto",
        risk: float = 0.0,
        reset_delay: float = 100,
        reset_reward: float = 0.0,
        prior: Any = None,
        prior_smoothing: float | None = None,
        compile: bool = False,
        loss: str = "residual",
        behaviour_entropy: float | None = 0.5,
        noise_hold: int = 100,
        optimism: float = 1.5,
        curiosity: float = 1.0,
        damping: float = 0.012,
        ridge: float = 0.5,
        weight_averaging: float = 0.1,
        theta_step: float = 0.03,
        normalize_values: bool = True,
        ent_coef: float | str = "auto",
        target_entropy: float | str = "auto",
        action_noise: ActionNoise | None = None,
        use_sde: bool = False,
        sde_sample_freq: int | None = None,
        use_sde_at_warmup: bool = False,
        _init_setup_model: bool = True,
    ) -> None:
        given = locals()
        arguments = translate({name: given[name] for name in _ARGUMENTS})
        arguments["policy"] = _STOCK_POLICIES.get(policy, policy)  # type: ignore[arg-type]
        for name in ("policy_kwargs", "replay_buffer_kwargs"):  # SB3 would change the caller's
            arguments[name] = dict(arguments[name] or {})
        for_sb3 = {name: arguments.pop(name) for name in _PASSED_TO_SB3 & set(arguments)}
        try:
            super().__init__(**for_sb3, gamma=1.0, sde_support=False, support_multi_env=True)
        except AssertionError:  # SB3's own objection to an unbounded box says less
            if hasattr(self, "action_space"):
                check_action_space(self.action_space)
            raise
        self.__dict__.update(arguments)
        self._starts = StartStates()
        if _init_setup_model:
            if env is None:
                raise ValueError("EVAL needs an environment, if only for its spaces.")
            self._setup_model()
            self._note_wrappers()
            if self.compile:
                require_compiler()

    def _setup_model(self) -> None:
        self.format_version = MODEL_FORMAT
        check_action_space(self.action_space)
        check_arguments(self)
        if not issubclass(self.policy_class, EVALPolicy):
            raise ValueError(f"The policy must derive from EVALPolicy, and {self.policy_class.__name__} does not.")
        if self.prior is not None:
            self.prior = make_source(self.prior, self.observation_space, self.action_space)
        super()._setup_model()

    @property
    def current_beta(self) -> float:
        """β now, in the environment's reward units. It moves when ``beta="auto"``."""
        return self.policy.estimates.beta

    def predict(
        self,
        observation: Obs,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """As in SB3, with sb3-contrib's ``action_masks``. See :meth:`EVALPolicy.predict`."""
        return self.policy.predict(observation, state, episode_start, deterministic, action_masks)

    def action_probabilities(self, observation: Obs, action_masks: np.ndarray | None = None) -> np.ndarray:
        """
        What ``predict(deterministic=False)`` samples from: one probability for each joint action.

        :param observation: One observation, or a batch
        :param action_masks: The allowed actions
        """
        obs, masks, batched = self.policy.read(observation, action_masks)
        probabilities = self.policy.probabilities(obs, masks, "for this observation").numpy(force=True)
        return probabilities if batched else probabilities[0]

    def log_u(self, observation: Obs, action: Any = None, action_masks: np.ndarray | None = None) -> np.ndarray:
        """
        The log of the eigenvector, βQ, which is defined up to a constant.

        :param observation: One observation, or a batch
        :param action: An action for each. Discrete actions may leave it out, to get a value for every action.
        :param action_masks: The allowed actions. They matter only after PPI.
        """
        obs, masks, batched = self.policy.read(observation, action_masks)
        log_u = self.policy.log_u(obs, action, masks).numpy(force=True)
        return log_u if batched else log_u[0]

    def add_transitions(
        self,
        observations: Any,
        actions: Any,
        rewards: Any,
        next_observations: Any,
        terminated: Any = None,
        truncated: Any = None,
        *,
        action_probabilities: Any = None,
        durations: Any = None,
        action_masks: Any = None,
        next_action_masks: Any = None,
        start_observations: Any = None,
    ) -> None:
        """
        Add logged transitions to the replay buffer, for ``learn`` or ``train``. Nothing is added if any is bad.

        :param observations: One row for each transition, as the environment gave it
        :param actions: The actions, as the environment took them
        :param rewards: The rewards
        :param next_observations: The observations that followed, and never those after a reset
        :param terminated: Whether the episode ended
        :param truncated: Whether it was cut short
        :param action_probabilities: The logging policy's probability of each action. Without it, targets are one-step.
        :param durations: How long each step took
        :param action_masks: The masks of ``observations``
        :param next_action_masks: The masks of ``next_observations``
        :param start_observations: Some first observations of episodes. A log in order of time shows them itself.
        """
        if action_masks is None and self.env is not None and self.env.has_attr("action_masks"):
            raise ValueError("The environment has action masks, so pass `action_masks` and `next_action_masks` too.")
        columns = observations, actions, rewards, next_observations, terminated, truncated
        extras = action_probabilities, durations, action_masks, next_action_masks, start_observations
        Log(self.policy, *columns, *extras).store(self.replay_buffer, self._starts)
        self._follows = False

    def learn(
        self: SelfEVAL,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 4,
        tb_log_name: str = "EVAL",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> SelfEVAL:
        """
        As in SB3, except that the warm-up counts stored transitions, so that short calls add up to a long one.

        :param total_timesteps: The steps to take
        :param callback: Called at every step
        :param log_interval: The episodes between log lines. 250 steps without an ending count as one.
        :param tb_log_name: The run's name in TensorBoard
        :param reset_num_timesteps: Whether to reset the environment and the log's step counter
        :param progress_bar: Whether to show one
        """
        total_timesteps, callback = self._setup_learn(
            total_timesteps, callback, reset_num_timesteps, tb_log_name, progress_bar
        )
        callback.on_training_start(locals(), globals())
        while self.num_timesteps < total_timesteps:
            rollout = self._collect(callback, log_interval)
            if not rollout.continue_training:
                break
            gradient_steps = self.gradient_steps if self.gradient_steps >= 0 else rollout.episode_timesteps
            if gradient_steps and self._warmed_up():
                self.train(gradient_steps, self.batch_size)
        callback.on_training_end()
        return self

    def save(
        self,
        path: str | pathlib.Path | io.BufferedIOBase,
        exclude: Iterable[str] | None = None,
        include: Iterable[str] | None = None,
    ) -> None:
        """As in SB3, except that a save that fails or is killed leaves any previous file as it was."""
        with atomic_write(path, ".zip") as file:
            super().save(file, exclude, include)

    @classmethod
    def load(
        cls: type[SelfEVAL],
        path: str | pathlib.Path | io.BufferedIOBase,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> SelfEVAL:
        """As in SB3. Keyword arguments replace the saved ones, and are checked as the constructor's are."""
        saved = check_model_file(path)
        kwargs = translate(kwargs)
        if unknown := [name for name in kwargs if name not in _ARGUMENTS and name not in saved]:
            raise ValueError(f"EVAL has no argument {', '.join(unknown)}.")
        changes_prior, prior = "prior" in kwargs, kwargs.pop("prior", None)
        model = super().load(path, env, device, custom_objects, print_system_info, force_reset, **kwargs)
        if changes_prior and not same_source(model.prior, prior):
            raise ValueError("The prior is part of a saved model, and `load` cannot replace it.")
        model._impose_beta()
        return model

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []


_ARGUMENTS = [name for name in inspect.signature(EVAL.__init__).parameters if name not in ("self", "_init_setup_model")]
