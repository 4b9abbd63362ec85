"""The format version of saved models and replay buffers."""

import json
import os
import zipfile
from typing import Any

import numpy as np
from stable_baselines3.common.buffers import DictReplayBuffer, NStepReplayBuffer, ReplayBuffer
from stable_baselines3.common.save_util import open_path

from sb3_nesm.buffers import BUFFER_FORMAT, DictWindowBuffer, WindowBuffer, regroup

# ``migrations.py`` reads the earlier formats.
MODEL_FORMAT = 5


def check_version(what: str, version: int, known: int) -> None:
    """Raise a ``ValueError`` for a format that is newer than this release."""
    if version > known:
        raise ValueError(f"{what} has format {version}, and this sb3_nesm reads up to {known}: upgrade sb3_nesm.")


def check_model_file(path: Any) -> dict[str, Any]:
    """Check, before anything is unpickled, that this release can open a saved model. Return its attributes' JSON."""
    file = open_path(path, "r", suffix="zip")
    try:
        with zipfile.ZipFile(file) as archive:
            data = json.loads(archive.read("data"))
    except (zipfile.BadZipFile, KeyError) as error:
        raise ValueError(f"{path} is not a saved model, or is damaged: {error}") from error
    finally:
        if isinstance(path, str | os.PathLike):
            file.close()
    if "format_version" not in data:
        origin = data.get("policy_class", {}).get("__module__", "another algorithm")
        raise ValueError(f"{path} was not saved by EVAL: its policy comes from {origin}.")
    check_version(str(path), data["format_version"], MODEL_FORMAT)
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
