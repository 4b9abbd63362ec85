"""
Reading earlier model formats. 1 and 2 pickled our own classes, packed weights, and saved scalars by position.
3 had no local network in a factored head, and 4 did not normalise it. Both took grids and sparse inputs plainly.

Each function returns what is already in the present format as it is.
"""

import base64
import io
import pickle
from collections.abc import Iterator
from pickle import load
from typing import Any

import torch as th
from gymnasium import spaces
from torch import nn

from sb3_nesm.common.actions import FACTORED_HEADS
from sb3_nesm.networks.priors import Description, pickled

__all__ = ["Unpickler", "load"]  # so that torch can take this module for ``pickle``

# Modules, of which ``networks`` is now a package that holds no names itself.
_GONE = (
    "actions adaptation arguments collector compilation equations estimates exploration guards head_start heads.base "
    "heads.box heads.discrete learner networks observations packing priors replay targets updates"
)
_SCALARS = (
    "rate.theta rate.measured scale.value temperature.sharpness temperature.behaviour_sharpness scale.mean "
    "scale.variance scale.duration fit.loss temperature.entropy episodes.terminations clock.age clock.updates "
    "clock.lagged_age fit.curious ppi.swaps ppi.due ppi.steps_since_due ppi.sharpness ppi.floor"
)


class Remains:
    """The attributes of an object whose class is gone."""

    name = ""

    def __init__(self, *arguments: Any):
        pass

    def __getattr__(self, name: str) -> Any:  # a pickled bound method is looked up by name
        if name.startswith("__") or not name.startswith("_") or name in ("_parameters", "_buffers", "_modules"):
            raise AttributeError(name)
        return None


class Unpickler(pickle.Unpickler):
    """Gives :class:`Remains` for the names that formats 1 and 2 pickled and that are gone."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "sb3_nesm.algorithm":
            module = "sb3_nesm.eval.algorithm"
        if module in [f"sb3_nesm.{gone}" for gone in _GONE.split()]:
            return type("Remains", (Remains,), {"name": name})
        return super().find_class(module, name)


def _loads(data: bytes) -> Any:
    return Unpickler(io.BytesIO(data)).load()


def _architecture(action_space: spaces.Space) -> dict[str, Any]:
    box = {"head": "gaussian", "net_arch": {"pi": [64, 64], "qf": [128, 128]}, "n_critics": 1, "residual": False}
    return _without_later_parts(box if isinstance(action_space, spaces.Box) else {"head": "joint"})


def _without_later_parts(arguments: dict[str, Any]) -> dict[str, Any]:
    """A policy's arguments name each part that its format knew of, so it lacks the others."""
    local = {"local": False, "local_norm": False} if arguments.get("head") in FACTORED_HEADS else {}
    return {"grid_counts": False, "pool_sparse": False} | local | arguments


def _prior(source: Any) -> Description | None:
    if not isinstance(source, Remains):
        return source
    parts = vars(source)
    if source.name == "VectorSource":
        return {"kind": "vector", "probabilities": parts["_buffers"]["probabilities"].tolist()}
    if source.name == "FunctionSource":
        return pickled("function", _loads(parts["function"]))
    return pickled("policy" if source.name == "PolicySource" else "module", parts["_modules"]["module"])


def unpickled_attributes(saved: dict[str, Any], skipped: Any) -> dict[str, Any]:
    """Those of a model file's attributes that SB3 could not unpickle, given their JSON."""
    if saved["format_version"] >= 3:
        return {}
    entries = {name: entry for name, entry in saved.items() if isinstance(entry, dict) and name not in skipped}
    pickles = {name: base64.b64decode(entry.get(":serialized:", "")) for name, entry in entries.items()}
    return {name: _loads(data) for name, data in pickles.items() if b"sb3_nesm" in data}


def attributes(model: dict[str, Any]) -> None:
    """Bring a model's attributes up to date, in place."""
    if model.get("format_version") in (3, 4):
        model["_architecture"] = _without_later_parts(model["_architecture"])
    if model.get("format_version", 3) >= 3:
        return
    starts = model["_starts"]
    model["_starts"] = {name: vars(starts)[name] for name in ("obs", "masks")}
    model["prior"], model["_architecture"] = _prior(model["prior"]), _architecture(model["action_space"])
    model["format_version"] = 3
    for name in "damping", "_explorer", "_updater", "_evaluate", "_rng":
        model.pop(name, None)


