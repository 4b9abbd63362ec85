"""Turn the command line's algorithms, tasks and seeds into each run's full settings."""

import ast
import inspect
import itertools
from argparse import Namespace
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pickle import PicklingError
from typing import Any

import gymnasium as gym
import joblib
from gymnasium.envs.registration import load_env_creator
from rl_zoo3 import ALGOS

from sb3_nesm import EVAL, PAPER, PPICallback, evaluate_rate
from sb3_nesm.compare.records import Settings, digest_of
from sb3_nesm.compare.sources import defining_names, mentioned_names, source_hash
from sb3_nesm.zoo.algos import OUR_ALGOS, constructor_parameters
from sb3_nesm.zoo.errors import InputError
from sb3_nesm.zoo.hyperparams import COMMAND_LINE, read_entry
from sb3_nesm.zoo.tasks import Task
from sb3_nesm.zoo.values import check_typed

_EVALUATIONS_PER_RUN = 25
_HARNESS = ("sb3_nesm.compare.training", "sb3_nesm.compare.evaluation", evaluate_rate.__module__)


@dataclass(frozen=True)
class Variant:
    """An algorithm as typed after ``--algos``: ``name[:default][,key=value,...]``.

    :param label: the text as typed
    :param algo: the zoo's name for the algorithm
    :param use_default: whether to take the file's ``default`` entry even where the task has its own
    :param overrides: hyperparameters that replace the entry's
    """

    label: str
    algo: str
    use_default: bool
    overrides: dict[str, Any]

    @classmethod
    def parse(cls, label: str) -> Variant:
        """Read a variant. A value is a Python literal, and anything else stays text as it would in a YAML file.

        :param label: for example ``eval:default,n_steps=1,policy_kwargs=dict(net_arch=[32,32])``
        """
        algo, _, options = label.partition(":")
        if algo not in ALGOS:
            raise InputError(f"Unknown algorithm {algo!r}. Choose from {', '.join(sorted(ALGOS))}.")
        source = f"options({options})"
        try:
            call = ast.parse(source, mode="eval").body
        except SyntaxError:
            call = None
        if not isinstance(call, ast.Call) or [ast.unparse(arg) for arg in call.args] not in ([], ["default"]):
            raise InputError(
                f"Cannot read {label!r}. Write {algo}:default, {algo}:key=value,key=value or "
                f"{algo}:default,key=value, with quotes around a value that is no Python expression."
            )
        overrides = {}
        for keyword in call.keywords:
            text = str(ast.get_source_segment(source, keyword.value))
            check_typed(algo, str(keyword.arg), text, COMMAND_LINE)
            try:
                overrides[str(keyword.arg)] = ast.literal_eval(keyword.value)
            except ValueError:
                overrides[str(keyword.arg)] = {"true": True, "false": False, "null": None}.get(text, text)
        return cls(label, algo, bool(call.args), overrides)


def plan(args: Namespace) -> list[Settings]:
    """The settings of every run that the command line asks for.

    :param args: the parsed flags of ``sb3-nesm compare``
    """
    variants = [Variant.parse(label) for label in dict.fromkeys(args.algos)]
    files = _conf_files(args.conf_file)
    runs = []
    for env_id, variant in itertools.product(dict.fromkeys(args.envs), variants):
        try:
            gym.spec(env_id)
        except gym.error.Error as error:
            raise InputError(f"{error} Register your own environments with --gym-packages.") from error
        source = files.get(variant.algo) or files.get("")
        entry = dict(read_entry(variant.algo, env_id, source, variant.overrides, variant.use_default))
        budget = entry.pop("n_timesteps", 0)
        steps = args.steps or budget
        if steps <= 0:
            raise InputError(f"{variant.label} has no positive n_timesteps for {env_id}. Add one, or pass --steps.")
        shared = {
            "label": variant.label,
            "algo": variant.algo,
            "env": env_id,
            "steps": steps,
            "hyperparams": entry,
            "eval_freq": args.eval_freq or max(steps // _EVALUATIONS_PER_RUN, 1),
            "until_solved": args.until_solved,
            "code": {**_code(variant.algo, entry), "env": _env_hash(env_id)},
            "eval_at_start": not getattr(args, "no_eval_at_start", False),
            **_scoring(args, env_id, entry),
        }
        runs += [Settings(seed=args.first_seed + i, **shared) for i in range(args.seeds)]
    return runs


def _conf_files(items: list[str]) -> dict[str, str]:
    """Map each algorithm to its file. A file given for all of them is kept under the empty name."""
    files = {}
    for item in items:
        algo, _, path = item.partition("=")
        files.update({algo: path} if path and algo in ALGOS else {"": item})
    return files


def _scoring(args: Namespace, env_id: str, entry: dict[str, Any]) -> dict[str, Any]:
    try:
        task = Task.of(env_id, entry)
    except Exception:
        # A broken environment must not stop the others. Its own runs will fail, and report why.
        task = Task(endless=False, episode_cap=None, threshold=None)
    if args.score == "rate" or (args.score == "auto" and task.endless):
        lifts_limit = task.endless and task.episode_cap and gym.spec(env_id).max_episode_steps
        cap = args.rate_steps if lifts_limit else None
        return {"score": "rate", "eval_size": args.rate_steps, "episode_cap": cap, "threshold": args.threshold}
    return {
        "score": "return",
        "eval_size": args.eval_episodes,
        "episode_cap": args.episode_cap or task.episode_cap,
        "threshold": task.threshold if args.threshold is None else args.threshold,
    }


def _code(algo: str, entry: dict[str, Any]) -> dict[str, Any]:
    """What tells one implementation of an algorithm from another."""
    names = [*defining_names(ALGOS[algo]), *mentioned_names(entry)]
    if algo not in OUR_ALGOS:
        package = ALGOS[algo].__module__.partition(".")[0]
        version = next((found.version for found in metadata.distributions(name=package)), None)
        return {package: version, "source": source_hash(names)}
    code = {
        "source": source_hash(names, alone=_HARNESS),
        "EVAL": _defaults(EVAL) | (PAPER if algo == "eval_paper" else {}),
        "policy": _defaults(EVAL.policy_aliases.get(entry["policy"], object)),
    }
    return code | ({"PPICallback": _defaults(PPICallback)} if "PPICallback" in str(entry.get("callback")) else {})


def _env_hash(env_id: str) -> str:
    """A hash of what an environment is registered with, and of the source behind that."""
    spec = gym.spec(env_id)
    makers: list[Any] = [spec.entry_point, *(wrapper.entry_point for wrapper in spec.additional_wrappers)]
    arguments = [spec.kwargs, *(wrapper.kwargs or {} for wrapper in spec.additional_wrappers)]
    names = [
        name for given in arguments for value in given.values() if callable(value) for name in defining_names(value)
    ]
    for maker in makers:
        # A broken environment must not stop the others. Its own runs will fail, and report why.
        with suppress(Exception):
            names += defining_names(load_env_creator(maker) if isinstance(maker, str) else maker)
    values = [{key: _value_hash(value) for key, value in given.items()} for given in arguments]
    return digest_of([source_hash(names), names, values, spec.max_episode_steps])


def _value_hash(value: Any) -> str | None:
    try:
        return joblib.hash(value)
    except PicklingError, TypeError, AttributeError:
        # A lambda counts through its module. Anything else may show its address, and is then never reused.
        return None if inspect.isfunction(value) else repr(value)


def _defaults(cls: type) -> dict[str, Any]:
    return {name: p.default for name, p in constructor_parameters(cls).items() if p.default is not p.empty}
