"""Reading and checking EVAL's arguments, at construction and at load alike."""

import math
import numbers
import warnings
from typing import Any

from gymnasium import spaces
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from torch import nn

from sb3_nesm.buffers import WindowBuffer
from sb3_nesm.common.actions import is_continuous
from sb3_nesm.common.checks import POSITIVE, check_number
from sb3_nesm.common.spaces import plain_space
from sb3_nesm.eval.schedules import ROUND_STEPS

#: The method as published, as arguments of ``EVAL``. Only the handling of termination is ours.
PAPER: dict[str, Any] = {
    "loss": "u",
    "risk": 1.0,
    "beta": 2.0,
    "learning_rate": 1e-3,
    "n_steps": 1,
    "theta_step": 1.0,
    "behaviour_entropy": None,
    "noise_hold": 1,
    "optimism": 0.0,
    "curiosity": 0.0,
    "recency": 0.0,
    "ridge": 0.0,
    "weight_averaging": 0.0,
    "normalize_values": False,
    "policy_kwargs": {"layer_norm": False, "dueling": False, "normalize_observations": False},
}

_EXPLORES = "EVAL explores with a softer copy of its policy, under noise that persists"
_IGNORED = {
    "gamma": "EVAL maximises the average reward, which has no discount",
    **dict.fromkeys(("exploration_fraction", "exploration_initial_eps", "exploration_final_eps"), _EXPLORES),
    **dict.fromkeys(("use_sde", "sde_sample_freq", "use_sde_at_warmup"), _EXPLORES),
}
_IGNORED_POLICY_KWARGS = {
    **dict.fromkeys(("use_sde", "log_std_init", "use_expln", "clip_mean"), _EXPLORES),
    "share_features_extractor": "the actor always reads the critic's features",
}

_AUTO, _WHOLE = {"others": ("auto",)}, {"whole": True}
#: For each argument that is a number, the rest of the arguments of ``check_number``.
_RANGES: dict[str, dict[str, Any]] = {
    "beta": {"low": POSITIVE, **_AUTO},
    "risk": {},
    "reset_delay": {"low": 0, **_AUTO},
    "reset_reward": {},
    "target_entropy": _AUTO,
    **{name: {"low": 0, "high": 1, "others": (None,)} for name in ("prior_smoothing", "behaviour_entropy")},
    **{name: {"low": 0} for name in ("optimism", "curiosity", "ridge", "recency")},
    "weight_averaging": {"low": 0, "high": 1, **_AUTO},
    "theta_step": {"low": POSITIVE, "high": 1, **_AUTO},
    "tau": {"low": 0, "high": 1},
    "max_grad_norm": {"low": POSITIVE, "others": (None, math.inf)},
    "learning_rate": {"low": 0, **_AUTO},
    "learning_starts": {"low": 0, **_WHOLE, **_AUTO},
    "gradient_steps": {"low": -1, **_WHOLE},
    **{name: {"low": 1, **_WHOLE} for name in ("buffer_size", "noise_hold")},
    **{name: {"low": 1, **_WHOLE, **_AUTO} for name in ("batch_size", "n_steps", "target_update_interval")},
}
_CHOICES = {"loss": ("residual", "u"), "compile": (False, True), "normalize_values": (False, True)}


def translate(arguments: dict[str, Any]) -> dict[str, Any]:
    """Turn SAC's ``ent_coef`` into ``beta``, and drop what has no meaning here, with one warning."""
    arguments = dict(arguments)
    dropped = {name: why for name, why in _IGNORED.items() if arguments.pop(name, None) not in (None, False)}
    if policy_kwargs := arguments.get("policy_kwargs"):
        _check_policy_kwargs(policy_kwargs)
        dropped |= {name: why for name, why in _IGNORED_POLICY_KWARGS.items() if name in policy_kwargs}
        arguments["policy_kwargs"] = {k: v for k, v in policy_kwargs.items() if k not in _IGNORED_POLICY_KWARGS}
    if dropped:
        reasons = {why: ", ".join(name for name in dropped if dropped[name] == why) for why in dropped.values()}
        warnings.warn(" ".join(f"Ignoring {names}: {why}." for why, names in reasons.items()), stacklevel=3)

    ent_coef = arguments.pop("ent_coef", "auto")
    if not str(ent_coef).startswith("auto"):
        if arguments.get("beta", "auto") != "auto":
            raise ValueError("Give `beta` or `ent_coef`, not both: `ent_coef` is 1/β.")
        ent_coef = check_number("ent_coef", ent_coef, 0, others=("auto",))
        arguments["beta"] = 1 / ent_coef if ent_coef else "auto"
    return arguments


