"""Find an algorithm's hyperparameters for a task, and check them before anything trains."""

import ast
import difflib
import importlib
import re
import runpy
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import rl_zoo3
from rl_zoo3.exp_manager import ExperimentManager

import sb3_nesm
from sb3_nesm.zoo.algos import OUR_ALGOS, constructor_parameters
from sb3_nesm.zoo.errors import InputError
from sb3_nesm.zoo.yaml_file import read_yaml

# The keys that the zoo consumes itself, with the type of those that are numbers.
_ZOO_KEYS: dict[str, Any] = {"n_timesteps": int, "n_envs": int, "frame_stack": int | None, "noise_std": float}
_ZOO_KEYS |= dict.fromkeys(
    ["normalize", "env_wrapper", "vec_env_wrapper", "env_kwargs", "monitor_kwargs", "callback", "noise_type"]
)
_PYTHON_KEYS = ("policy_kwargs", "replay_buffer_class", "replay_buffer_kwargs", "monitor_kwargs", "normalize")
_SCHEDULE_KEYS = ("learning_rate", "clip_range", "clip_range_vf", "delta_std")


def default_file(algo: str) -> str:
    """The YAML that ships for an algorithm.

    :param algo: the zoo's name for it
    """
    package = Path((sb3_nesm if algo in OUR_ALGOS else rl_zoo3).__file__ or "").parent
    # A wheel has the folder inside the package, and a checkout beside it.
    root = package if (package / "hyperparams").is_dir() else package.parent
    return str(root / "hyperparams" / f"{algo}.yml")


def read_entry(
    algo: str, env_id: str, source: str | None = None, overrides: dict[str, Any] | None = None, default: bool = False
) -> dict[str, Any]:
    """An algorithm's checked hyperparameters for a task.

    The entry is the task's own, else the ``-v4`` one of a ``-v5`` MuJoCo task, else ``atari`` for an Atari game,
    else ``default``.

    :param algo: the zoo's name for the algorithm
    :param env_id: a registered environment
    :param source: a YAML file, a Python file or a module, as for ``--conf-file``; by default the shipped YAML
    :param overrides: values that replace the entry's
    :param default: whether to pass over the task's own entry
    """
    source = source or default_file(algo)
    entries, lines = _read_source(source)

    def place(*keys: str) -> str:
        return f"{source}, line {lines[keys]}" if keys in lines else source

    for heading, content in entries.items():
        # A key that lost its indentation would otherwise be dropped in silence.
        if lines and ((heading == env_id and not isinstance(content, dict)) or heading in _types(algo)):
            raise InputError(f"{place(heading)}: expected an environment's id with its settings indented below it")

    own = [env_id]
    if "mujoco" in ExperimentManager.entry_point(env_id):
        own.append(env_id.replace("-v5", "-v4"))
    names = [*([] if default else own), *(["atari"] if ExperimentManager.is_atari(env_id) else []), "default"]
    name = next((name for name in names if isinstance(entries.get(name), dict)), None)
    if name is None:
        raise InputError(f"{source} has no entry named {' or '.join(names)}")

    entry = {key: _checked(algo, key, value, place(name, key)) for key, value in entries[name].items()}
    entry |= {key: _checked(algo, key, value, "On the command line") for key, value in (overrides or {}).items()}
    if "policy" not in entry:
        raise InputError(f"{place(name)}: {name} names no policy. Add one, such as policy: MlpPolicy")
    if algo == "eval_ppi" and "PPICallback" not in str(entry.get("callback")):
        others = entry.get("callback") or []
        entry["callback"] = [*(others if isinstance(others, list) else [others]), "sb3_nesm.PPICallback"]
    return entry


def _read_source(source: str) -> tuple[dict[str, Any], dict[tuple[str, ...], int]]:
    lines: dict[tuple[str, ...], int] = {}
    try:
        if source.lower().endswith((".yml", ".yaml")):
            entries, lines = read_yaml(source)
        elif source.endswith(".py"):
            entries = runpy.run_path(source).get("hyperparams")
        else:
            entries = getattr(importlib.import_module(source), "hyperparams", None)
    except (OSError, ImportError) as error:
        raise InputError(f"Cannot read hyperparameters from {source}: {error}") from error
    if not isinstance(entries, dict):
        raise InputError(f"{source} must map each environment's id, or 'default', to its hyperparameters")
    return entries, lines


def _types(algo: str) -> dict[str, Any]:
    """Every key that an entry may hold, with its annotation."""
    return {name: p.annotation for name, p in constructor_parameters(rl_zoo3.ALGOS[algo]).items()} | _ZOO_KEYS


def _checked(algo: str, key: str, value: Any, place: str) -> Any:
    """Return the value as the constructor needs it, or say where and why it cannot be."""
    types = _types(algo)
    if key not in types:
        hint = "".join(f" Did you mean {match}?" for match in difflib.get_close_matches(str(key), types, n=1))
        raise InputError(f"{place}: {algo} has no hyperparameter {key!r}.{hint}")
    policies = rl_zoo3.ALGOS[algo].policy_aliases
    if key == "policy" and isinstance(value, str) and value not in policies and "." not in value.strip("."):
        raise InputError(f"{place}: policy must be {', '.join(policies)} or a class's dotted path, not {value!r}")
    if key in _PYTHON_KEYS and isinstance(value, str):
        try:
            ast.parse(value.strip(), mode="eval")
        except SyntaxError as error:
            raise InputError(f"{place}: {key} is no Python expression: {error.msg}") from None
    allowed = get_args(types[key]) or (types[key],)
    return _number(key, value, allowed, place) if int in allowed or float in allowed else value


def _number(key: str, value: Any, allowed: tuple[Any, ...], place: str) -> Any:
    if isinstance(value, float) and float not in allowed:
        if not value.is_integer():
            raise InputError(f"{place}: {key} must be a whole number, not {value}")
        return int(value)
    if isinstance(value, str):
        if key in _SCHEDULE_KEYS and value != "auto":
            valid = bool(re.fullmatch(r"[a-z]+_(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?", value))
        else:
            valid = str in allowed or any(get_origin(t) is Literal and value in get_args(t) for t in allowed)
    else:
        valid = value is not None or type(None) in allowed
    if not valid:
        raise InputError(f"{place}: {key} must be a number such as 50000 or 1e-3, without quotes, not {value!r}")
    return value
