"""The format version of saved models and replay buffers."""

import json
import os
import zipfile
from collections.abc import Container
from typing import Any

from stable_baselines3.common.buffers import NStepReplayBuffer
from stable_baselines3.common.save_util import open_path

from sb3_nesm.buffers import BUFFER_FORMAT

# Format 2 packs Adam's state and the online normalisers, which format 1 holds tensor by tensor.
MODEL_FORMAT = 2


def _check_version(what: str, version: int, known: int) -> None:
    if version > known:
        raise ValueError(f"{what} has format {version}, and this sb3_nesm reads up to {known}: upgrade sb3_nesm.")


def check_model_file(path: Any) -> Container[str]:
    """Check, before anything is unpickled, that this release can open a saved model. Return its attributes' names."""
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
    _check_version(str(path), data["format_version"], MODEL_FORMAT)
    return data  # type: ignore[no-any-return]


def check_buffer(buffer: Any, model: Any) -> None:
    """Check that a loaded replay buffer suits a model."""
    _check_version("The replay buffer", getattr(buffer, "format_version", 0), BUFFER_FORMAT)
    if isinstance(buffer, NStepReplayBuffer):
        raise ValueError("An NStepReplayBuffer sums discounted rewards, which would bias θ.")
    for name in ("observation_space", "action_space", "n_envs"):
        if getattr(buffer, name) != getattr(model, name):
            raise ValueError(
                f"The buffer's {name} is {getattr(buffer, name)}, but the model's is {getattr(model, name)}. "
                "Resume with the environments that filled the buffer, or without the buffer."
            )
