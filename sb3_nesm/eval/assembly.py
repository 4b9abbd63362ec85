"""Building a model's policy and replay buffer from its arguments, when it is constructed or loaded."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3 import HerReplayBuffer
from stable_baselines3.common.buffers import DictReplayBuffer, ReplayBuffer
from stable_baselines3.common.noise import VectorizedActionNoise
from stable_baselines3.common.vec_env import VecTransposeImage, unwrap_vec_wrapper

from sb3_nesm.buffers import DictWindowBuffer, WindowBuffer
from sb3_nesm.common import migrations
from sb3_nesm.common.actions import check_action_space
from sb3_nesm.common.saving import MODEL_FORMAT
from sb3_nesm.common.spaces import check_observation_space
from sb3_nesm.eval.arguments import check_arguments
from sb3_nesm.networks.priors import describe, normalization
from sb3_nesm.policies import EVALPolicy

if TYPE_CHECKING:
    from sb3_nesm.eval.algorithm import EVAL

#: Under ``device="auto"``, a perceptron of up to this many weights stays on the CPU, which is quicker for it.
SMALL_NETWORK = 100_000


def assemble(model: EVAL) -> None:
    """Check a model's arguments and build its parts. SB3's own set-up cannot pass the prior on, or store odd spaces."""
    migrations.attributes(vars(model))
    model.format_version = MODEL_FORMAT
    check_action_space(model.action_space)
    check_observation_space(model.observation_space)
    check_arguments(model)
    if not issubclass(model.policy_class, EVALPolicy):
        raise ValueError(f"The policy must derive from EVALPolicy, and {model.policy_class.__name__} does not.")
    if model.prior is not None:
        model.prior = describe(model.prior, model.observation_space, model.action_space)
    if isinstance(model.action_noise, VectorizedActionNoise) and model.action_noise.n_envs != model.n_envs:
        model.action_noise = model.action_noise.base_noise
    model._convert_train_freq()
    model._setup_lr_schedule()
    model.set_random_seed(model.seed)

    given = {name: value for name, value in model.policy_kwargs.items() if name != "net_arch" or value is not None}
    arguments: Any = model._architecture | given | {"prior": model.prior, "prior_smoothing": model.prior_smoothing}
    policy = model.policy_class(model.observation_space, model.action_space, model.lr_schedule, **arguments)
    if model._chooses_device and is_small(policy):
        model.device = th.device("cpu")
    model.policy, model._architecture = policy.to(model.device), policy.architecture
    if getattr(model, "replay_buffer", None) is None:
        model.replay_buffer = _make_buffer(model)
    _ = model._rng  # drawn now, from the seed


def is_small(policy: EVALPolicy) -> bool:
    """Whether launching a GPU's kernels would take longer than this network's arithmetic on a CPU."""
    weights = sum(weight.numel() for weight in policy.online.parameters())
    return bool(policy.online.encoder.weightless and weights <= SMALL_NETWORK)


def _make_buffer(model: EVAL) -> ReplayBuffer:
    kind: Any = model.replay_buffer_class
    if kind in (None, ReplayBuffer, DictReplayBuffer):
        kind = DictWindowBuffer if isinstance(model.observation_space, spaces.Dict) else WindowBuffer
    arguments = {"device": model.device, "n_envs": model.n_envs, "optimize_memory_usage": model.optimize_memory_usage}
    if issubclass(kind, HerReplayBuffer):
        assert model.env is not None, "You must pass an environment when using `HerReplayBuffer`"  # as SB3 does
        arguments["env"] = model.env
    stored = model.policy.online.encoder.space, model.policy.actions.stored_space
    return kind(model.buffer_size, *stored, **arguments, **model.replay_buffer_kwargs)


def note_wrappers(model: EVAL, learning: bool = False) -> None:
    """Remember what lies between the environment and the policy, for a model that is later loaded without it."""
    how = normalization(model._vec_normalize_env)
    model.needs_vec_normalize = bool(how)
    transposer = unwrap_vec_wrapper(model.env, VecTransposeImage)
    model.env_observation_space = None if transposer is None else transposer.venv.observation_space
    if model.prior is None:
        return
    if "trained_on" in model.prior:
        model.prior["given"] = how
    if learning and how and model.prior["kind"] == "function":
        raise ValueError(
            "The prior function would be given VecNormalize's drifting observations, and not the environment's. "
            "Pass norm_obs=False: EVAL normalises observations itself."
        )


def is_prior(model: EVAL, prior: Any) -> bool:
    """Whether ``prior`` is known to be the model's, as when the zoo passes a YAML's vector again."""
    if model.prior is None or not isinstance(prior, list | tuple | np.ndarray):
        return model.prior is prior
    return model.prior == describe(prior, model.observation_space, model.action_space)
