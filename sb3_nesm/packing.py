"""State dicts that hold many small tensors as one vector, since each costs as much to save and load as a large one."""

from typing import Any

import torch as th
from torch import nn

_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")


def pack_module(module: nn.Module) -> None:
    """From now on the module's single-precision tensors are one entry of a state dict. Separate entries still load."""
    module.register_state_dict_post_hook(_pack_module)
    module.register_load_state_dict_pre_hook(_unpack_module)


def pack_optimizer(optimizer: th.optim.Optimizer) -> None:
    """The same for Adam's state."""
    optimizer.register_state_dict_post_hook(_pack_adam)
    optimizer.register_load_state_dict_pre_hook(_unpack_adam)


def _float_entries(module: nn.Module, prefix: str) -> dict[str, th.Tensor]:
    """The parameters and then the buffers that are saved. One that has several names goes by the first."""
    parts = [(f"{prefix}{path}." if path else prefix, part) for path, part in module.named_modules()]
    entries: dict[int, tuple[str, th.Tensor]] = {}
    for kind in ("_parameters", "_buffers"):
        for path, part in parts:
            for name, tensor in getattr(part, kind).items():
                if tensor is not None and tensor.dtype == th.float32 and name not in part._non_persistent_buffers_set:
                    entries.setdefault(id(tensor), (path + name, tensor))
    return dict(entries.values())


def _pack_module(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    state[prefix + "packed"] = th.cat([state.pop(name).ravel() for name in _float_entries(module, prefix)])
    notes = getattr(state, "_metadata", {})  # one for each submodule, and torch assumes this one where there is none
    for path in [path for path, note in notes.items() if note == {"version": 1}]:
        del notes[path]


def _unpack_module(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    if prefix + "packed" in state:
        entries = _float_entries(module, prefix)
        pieces = state.pop(prefix + "packed").split([tensor.numel() for tensor in entries.values()])
        state.update({name: piece.view_as(entries[name]) for name, piece in zip(entries, pieces, strict=True)})


def _weights(optimizer: th.optim.Optimizer) -> list[th.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _pack_adam(optimizer: th.optim.Optimizer, saved: dict[str, Any]) -> None:
    states = [saved["state"].get(i, {}) for i in range(len(_weights(optimizer)))]
    if all(tuple(state) == _ADAM_STATE and state["step"].device == state["exp_avg"].device for state in states):
        saved["state"], saved["packed"] = {}, th.cat([tensor.ravel() for state in states for tensor in state.values()])


def _unpack_adam(optimizer: th.optim.Optimizer, saved: dict[str, Any]) -> None:
    if "packed" in saved:
        shapes = [shape for weight in _weights(optimizer) for shape in (th.Size(), weight.shape, weight.shape)]
        pieces = saved.pop("packed").split([shape.numel() for shape in shapes])
        tensors = (piece.view(shape).clone() for piece, shape in zip(pieces, shapes, strict=True))
        saved["state"] = {i: dict(zip(_ADAM_STATE, tensors, strict=False)) for i in range(len(shapes) // 3)}
