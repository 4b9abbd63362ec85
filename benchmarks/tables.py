"""
Rewrite the tables of docs/ from benchmarks/data: ``python benchmarks/tables.py [--prune]``.

A table stands between two comments, of which the first holds YAML::

    <!-- table
    corner: Task
    study: mujoco
    rows:
      Hopper: {env: Hopper-v5, paper: 2100}
    columns:
      EVAL: {algo: eval, at: 30000, show: "{scores:,.0f} ({median:,.0f})"}
      Published: {show: "{paper:,}"}
    -->
    <!-- end -->

A cell has the keys of the table, then of its column, then of its row. Its text is the format string ``show``, whose
fields are those keys and the figures of its source. It is blank if its source has no data, or a field is null.
``algo`` may hold fields too, so that a row can name the variant that one column shows.

- ``study``, ``env`` and ``algo``, as typed after ``--algos``: ``seeds``, ``budget``, ``episodes``, ``threshold``,
  ``optimum``; ``solved`` (a count), and the medians ``steps`` and ``seconds`` (CPU) to solve, or ``solve`` for both;
  ``scores``, ``median`` and ``range``, at the step ``at`` or else at the end. ``pooled: true`` joins runs that
  were made with different code, which ``--prune`` would not keep. ``seed`` picks one run.
- ``speed``, a name in speed.json: each contender, and each ratio such as ``SB3/EVAL``.
"""

import argparse
import json
import re
import string
import sys
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from sb3_nesm.common.files import atomic_write
from sb3_nesm.compare.records import RUNS_FILE, Run, load_runs, study_lock
from sb3_nesm.compare.statistics import cost_to_solve, group_runs

DATA = Path(__file__).parent / "data"
PAGES = sorted((Path(__file__).parent.parent / "docs").glob("*.md"))
MARKED = re.compile(r"^(<!-- table\n(.*?)^-->\n)(.*?)(^<!-- end -->|(?=^<!-- table\n)|\Z)", re.M | re.S)
Keys = dict[str, Any]


class Range(tuple):
    """The least and the greatest of some numbers."""


class CellFormatter(string.Formatter):
    """Formats lists and ranges number by number, with true minus signs."""

    def format_field(self, value: Any, spec: str) -> str:
        if isinstance(value, str):
            return value
        if not isinstance(value, list | Range):
            return format(value, spec).replace("-", "−")
        texts = [self.format_field(number, spec) for number in value]
        return " to ".join(dict.fromkeys(texts)) if isinstance(value, Range) else ", ".join(texts)


def study_figures(keys: Keys, runs: list[Run]) -> Keys | None:
    """The figures of one algorithm on one task."""
    wanted = keys["env"], keys["algo"].format_map(keys)
    runs = [run for run in runs if keys.get("seed") in (None, run.settings.seed)]
    groups = group_runs([run for run in runs if (run.settings.env, run.settings.label) == wanted])
    if len(groups) > 1 and not keys.get("pooled"):
        raise ValueError(f"it could be {' or '.join(g.name for g in groups)}. --prune keeps the newest.")
    if not groups or all(run.status == "skipped" for run in groups[0].runs):
        return None
    runs, settings = sorted((r for g in groups for r in g.runs), key=lambda r: r.settings.seed), groups[0].settings
    if failed := [run.settings.seed for run in runs if run.status != "done"]:
        raise ValueError(f"seeds {failed} failed. Run them again.")
    costs = np.array([[cost_to_solve(run, axis) for axis in ("steps", "cpu_seconds")] for run in runs])
    steps, seconds = np.median(costs, axis=0)
    unsolved = None if np.isfinite(steps) else f"not in {settings.steps:,}"
    clock = f"{seconds:.1f}" if seconds < 9.95 else f"{seconds:,.0f}"
    scores = [score_at(run, keys.get("at")) for run in runs]
    return {
        "seeds": len(runs),
        "budget": settings.steps,
        "episodes": settings.eval_size,
        "threshold": settings.threshold,
        "optimum": runs[0].optimum,
        "solved": int(np.isfinite(costs[:, 0]).sum()),
        "steps": unsolved or f"{steps:,.0f}",
        "seconds": None if unsolved else clock,
        "solve": unsolved or f"{steps:,.0f} ({clock})",
        "scores": scores,
        "median": float(np.median(scores)),
        "range": Range((min(scores), max(scores))),
    }