def policy_arguments(arguments: dict[str, Any], weights: dict[str, Any]) -> dict[str, Any]:
    """The arguments that build the policy whose weights these are."""
    if "_extra_state" not in weights:
        return _without_later_parts(arguments)
    given = {name: value for name, value in arguments.items() if name != "net_arch" or value is not None}
    return _architecture(arguments["action_space"]) | given | {"prior": _prior(arguments["prior"])}


def _saved_tensors(parts: dict[str, Any], prefix: str) -> Iterator[tuple[str, th.Tensor]]:
    for name, tensor in (parts["_parameters"] | parts["_buffers"]).items():
        if tensor is not None and name not in parts["_non_persistent_buffers_set"]:
            yield prefix + name, tensor.detach()
    for name, child in parts["_modules"].items():
        if child is not None and prefix + name != "prior":
            yield from _saved_tensors(vars(child), f"{prefix}{name}.")


def pickled_policy(saved: dict[str, Any]) -> dict[str, Any]:
    """A pickled policy's settings and weights."""
    if "format" in saved:
        return saved | {"arguments": _without_later_parts(saved["arguments"])}
    tensors = dict(_saved_tensors(saved, ""))
    tensors["_extra_state"] = th.tensor(list(vars(saved["estimates"]).values()), dtype=th.float64)
    arguments = policy_arguments(saved["_arguments"], tensors)
    return {"format": 3, "arguments": arguments, "weights": tensors, "optimizer": None}


def _unpack(module: nn.Module, packed: th.Tensor, prefix: str) -> dict[str, th.Tensor]:
    saved, named = module.state_dict(), (*module.named_parameters(), *module.named_buffers())
    shapes = {name: tensor.shape for name, tensor in named if tensor.dtype == th.float32 and name in saved}
    pieces = packed.split([shape.numel() for shape in shapes.values()])
    return {prefix + name: piece.view(shape) for (name, shape), piece in zip(shapes.items(), pieces, strict=True)}


def weights(policy: nn.Module, state_dict: dict[str, Any]) -> dict[str, Any]:
    """A policy's state dict."""
    if "_extra_state" not in state_dict:
        # An earlier model's weights, given to a new one that pools sparse inputs, count every input as dense.
        for name, activity in policy.named_buffers():
            if name.endswith(".activity") and name.removesuffix("activity") + "gain" in state_dict:
                state_dict = {name: th.ones_like(activity)} | state_dict
        return state_dict
    new = {name: tensor for name, tensor in state_dict.items() if not name.startswith("prior.")}
    for name in sorted((name for name in new if name.endswith(".packed")), key=len):
        new |= _unpack(policy.get_submodule(name.removesuffix(".packed")), new.pop(name), name.removesuffix("packed"))
    scalars = dict(zip(_SCALARS.split(), new.pop("_extra_state").tolist(), strict=True))
    # The age at the first termination was kept in place of a count.
    scalars["episodes.terminations"] = scalars["episodes.endings"] = 2.0 * bool(scalars["episodes.terminations"])
    scalars["clock.experience"] = scalars["clock.trained_at"] = scalars["clock.age"]
    scalars["clock.lagged_updates"] = scalars["clock.updates"]
    scalars["scale.recent_mean"], scalars["scale.recent_variance"] = scalars["scale.mean"], scalars["scale.variance"]
    return new | {f"state.{name}": th.tensor(value, dtype=th.float64) for name, value in scalars.items()}


def unpack_optimizer(optimizer: th.optim.Optimizer, saved: dict[str, Any]) -> None:
    """A hook for loading Adam's state, which format 2 packed into one vector."""
    if "packed" in saved:
        trained = [weight for group in optimizer.param_groups for weight in group["params"]]
        shapes = [shape for weight in trained for shape in (th.Size(), weight.shape, weight.shape)]
        pieces = saved.pop("packed").split([shape.numel() for shape in shapes])
        tensors = (piece.view(shape).clone() for piece, shape in zip(pieces, shapes, strict=True))
        names = "step", "exp_avg", "exp_avg_sq"
        saved["state"] = {i: dict(zip(names, tensors, strict=False)) for i in range(len(trained))}
