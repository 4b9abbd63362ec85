"""EVAL: eigenvector-based average-reward learning (Adamczyk, Makarenko, Tiomkin and Kulkarni, arXiv 2501.09770)."""

import inspect
import io
import pathlib
from collections.abc import Iterable
from functools import cached_property
from typing import Any, ClassVar, Self

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3 import DQN, SAC, HerReplayBuffer
from stable_baselines3.common.buffers import ReplayBuffer
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import is_wrapped
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.noise import ActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.type_aliases import GymEnv, MaybeCallback, Schedule, TrainFrequencyUnit
from stable_baselines3.common.utils import ConstantSchedule
from stable_baselines3.common.vec_env import VecEnv

from sb3_nesm.buffers import WindowBuffer
from sb3_nesm.common import migrations
from sb3_nesm.common.actions import check_action_space, choose_head
from sb3_nesm.common.files import atomic_write
from sb3_nesm.common.kernels import require_compiler
from sb3_nesm.common.saving import adopt_buffer, check_model_file
from sb3_nesm.common.spaces import Obs, check_observation_space
from sb3_nesm.eval import assembly, endings, rate, rounds, schedules
from sb3_nesm.eval.arguments import translate
from sb3_nesm.eval.endings import USUAL_DELAY
from sb3_nesm.eval.equations import loss_for, rate_correction, residual, target
from sb3_nesm.eval.ledger import note_buffer, note_stored
from sb3_nesm.eval.logged import Log
from sb3_nesm.eval.replay import Starts
from sb3_nesm.eval.rollout import CappedEpisodes, Rollout
from sb3_nesm.eval.targets import Targets
from sb3_nesm.eval.temperature import impose_beta
from sb3_nesm.eval.updates import Updates
from sb3_nesm.monitor import EndlessMonitor
from sb3_nesm.networks.factored import FactoredHead
from sb3_nesm.networks.priors import Description
from sb3_nesm.policies import CnnPolicy, EVALPolicy, MlpPolicy, MultiInputPolicy

# Q is defined up to a constant. Each round takes this share of its mean away, which keeps log u bounded.
CENTRING = 0.05
# Where episodes do not end, ``log_interval`` counts this many steps as one.
STEPS_PER_LOG = 250

_STOCK_POLICIES = {policy: name for peer in (DQN, SAC) for name, policy in peer.policy_aliases.items()}
_PASSED_TO_SB3 = set(inspect.signature(OffPolicyAlgorithm.__init__).parameters) - {"self"}
# Built when they are first used, and never saved.
_COLLABORATORS = ("sizes", "_rng", "_rollout", "_targets", "_updates")


