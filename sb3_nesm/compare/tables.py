"""``summary.csv`` and ``summary.md``."""

import csv
import re
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from sb3_nesm.compare.records import Run
from sb3_nesm.compare.statistics import Group, bootstrap_interval, cost_to_solve, interquartile_mean

_AXES = ("steps", "wall_seconds", "cpu_seconds")
_COLUMNS = [
    *("env", "algo", "seed", "status", "score", "threshold", "optimum", "budget", "solved"),
    *(f"{axis}_to_solve" for axis in _AXES),
    *("final_score", "final_stderr", "theta", *_AXES, "digest", "reason"),
]
_HEADINGS = [
    *("Task", "Algorithm", "Runs", "Budget", "Target", "Solved", "Steps to solve", "Wall s to solve"),
    *("CPU s to solve", "Last score"),
]
_LEGEND = """\
Steps and seconds to solve are medians over all finished runs, with an unsolved run counted as the longest.
The last score is the interquartile mean of each run's last evaluation, with its 95% bootstrap interval.
"""


def write_csv(groups: list[Group], path: Path) -> None:
    """Write a row per run.

    :param groups: the runs
    :param path: the file
    """
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, _COLUMNS, lineterminator="\n")
        writer.writeheader()
        writer.writerows(_run_row(group.name, run) for group in groups for run in group.runs)


def _run_row(name: str, run: Run) -> dict[str, Any]:
    settings, curve = run.settings, run.curve
    row = {key: getattr(settings, key) for key in ("env", "seed", "score", "threshold", "digest")}
    row |= {key: getattr(run, key) for key in ("status", "optimum", "theta", "reason")}
    row |= {"algo": name, "budget": settings.steps}
    if run.status == "done":
        row |= {axis: getattr(curve, axis)[-1] for axis in _AXES}
        row |= {"final_score": curve.score[-1], "final_stderr": curve.stderr[-1]}
        if settings.threshold is not None:
            row["solved"] = curve.solved_index(settings.threshold) is not None
        if row.get("solved"):
            row |= {f"{axis}_to_solve": cost_to_solve(run, axis) for axis in _AXES}
    return row


def markdown(groups: list[Group]) -> str:
    """A table with a row per task and algorithm, then the runs that were skipped or failed.

    :param groups: the runs
    """
    rows = [_HEADINGS, ["---"] * 2 + ["---:"] * (len(_HEADINGS) - 2), *map(_group_row, groups)]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    notes = dict.fromkeys(
        f"- {run.status.capitalize()}: {_text(group.name)} on {_text(run.settings.env)}"
        + (f", seed {run.settings.seed}" if run.status == "failed" else "")
        + f". {_text(run.reason)}\n"
        for group in groups
        for run in group.runs
        if run.status != "done"
    )
    return "\n".join(part for part in (table, _LEGEND, "".join(notes)) if part)


def _group_row(group: Group) -> list[str]:
    settings, done = group.settings, group.done
    others = Counter(run.status for run in group.runs if run.status != "done")
    count = str(len(done)) + "".join(f", {n} {status}" for status, n in others.items())
    row = [_text(settings.env), _text(group.name), count, f"{settings.steps:,}"]
    if not done:
        return row + ["-"] * (len(_HEADINGS) - len(row))

    if settings.threshold is None:
        row += ["-" if done[0].optimum is None else f"optimum {_number(done[0].optimum)}", *["-"] * 4]
    else:
        costs = np.array([[cost_to_solve(run, axis) for axis in _AXES] for run in done])
        steps, wall, cpu = np.median(costs, axis=0)
        row += [_number(settings.threshold), f"{np.isfinite(costs[:, 0]).sum()}/{len(done)}"]
        row += [f"{steps:,.0f}", f"{wall:.1f}", f"{cpu:.1f}"] if np.isfinite(steps) else ["not solved", "-", "-"]

    last = np.array([run.curve.score[-1] for run in done])
    low, high = bootstrap_interval(last)
    interval = f" ({_number(low)} to {_number(high)})" if len(done) > 1 else ""
    return [*row, _number(interquartile_mean(last)) + (" per step" if settings.score == "rate" else "") + interval]


def _number(value: Any) -> str:
    return f"{value:,.0f}" if abs(value) >= 1_000 else f"{value:.4g}"


def _text(text: str) -> str:
    """Escape what Markdown would act on. An underscore inside a word is safe."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])", r"\\\g<0>", " ".join(text.split()))
