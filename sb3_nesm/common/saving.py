"""The format version of saved models and replay buffers."""

import base64
import json
import os
import pickletools
import re
import sys
import zipfile
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.save_util import open_path

from sb3_nesm.buffers import BUFFER_FORMAT, DictWindowBuffer, WindowBuffer, regroup

# ``migrations.py`` reads the earlier formats.
MODEL_FORMAT = 5
# Functions of ours that earlier releases saved as bytecode, and that are never called.
_OUR_OLD_FUNCTIONS = re.compile(r"(describe|\w+Explorer\.__init__)\.<locals>\.<lambda>")


def check_version(what: str, version: int, known: int) -> None:
    """Raise a ``ValueError`` for a format that is newer than this release."""
    if version > known:
        raise ValueError(f"{what} has format {version}, and this sb3_nesm reads up to {known}: upgrade sb3_nesm.")


def _strings(pickled: bytes) -> Iterator[str]:
    """Those in a pickle, and in the pickles that a prior keeps within it."""
    for _, argument, _ in pickletools.genops(pickled):
        if isinstance(argument, str) and argument.startswith("gAWV"):
            argument = base64.b64decode(argument)
        if isinstance(argument, str):
            yield argument
        elif isinstance(argument, bytes) and argument.startswith(b"\x80\x05\x95"):
            yield from _strings(argument)


def _holds_bytecode(entry: Any) -> bool:
    """Whether a saved attribute holds a lambda, or a function or class that was defined in a script or a function."""
    if not isinstance(entry, dict) or not (text := entry.get(":serialized:") or entry.get("pickled")):
        return False
    strings = set(_strings(base64.b64decode(text)))
    origins = [each for each in strings if each == "__main__" or ".<locals>." in each]
    return "CodeType" in strings and not (origins and all(map(_OUR_OLD_FUNCTIONS.fullmatch, origins)))


def check_model_file(path: Any, replaced: Collection[str]) -> dict[str, Any]:
    """
    Check, before anything is unpickled, that a saved model can be opened here. Return its attributes' JSON.

    :param path: The file
    :param replaced: The attributes that will not be taken from it
    """
    file = open_path(path, "r", suffix="zip")
    try:
        with zipfile.ZipFile(file) as archive:
            data = json.loads(archive.read("data"))
            system = archive.read("system_info.txt").decode() if "system_info.txt" in archive.namelist() else ""
    except (zipfile.BadZipFile, KeyError) as error:
        raise ValueError(f"{path} is not a saved model, or is damaged: {error}") from error
    finally:
        if isinstance(path, str | os.PathLike):
            file.close()
    if "format_version" not in data:
        origin = data.get("policy_class", {}).get("__module__", "another algorithm")
        raise ValueError(f"{path} was not saved by EVAL: its policy comes from {origin}.")
    check_version(str(path), data["format_version"], MODEL_FORMAT)
    python = re.search(r"Python: (\d+\.\d+)", system)
    if python and python[1] != "{}.{}".format(*sys.version_info):  # whose bytecode would crash this interpreter
        if names := [name for name in data if name not in (*replaced, "lr_schedule") and _holds_bytecode(data[name])]:
            again = ", ".join(f'"{name}": ...' for name in names)
            raise ValueError(
                f"{path} holds code of yours that only Python {python[1]} can run. "
                f"Pass the same code again, with load(..., custom_objects={{{again}}})."
            )
    return data


def adopt_buffer(buffer: Any, model: Any) -> ReplayBuffer:
    """Check that a loaded replay buffer suits a model, and lay it out for the model's number of environments."""
    check_version("The replay buffer", getattr(buffer, "format_version", 0), BUFFER_FORMAT)
    if isinstance(buffer, NStepReplayBuffer):
        raise ValueError("An NStepReplayBuffer sums discounted rewards, which would bias θ.")
    wanted = {"observation_space": model.policy.online.encoder.space, "action_space": model.policy.actions.stored_space}
    if model.policy.squash_output and buffer.action_space == model.action_space != wanted["action_space"]:
        buffer.action_space, buffer.actions = wanted["action_space"], buffer.actions.astype(np.float32)
    for name, space in wanted.items():
        if getattr(buffer, name) != space:
            raise ValueError(f"The buffer's {name} is {getattr(buffer, name)}, but the model stores {space}.")
    if buffer.n_envs == model.n_envs:
        return buffer
    if type(buffer) not in (WindowBuffer, DictWindowBuffer, ReplayBuffer, DictReplayBuffer):
        raise ValueError(
            f"This {type(buffer).__name__} was filled by {buffer.n_envs} environment(s), and the model has "
            f"{model.n_envs}. Resume with as many as filled it, or without the buffer."
        )
    return regroup(buffer, model.n_envs)
