"""Reading and checking EVAL's arguments, at construction and at load alike."""

import math
import numbers
import warnings
from typing import Any

import numpy as np
from gymnasium import spaces
from stable_baselines3.common.buffers import NStepReplayBuffer, ReplayBuffer
from torch import nn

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
    "damping": 0.0,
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

_POSITIVE = math.ulp(0.0)
#: For each argument: its type, its least and greatest value, and the other values that it may take.
_RANGES: dict[str, tuple[type, float, float, tuple[Any, ...]]] = {
    "beta": (numbers.Real, _POSITIVE, math.inf, ("auto",)),
    "risk": (numbers.Real, -math.inf, math.inf, ()),
    "reset_delay": (numbers.Real, 0, math.inf, ()),
    "reset_reward": (numbers.Real, -math.inf, math.inf, ()),
    "prior_smoothing": (numbers.Real, 0, 1, (None,)),
    "behaviour_entropy": (numbers.Real, 0, 1, (None,)),
    "target_entropy": (numbers.Real, -math.inf, math.inf, ("auto",)),
    "optimism": (numbers.Real, 0, math.inf, ()),
    "curiosity": (numbers.Real, 0, math.inf, ()),
    "ridge": (numbers.Real, 0, math.inf, ()),
    "damping": (numbers.Real, 0, 1, ()),
    "weight_averaging": (numbers.Real, 0, 1, ()),
    "theta_step": (numbers.Real, _POSITIVE, 1, ()),
    "tau": (numbers.Real, _POSITIVE, 1, ()),
    "max_grad_norm": (numbers.Real, _POSITIVE, math.inf, (None, math.inf)),
    "learning_rate": (numbers.Real, 0, math.inf, ("auto",)),
    "learning_starts": (numbers.Integral, 0, math.inf, ()),
    "gradient_steps": (numbers.Integral, -1, math.inf, ()),
    **dict.fromkeys(
        ("buffer_size", "batch_size", "n_steps", "target_update_interval", "noise_hold"),
        (numbers.Integral, 1, math.inf, ()),
    ),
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
        ent_coef = _number("ent_coef", ent_coef, numbers.Real, 0, math.inf, ("auto",))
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
    _number("n_critics", kwargs.get("n_critics", 1), numbers.Integral, 1, math.inf, ())


def _number(name: str, value: Any, kind: type, low: float, high: float, others: tuple[Any, ...]) -> Any:
    if isinstance(value, str | float | None) and value in others:
        return value
    real = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
    if real and low <= value <= high and (kind is numbers.Real or value == int(value)):
        return float(value) if kind is numbers.Real else int(value)
    limits = [] if low == -math.inf else ["above 0" if low == _POSITIVE else f"at least {low}"]
    limits += [] if high == math.inf else [f"at most {high}"]
    wanted = f"{'a finite number' if kind is numbers.Real else 'a whole number'} {' and '.join(limits)}".strip()
    raise ValueError(f"`{name}` must be {', or '.join([wanted, *map(repr, others)])}, not {value!r}.")


def check_arguments(model: Any) -> None:
    """Raise a ``ValueError`` that names the first bad argument. Whole floats such as 1e5 become integers."""
    for name, rule in _RANGES.items():
        if not (name == "learning_rate" and callable(model.learning_rate)):
            setattr(model, name, _number(name, getattr(model, name), *rule))
    for name, choices in _CHOICES.items():
        if getattr(model, name) not in choices:
            raise ValueError(f"`{name}` must be one of {choices}, not {getattr(model, name)!r}.")
    if isinstance(model.train_freq, list):
        model.train_freq = tuple(model.train_freq)
    frequency = model.train_freq[0] if isinstance(model.train_freq, tuple) else model.train_freq
    _number("train_freq", frequency, numbers.Integral, 1, math.inf, ())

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
    if isinstance(model.action_space, spaces.Box):
        if model.prior_smoothing == 0:
            raise ValueError("With Box actions `prior_smoothing` is the prior's variance, and must be above 0.")
    elif model.action_noise is not None:
        raise ValueError("`action_noise` needs Box actions.")


def check_action_space(space: spaces.Space) -> None:
    """Raise a ``ValueError`` unless EVAL can act in this space."""
    if not isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary | spaces.Box):
        raise ValueError(f"EVAL's action space must be Discrete, MultiDiscrete, MultiBinary or Box, not {space}.")
    if not isinstance(space, spaces.Box):
        return
    width = space.high.astype(np.float64) / 2 - space.low.astype(np.float64) / 2  # the largest floats stand for ±∞ too
    if not (space.is_bounded() and ((width > 0) & (width < np.finfo(np.float32).max / 2)).all()):
        raise ValueError(
            f"EVAL needs a bounded action box with low < high, for a uniform prior, but the action space is {space}."
        )