def _check_policy_kwargs(kwargs: Any) -> None:
    if not isinstance(kwargs, dict):
        raise ValueError(f"`policy_kwargs` must be a dict, not {kwargs!r}.")
    arch = kwargs.get("net_arch") or []
    for widths in (arch.get("pi"), arch.get("qf")) if isinstance(arch, dict) else (arch,):
        if not isinstance(widths, list | tuple) or not all(
            isinstance(w, numbers.Integral) and int(w) > 0 for w in widths
        ):
            raise ValueError(f"`net_arch` must be a list of widths, or dict(pi=[...], qf=[...]), not {arch!r}.")
    if isinstance(kwargs.get("activation_fn"), str | nn.Module):
        raise ValueError(f"`activation_fn` must be a class, such as nn.ReLU, not {kwargs['activation_fn']!r}.")
    if kwargs.get("local", True) not in (False, True):
        raise ValueError(f"`local` must be True or False, not {kwargs['local']!r}.")
    check_number("n_critics", kwargs.get("n_critics", 1), 1, whole=True)


def _train_freq(model: Any) -> Any:
    given = model.train_freq
    if isinstance(given, tuple | list) and len(given) == 2:
        if isinstance(given[0], bool) or not isinstance(given[0], numbers.Real):
            raise ValueError(f"The frequency of `train_freq` must be an integer and not {given[0]!r}.")
        return check_number("train_freq", given[0], 1, whole=True), given[1]
    if check_number("train_freq", given, 1, whole=True, others=("auto",)) != "auto":
        return int(given)
    if model.gradient_steps < 0:
        return ROUND_STEPS
    # A number of gradient steps was chosen for SAC's default frequency, or for DQN's.
    return 1 if isinstance(model.action_space, spaces.Box) else 4


def check_arguments(model: Any) -> None:
    """Raise a ``ValueError`` that names the first bad argument, and work out those that follow the spaces."""
    for name, rule in _RANGES.items():
        if not (name == "learning_rate" and callable(model.learning_rate)):
            setattr(model, name, check_number(name, getattr(model, name), **rule))
    for name, choices in _CHOICES.items():
        if getattr(model, name) not in choices:
            raise ValueError(f"`{name}` must be one of {choices}, not {getattr(model, name)!r}.")
    for name in "batch_size", "learning_starts", "n_steps", "weight_averaging", "theta_step":
        if getattr(model, name) == "auto":
            setattr(model, name, getattr(model.sizes, name))
    model.train_freq = _train_freq(model)

    if model.beta == "auto" and (model.risk or not model.normalize_values):
        cause = "a `risk` other than 0" if model.risk else "normalize_values=False"
        raise ValueError(f"With {cause}, `beta` must be a number, in the reward's own units.")
    if model.loss == "u" and model.risk != 1:
        raise ValueError('loss="u" fits the eigenvector itself, so it needs risk=1.')
    buffer_class = model.replay_buffer_class
    if buffer_class is not None and not (isinstance(buffer_class, type) and issubclass(buffer_class, ReplayBuffer)):
        raise ValueError(f"`replay_buffer_class` must derive from SB3's ReplayBuffer, not be {buffer_class!r}.")
    if buffer_class is not None and issubclass(buffer_class, NStepReplayBuffer):
        raise ValueError("NStepReplayBuffer sums discounted rewards, which biases θ. Pass `n_steps` instead.")
    if model.optimize_memory_usage and isinstance(model.observation_space, spaces.Dict):
        raise ValueError("`optimize_memory_usage` does not support Dict observations, here as in SB3.")
    foreign = buffer_class not in (None, ReplayBuffer, DictReplayBuffer) and not issubclass(buffer_class, WindowBuffer)
    if foreign and plain_space(model.observation_space) is not model.observation_space:
        raise ValueError(f"This `replay_buffer_class` cannot hold the observation space {model.observation_space}.")
    if is_continuous(model.action_space) and model.prior_smoothing == 0:
        raise ValueError("With Box actions `prior_smoothing` is the prior's variance, and must be above 0.")
    if model.action_noise is not None and not isinstance(model.action_space, spaces.Box):
        raise ValueError("`action_noise` needs Box actions.")
