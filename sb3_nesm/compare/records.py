"""A run's settings and result, and the JSON file that holds them."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from sb3_nesm.files import atomic_write
from sb3_nesm.zoo.errors import InputError

FORMAT_VERSION = 1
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
    :param code: the version of the algorithm's package and, for this package's, the constructors' defaults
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

    @property
    def digest(self) -> str:
        """A hash of all the settings."""
        text = json.dumps(vars(self), sort_keys=True, default=repr)
        return hashlib.sha256(text.encode()).hexdigest()[:12]

    def path(self, folder: Path) -> Path:
        """Where the run with these settings is kept.

        :param folder: the study's folder
        """
        env, label = (re.sub(r"[^A-Za-z0-9.=-]+", "_", text)[:60] for text in (self.env, self.label))
        return folder / "runs" / f"{env}_{label}_{self.seed}_{self.digest}.json"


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
        """Write the run's file, which appears whole or not at all.

        :param folder: the study's folder
        """
        content = {"format": FORMAT_VERSION, "digest": self.settings.digest, **vars(self)}
        content |= {"settings": vars(self.settings), "curve": vars(self.curve)}
        with atomic_write(self.settings.path(folder)) as file:
            file.write(f"{json.dumps(content, default=repr)}\n".encode())

    @classmethod
    def load(cls, path: Path) -> "Run":
        """Read a run's file.

        :param path: the file
        """
        try:
            content = json.loads(path.read_bytes())
            if (version := content.pop("format")) != FORMAT_VERSION:
                raise ValueError(f"it has format {version}, and this version reads format {FORMAT_VERSION}")
            del content["digest"]
            return cls(**{**content, "settings": Settings(**content["settings"]), "curve": Curve(**content["curve"])})
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{path} is not a readable run file ({error}). Move or delete it.") from error


def load_runs(folder: Path) -> list[Run]:
    """Every run in a study's folder.

    :param folder: the study's folder
    """
    return [Run.load(path) for path in sorted(folder.glob("runs/*.json"))]
