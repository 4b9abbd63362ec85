"""A run's settings and result, and the file that holds a study's runs."""

import hashlib
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from filelock import BaseFileLock, FileLock

from sb3_nesm.zoo.errors import InputError

#: Format 1 kept each run in a file of its own, under ``runs/``, and always evaluated at step 0.
FORMAT_VERSION = 2
RUNS_FILE = "runs.jsonl"
#: A task is solved at the first of this many consecutive evaluations that reach its threshold.
SOLVED_STREAK = 3


@dataclass(frozen=True)
class Settings:
    """Everything that decides a run's result. A stored run is reused only if all of it is equal.

    :param label: the algorithm as typed, with its variant
    :param algo: the zoo's name for the algorithm
    :param env: the environment's id
    :param seed: the seed of the model and of the environments
    :param steps: the training budget, in environment steps
    :param hyperparams: the zoo entry with the variant's overrides, without ``n_timesteps``
    :param score: whether an evaluation gives the mean episodic return or the reward per step
    :param eval_freq: training steps between evaluations
    :param eval_size: episodes per evaluation for a return, steps per evaluation for a rate
    :param episode_cap: the time limit put on evaluation episodes, or None for the environment's own
    :param threshold: the score that solves the task, if any
    :param until_solved: whether training stops once the task is solved
    :param code: hashes of the source of the algorithm and of the environment, with EVAL's defaults or a peer's version
    :param eval_at_start: whether the untrained model is evaluated too
    """

    label: str
    algo: str
    env: str
    seed: int
    steps: int
    hyperparams: dict[str, Any]
    score: Literal["return", "rate"]
    eval_freq: int
    eval_size: int
    episode_cap: int | None
    threshold: float | None
    until_solved: bool
    code: dict[str, Any]
    eval_at_start: bool = True

    @property
    def digest(self) -> str:
        """A hash of all the settings."""
        return digest_of(vars(self))


def digest_of(value: Any) -> str:
    """A hash of a value, which a trip through JSON does not change.

    :param value: settings, or a part of them
    """
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()[:12]


@dataclass
class Curve:
    """One entry per evaluation. Steps and seconds count training alone.

    :param steps: environment steps so far
    :param score: the mean return, or the reward per step
    :param stderr: the score's standard error
    :param wall_seconds: elapsed time so far
    :param cpu_seconds: processor time so far
    """

    steps: list[int] = field(default_factory=list)
    score: list[float] = field(default_factory=list)
    stderr: list[float] = field(default_factory=list)
    wall_seconds: list[float] = field(default_factory=list)
    cpu_seconds: list[float] = field(default_factory=list)

    def solved_index(self, threshold: float | None) -> int | None:
        """The evaluation at which the task was solved, or None if it was not.

        :param threshold: the score that solves the task
        """
        if threshold is None:
            return None
        starts = range(len(self.score) - SOLVED_STREAK + 1)
        return next((i for i in starts if all(x >= threshold for x in self.score[i : i + SOLVED_STREAK])), None)


@dataclass
class Run:
    """The outcome of one algorithm on one task with one seed.

    :param settings: what was asked for
    :param status: "done", or "skipped" for an action space that the algorithm cannot take, or "failed"
    :param reason: why it was skipped or failed
    :param curve: the evaluations
    :param optimum: the best possible reward per step, where it is known
    :param theta: the rate that the model had learned by the end, if it learns one
    """

    settings: Settings
    status: Literal["done", "skipped", "failed"]
    reason: str = ""
    curve: Curve = field(default_factory=Curve)
    optimum: float | None = None
    theta: float | None = None

    def save(self, folder: Path) -> None:
        """Add the run to its study's file. Other processes may be doing the same.

        :param folder: the study's folder
        """
        folder.mkdir(parents=True, exist_ok=True)
        with study_lock(folder), (folder / RUNS_FILE).open("a+b") as file:
            file.seek(0)
            whole = _without_torn_line(file.read())
            file.truncate(len(whole))
            file.write((b"\n" if whole and not whole.endswith(b"\n") else b"") + self.line())
            file.flush()
            os.fsync(file.fileno())

    def line(self) -> bytes:
        """The run as a line of its study's file."""
        content = {"format": FORMAT_VERSION, "digest": self.settings.digest, **vars(self)}
        content |= {"settings": vars(self.settings), "curve": vars(self.curve)}
        return f"{json.dumps(content, default=repr)}\n".encode()

    @classmethod
    def load(cls, path: Path) -> Run:
        """Read a file that holds one run, as in format 1.

        :param path: the file
        """
        return _parse(path.read_bytes(), str(path))


def study_lock(folder: Path) -> BaseFileLock:
    """The lock that a process holds while it writes in a study's folder. A process that dies lets go of it.

    :param folder: the study's folder
    """
    return FileLock(folder / ".lock")


def load_runs(folder: Path) -> list[Run]:
    """Every run in a study's folder, oldest first. Of runs with equal settings it gives the last one that finished.

    :param folder: the study's folder
    """
    runs = [Run.load(path) for path in sorted(folder.glob("runs/*.json"))]
    if (path := folder / RUNS_FILE).exists():
        lines = enumerate(_without_torn_line(path.read_bytes()).splitlines(), start=1)
        runs += [_parse(line, f"{path}, line {number},") for number, line in lines if line.strip()]
    kept: dict[str, Run] = {}
    for run in runs:
        earlier = kept.pop(digest := run.settings.digest, run)
        kept[digest] = earlier if earlier.status == "done" != run.status else run
    return list(kept.values())


def _without_torn_line(content: bytes) -> bytes:
    """Drop the half-written last line that a kill leaves. One that only lacks its line end stays."""
    start = content.rfind(b"\n") + 1
    try:
        json.loads(content[start:])
    except ValueError:
        return content[:start]
    return content


def _parse(text: bytes, place: str) -> Run:
    try:
        content = json.loads(text)
        if (version := content.pop("format")) not in range(1, FORMAT_VERSION + 1):
            raise ValueError(f"it has format {version}, and this version reads formats up to {FORMAT_VERSION}")
        del content["digest"]
        return Run(**{**content, "settings": Settings(**content["settings"]), "curve": Curve(**content["curve"])})
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{place} is not a readable run ({error}). Move or delete it.") from error