class EVAL(OffPolicyAlgorithm):
    """
    Learns the policy with the best long-run average reward, less a KL cost of 1/β against a prior policy.

    Paper: https://arxiv.org/abs/2501.09770. The equations are put to work in :meth:`train`.
    A default of "auto" follows the sizes of the spaces, unless it says otherwise below.

    :param policy: "MlpPolicy", "CnnPolicy" or "MultiInputPolicy"
    :param env: The environment, or its id
    :param learning_rate: A number, a schedule, or "auto", which falls with the model's age
    :param buffer_size: The size of the replay buffer
    :param learning_starts: The transitions that the buffer must hold before training starts
    :param batch_size: The transitions in a gradient step
    :param tau: How far the lagged network moves at each of its updates
    :param gamma: Ignored, with a warning
    :param train_freq: The steps, or a tuple such as ``(2, "episode")``, between calls to ``train``.
        "auto" is 32, or beside a number of ``gradient_steps`` SAC's 1 for Box actions and DQN's 4 for others.
    :param gradient_steps: The gradient steps in each call. -1 takes one for each transition collected.
    :param replay_buffer_class: Another replay buffer, such as ``HerReplayBuffer``
    :param replay_buffer_kwargs: Its arguments
    :param optimize_memory_usage: Whether to store each observation once
    :param n_steps: The length of the windows along which residuals are summed
    :param target_update_interval: The timesteps between updates of the lagged network as in DQN, or for Box actions
        the gradient steps as in SAC. "auto" is each gradient step. Updates take effect between rounds.
    :param exploration_fraction: Ignored, with a warning
    :param exploration_initial_eps: Ignored, with a warning
    :param exploration_final_eps: Ignored, with a warning
    :param max_grad_norm: The norm to clip gradients to
    :param stats_window_size: The episodes that the log averages over
    :param tensorboard_log: A folder for TensorBoard
    :param policy_kwargs: Arguments of :class:`~sb3_nesm.policies.EVALPolicy`
    :param verbose: 0 is quiet, and 1 prints the log
    :param seed: Seeds everything
    :param device: "cpu", "cuda", or "auto", which keeps a small perceptron on the CPU
    :param beta: The inverse temperature, in the environment's reward units. "auto" keeps the KL cost small.
    :param risk: κ. 0 is the true optimum, 1 the eigenvector of the tilted dynamics, and below 0 is risk-averse.
    :param reset_delay: The steps of zero reward that a termination stands for, before the restart.
        "auto" steers it towards the best return per episode, and beside a numeric ``beta`` is 100.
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
    :param recency: How much more the newer steps are replayed: as their place in the buffer to this power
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

    policy: EVALPolicy
    replay_buffer: ReplayBuffer
    env: VecEnv
    _last_obs: Any
    # The arguments that SB3 does not keep, once they are checked.
    beta: Any
    risk: float
    reset_delay: Any
    reset_reward: float
    prior: Description | None
    prior_smoothing: float | None
    compile: bool
    loss: str
    behaviour_entropy: float | None
    noise_hold: int
    optimism: float
    curiosity: float
    recency: float
    ridge: float
    weight_averaging: float
    theta_step: float
    normalize_values: bool
    target_entropy: Any
    target_update_interval: Any
    max_grad_norm: float | None
    format_version: int
    #: Whether the model learned from observations that ``VecNormalize`` had normalised.
    needs_vec_normalize = False
    #: The environment's own observation space, if SB3 transposes its images for the policy.
    env_observation_space: gym.Space | None = None
    #: Whether the environments may have moved past ``_last_obs``: a step was begun and never stored.
    _step_lost = False
    #: Whether ``learn`` is running, so that a round of gradient steps can go on in the next call of ``train``.
    _learning = False

    def __init__(
        self,
        policy: str | type[EVALPolicy],
        env: GymEnv | str | None,
        learning_rate: float | Schedule | str = "auto",
        buffer_size: int = 1_000_000,
        learning_starts: int | str = "auto",
        batch_size: int | str = "auto",
        tau: float = 1.0,
        gamma: float | None = None,
        train_freq: int | tuple[int, str] | str = "auto",
        gradient_steps: int = -1,
        replay_buffer_class: type[ReplayBuffer] | None = None,
        replay_buffer_kwargs: dict[str, Any] | None = None,
        optimize_memory_usage: bool = False,
        n_steps: int | str = "auto",
        target_update_interval: int | str = "auto",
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
        reset_delay: float | str = "auto",
        reset_reward: float = 0.0,
        prior: Any = None,
        prior_smoothing: float | None = None,
        compile: bool = False,
        loss: str = "residual",
        behaviour_entropy: float | None = 0.5,
        noise_hold: int = 100,
        optimism: float = 1.5,
        curiosity: float = 1.0,
        recency: float = 2.0,
        ridge: float = 0.5,
        weight_averaging: float | str = "auto",
        theta_step: float | str = "auto",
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
        self._starts: Starts = {"obs": None, "masks": None}
        self._architecture: dict[str, Any] = {}
        self._chooses_device = device == "auto"
        if _init_setup_model:
            if env is None:
                raise ValueError("EVAL needs an environment, if only for its spaces.")
            self._setup_model()
            assembly.note_wrappers(self)
            if self.compile:
                require_compiler()

    @th.no_grad()
    def train(self, gradient_steps: int, batch_size: int | None = None) -> None:
        """
        Learn from the replay buffer. Called by itself, it trains with no environment steps.

        :param gradient_steps: The gradient steps to take. Targets are computed for a round of up to 32 at a time.
        :param batch_size: The transitions in each, if not the model's own number
        """
        state, updates = self.policy.state, self._updates
        elapsed, left = rounds.clock_in(self, gradient_steps), gradient_steps
        while left:
            if not updates.pending:
                replay = rounds.begin(self, left, elapsed / gradient_steps, batch_size or self.batch_size)
                # The lagged network's Q = (1/β) log u, and V = (1/β) log χ from ``equations.soft_value``.
                steps = self._targets.steps(replay, self.policy.lagged)
                theta, tilt = state.rate.theta / state.scale.value, self.risk * state.temperature.sharpness
                lagged = steps.evaluation
                shift = CENTRING * self.normalize_values * float(lagged.output.sum()) / replay.size

                delta = residual(steps.reward, steps.duration, theta, steps.v_next, lagged.q)
                if self.seeks_return:
                    delta = endings.soften_surprises(state, delta, replay.windows.terminated)
                correction = rate_correction(delta.ravel(), steps.duration.ravel(), tilt).item()
                delta -= rate.move_theta(self, correction, shift, replay.n_batches) * steps.duration
                updates.begin(replay, target(lagged.output, delta, steps.carry) - shift, loss_for(self.loss, self.risk))
                rounds.adapt(self, replay)
            left -= updates.take(left)
            if not updates.pending:
                rounds.end(self)

    @property
    def theta(self) -> float:
        """The learned rate, in the environment's reward per step, or per unit of ``info["duration"]``."""
        return rate.reported(self)

    @property
    def fixed_delay(self) -> float | None:
        """The reset delay, or ``None`` where it is steered."""
        if self.reset_delay != "auto":
            return self.reset_delay
        return None if self.beta == "auto" else USUAL_DELAY

    @property
    def seeks_return(self) -> bool:
        """Whether the aim is the best return per episode: the delay is steered, and episodes have terminated."""
        return self.fixed_delay is None and self.policy.state.episodes.episodic

    @property
    def holds_trials(self) -> bool:
        """Whether θ is what the deterministic policy earns in trials, since the replayed steps cannot tell."""
        factored = isinstance(self.policy.online, FactoredHead)
        return self.seeks_return or (factored and self.beta == "auto" and not self.policy.state.episodes.episodic)

    @property
    def maturity(self) -> float:
        """The model's age, in units that follow the size of its task."""
        return schedules.maturity(self.policy.state.clock, self.sizes.patience)

    @property
    def current_beta(self) -> float:
        """β now, in the environment's reward units. It moves when ``beta="auto"``."""
        return self.policy.state.beta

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
        :param action_masks: The allowed actions. They matter only after PPI, or with the factored head.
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
        log = Log(self.policy, *columns, *extras)
        log.store(self.replay_buffer, self._starts)
        note_stored(self, log.rewards, log.durations, (log.terminated.sum(), (log.done & ~log.terminated).sum()))
        self._rollout.follows = False

    def learn(
        self,
        total_timesteps: int,
        callback: MaybeCallback = None,
        log_interval: int | None = 4,
        tb_log_name: str = "EVAL",
        reset_num_timesteps: bool = True,
        progress_bar: bool = False,
    ) -> Self:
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
        self._learning = True
        try:
            while self.num_timesteps < total_timesteps and (steps := self._collect(callback, log_interval)):
                gradient_steps = self.gradient_steps if self.gradient_steps >= 0 else steps
                if gradient_steps and self._warmed_up():
                    self.train(gradient_steps, self.batch_size)
        finally:
            self._learning = False
            rounds.end(self)
            self._rollout.ledger.review()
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
        cls,
        path: str | pathlib.Path | io.BufferedIOBase,
        env: GymEnv | None = None,
        device: th.device | str = "auto",
        custom_objects: dict[str, Any] | None = None,
        print_system_info: bool = False,
        force_reset: bool = True,
        **kwargs: Any,
    ) -> Self:
        """As in SB3. Keyword arguments replace the saved ones, and are checked as the constructor's are."""
        saved = check_model_file(path, {*(custom_objects or ()), *kwargs.keys() - {"prior"}})
        kwargs = translate(kwargs)
        if unknown := [name for name in kwargs if name not in _ARGUMENTS and name not in saved]:
            raise ValueError(f"EVAL has no argument {', '.join(unknown)}.")
        changes_prior, prior = "prior" in kwargs, kwargs.pop("prior", None)
        custom_objects = migrations.unpickled_attributes(saved, custom_objects or ()) | (custom_objects or {})
        model = super().load(path, env, device, custom_objects, print_system_info, force_reset, **kwargs)
        if changes_prior and not assembly.is_prior(model, prior):
            raise ValueError("The prior is part of a saved model, and `load` cannot replace it.")
        return model

    def set_parameters(
        self, load_path_or_dict: Any, exact_match: bool = True, device: th.device | str = "auto"
    ) -> None:
        """As in SB3. See :meth:`EVALPolicy.load_state_dict`."""
        self._updates.end()
        with self.policy.optimizer.register_load_state_dict_pre_hook(migrations.unpack_optimizer):
            super().set_parameters(load_path_or_dict, exact_match, device)
        impose_beta(self)

    def save_replay_buffer(self, path: str | pathlib.Path | io.BufferedIOBase) -> None:
        """As in SB3, except that a save that fails or is killed leaves any previous file as it was."""
        with atomic_write(path, ".pkl") as file:
            super().save_replay_buffer(file)

    def load_replay_buffer(self, path: str | pathlib.Path | io.BufferedIOBase, truncate_last_traj: bool = True) -> None:
        """As in SB3. A buffer that DQN or SAC saved gives one-step targets. A failure keeps the present buffer."""
        present: Any = getattr(self, "replay_buffer", None)
        try:
            super().load_replay_buffer(path, truncate_last_traj)
            self.replay_buffer = adopt_buffer(self.replay_buffer, self)
        except BaseException:
            self.replay_buffer = present
            raise
        note_buffer(self)
        self._rollout.follows = False

    def set_random_seed(self, seed: int | None = None) -> None:
        """Seed SB3's generators, and the one that explores and samples windows."""
        super().set_random_seed(seed)
        if seed is not None and "_rng" in vars(self):
            self._rng.bit_generator.state = np.random.default_rng(np.random.randint(2**31)).bit_generator.state

    def dump_logs(self) -> None:
        """Write the log, with the reward per unit of time observed since it was last written."""
        self._rollout.ledger.record()
        rounds.record(self)
        super().dump_logs()

    @cached_property
    def sizes(self) -> schedules.Sizes:
        """The defaults for these spaces."""
        head = choose_head((self._architecture | self.policy_kwargs).get("head", "auto"), self.action_space)
        return schedules.sizes(self.observation_space, self.action_space, head)

    @cached_property
    def _rng(self) -> np.random.Generator:
        """A generator of its own, so that an evaluation between steps leaves the run as it is."""
        return np.random.default_rng(np.random.randint(2**31))

    @cached_property
    def _rollout(self) -> Rollout:
        return Rollout(self)

    @cached_property
    def _targets(self) -> Targets:
        return Targets(self)

    @cached_property
    def _updates(self) -> Updates:
        return Updates(self)

    @staticmethod
    def _wrap_env(env: GymEnv, verbose: int = 0, monitor_wrapper: bool = True) -> VecEnv:
        if isinstance(env, gym.Env):  # before SB3 trips over it
            check_observation_space(env.observation_space)
        if monitor_wrapper and isinstance(env, gym.Env) and not is_wrapped(env, Monitor):
            env = EndlessMonitor(env)
        return OffPolicyAlgorithm._wrap_env(env, verbose, monitor_wrapper)

    def _drop_collaborators(self) -> None:
        for name in _COLLABORATORS:
            vars(self).pop(name, None)

    def _setup_model(self) -> None:
        self._drop_collaborators()
        assembly.assemble(self)
        impose_beta(self)

    def _setup_lr_schedule(self) -> None:
        if self.learning_rate == "auto":
            self.lr_schedule = ConstantSchedule(schedules.FIRST_LEARNING_RATE)
        else:
            super()._setup_lr_schedule()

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
        assembly.note_wrappers(self, learning=True)
        if self._updates.policy is not self.policy:  # a user has replaced it
            self._drop_collaborators()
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
        self._rollout.begin(restarts)
        return result

    def _collect(self, callback: BaseCallback, log_interval: int | None) -> int:
        """One of SB3's rollouts: its timesteps, or 0 if a callback stopped it. It logs even without endings."""
        if log_interval and self._rollout.ledger.unlogged_steps >= log_interval * STEPS_PER_LOG * self.n_envs:
            self.dump_logs()
        until: Any = self.train_freq
        if until.unit == TrainFrequencyUnit.EPISODE:
            until = CappedEpisodes(self, until)
        rollout = self.collect_rollouts(
            self.env, callback, until, self.replay_buffer, self.action_noise, 0, log_interval
        )
        return rollout.episode_timesteps * rollout.continue_training

    def _warmed_up(self) -> bool:
        """Whether the buffer holds enough to train on."""
        buffer = self.replay_buffer
        if isinstance(buffer, HerReplayBuffer) and not buffer.ep_length.any():  # it samples only finished episodes
            return False
        return buffer.full or buffer.size() * self.n_envs >= max(self.learning_starts, 1)

    def _sample_action(
        self, learning_starts: int, action_noise: ActionNoise | None = None, n_envs: int = 1
    ) -> tuple[np.ndarray, np.ndarray]:
        return self._rollout.act(action_noise)

    def _store_transition(self, *transition: Any) -> None:
        self._rollout.store(*transition)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), *_COLLABORATORS, "_chooses_device", "_learning"]

    def _get_torch_save_params(self) -> tuple[list[str], list[str]]:
        return ["policy", "policy.optimizer"], []

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in (*_COLLABORATORS, "_learning")}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        migrations.attributes(attributes)
        vars(self).update(attributes)


_ARGUMENTS = [name for name in inspect.signature(EVAL.__init__).parameters if name not in ("self", "_init_setup_model")]