def score_at(run: Run, step: int | None) -> float:
    """The score at a step, which several environments may overshoot a little, or else the last score."""
    if step is None:
        return run.curve.score[-1]
    for steps, score in zip(run.curve.steps, run.curve.score, strict=True):
        if 0 <= steps - step < run.settings.hyperparams.get("n_envs", 1):
            return score
    raise ValueError(f"seed {run.settings.seed} was not evaluated at step {step}")


def speed_figures(name: str, data: Path) -> Keys | None:
    """The figures of one of speed.py's measurements. A contender that took no part in it is null."""
    table = json.loads((data / "speed.json").read_bytes())
    if name not in table:
        return None
    times = {who: table[name].get(who) for row in table.values() for who in row if who != "unit"}
    return times | {f"{a}/{b}": x and y and x / y for a, x in times.items() for b, y in times.items()}


def render(spec: Keys, data: Path = DATA) -> str:
    """The Markdown table that a marker asks for."""
    runs_of = cache(lambda study: load_runs(data / study))

    def cell(row: str, column: str) -> str:
        keys = spec | spec["columns"][column] | spec["rows"][row]
        try:
            fields = {field for _, field, _, _ in CellFormatter().parse(keys["show"]) if field}
            if fields <= keys.keys():
                figures: Keys | None = {}
            elif "speed" in keys:
                figures = speed_figures(keys["speed"], data)
            else:
                figures = study_figures(keys, runs_of(keys["study"]))
            if figures is None or any((figures | keys)[field] is None for field in fields):
                return ""
            return CellFormatter().vformat(keys["show"], (), figures | keys)
        except (KeyError, ValueError) as error:
            lacks = "it has no " if isinstance(error, KeyError) else ""
            raise ValueError(f"row {row!r}, column {column!r}: {lacks}{error}") from error

    cells = [[cell(row, column) for column in spec["columns"]] for row in spec["rows"]]
    for name, line in zip([*spec["rows"], *spec["columns"]], [*cells, *zip(*cells, strict=True)], strict=True):
        if not any(line):
            raise ValueError(f"there are no data for {name!r}")
    head, *body = [
        [spec.get("corner", ""), *spec["columns"]],
        *([r, *c] for r, c in zip(spec["rows"], cells, strict=True)),
    ]
    head_line, *lines = (f"| {' | '.join(map(str, line))} |\n" for line in (head, *body))
    return "".join([head_line, f"|---|{'---:|' * len(spec['columns'])}\n", *lines])


def with_tables(page: Path, data: Path = DATA) -> str:
    """A page's text, with every marked table made afresh."""
    text = page.read_text("utf-8")

    def fill(match: re.Match[str]) -> str:
        try:
            if not match[4]:
                raise ValueError("the table has no <!-- end -->")
            return f"{match[1]}\n{render(yaml.safe_load(match[2]), data)}\n{match[4]}"
        except (yaml.YAMLError, KeyError, TypeError, ValueError) as error:
            line = text.count("\n", 0, match.start()) + 1
            raise ValueError(f"{page.name}, line {line}: {error}") from error

    return MARKED.sub(fill, text)


def prune(folder: Path) -> None:
    """For each algorithm and task of a study, keep only the runs that have the settings of its newest."""
    with study_lock(folder):
        runs = load_runs(folder)
        group_of = {id(run): number for number, group in enumerate(group_runs(runs)) for run in group.runs}
        newest = {(run.settings.env, run.settings.label): group_of[id(run)] for run in runs}
        kept = [run for run in runs if group_of[id(run)] in newest.values()]
        if len(kept) < len(runs):
            with atomic_write(folder / RUNS_FILE) as file:
                file.writelines(run.line() for run in kept)
            print(f"{folder.name}: dropped {len(runs) - len(kept)} older runs")


def main() -> None:
    """Rewrite the pages, or none of them if a table cannot be made."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--prune", action="store_true", help="first delete the runs that newer ones have superseded")
    if parser.parse_args().prune:
        for path in DATA.glob(f"*/{RUNS_FILE}"):
            prune(path.parent)
    try:
        texts = {page: with_tables(page) for page in PAGES}
    except ValueError as error:
        sys.exit(str(error))
    for page, text in texts.items():
        if text != page.read_text("utf-8"):
            page.write_text(text, "utf-8", newline="\n")
            print(f"Rewrote {page.name}")


if __name__ == "__main__":
    main()
