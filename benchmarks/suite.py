"""
Score settings on tasks drawn by seed from families with a known optimum, and on the classic tasks.

    python benchmarks/suite.py --quick
    python benchmarks/suite.py eval:default eval:default,n_steps=1 --families endless regulator
    python benchmarks/suite.py --first-seed 100 --write defaults

Run n of a family learns with seed n, on the task that seed n draws. The same command resumes.
"""

import argparse
import math
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import yaml
from tqdm import tqdm

# The workers import the suite's tasks by name, also when this file is run by its path.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks import tables
from benchmarks.judge import RATE_STEPS, Judge, theta_error
from sb3_nesm import zoo
from sb3_nesm.compare.plan import plan
from sb3_nesm.compare.records import Run, Settings, load_runs
from sb3_nesm.compare.sources import source_hash
from sb3_nesm.compare.statistics import cost_to_solve
from sb3_nesm.compare.workers import train_all
from sb3_nesm.zoo.commands import import_packages
from sb3_nesm.zoo.errors import InputError

JUDGE = f"{Judge.__module__}.{Judge.__name__}"
HEADINGS = ["Family", "Setting", "Measure", "Steps", "Median", "Worst", "Target", "Met", "θ error", "Worst θ"]
PAGE = Path(__file__).resolve().parent.parent / "docs" / "benchmarks.md"
WRAPPERS = {"env_wrapper", "vec_env_wrapper", "frame_stack"}


@dataclass(frozen=True)
class Family:
    """
    A task or a generator of tasks, and how it is scored.

    :param group: A name that selects it together with its kin
    :param env: The environment's id
    :param measure: The "gap" below the optimal rate, the "return gap" below the best return, the "return" itself,
        the "lead" in reward per step over the task's textbook rule, or the "steps" to solve, at which training stops
    :param target: What each run should reach: a gap as a share, a lead, a return, or a number of steps
    :param looks: The steps at which the full form reports. The last is its budget.
    :param quick: The quick form's number of runs and its budget, or None to leave the family out
    :param runs: The full form's number of runs
    :param drawn: Whether the run's seed also draws the task
    :param eval_freq: Steps between evaluations, where the measure is "steps"
    :param episodes: Episodes in an evaluation, where it samples them
    :param env_kwargs: Further arguments of the environment
    """

    group: str
    env: str
    measure: Literal["gap", "return gap", "return", "lead", "steps"]
    target: float
    looks: tuple[int, ...]
    quick: tuple[int, int] | None
    runs: int = 5
    drawn: bool = False
    eval_freq: int | None = None
    episodes: int = 10
    env_kwargs: dict[str, Any] = field(default_factory=dict)


def _endless(env: str, **env_kwargs: Any) -> Family:
    return Family("endless", env, "gap", 0.05, (100_000,), (3, 25_000), runs=10, drawn=True, env_kwargs=env_kwargs)


def _choices(name: str, env: str) -> dict[str, Family]:
    fixed = Family("choices", env, "return gap", 0.001, (60_000,), None)
    return {name: fixed, f"{name}-drawn": replace(fixed, drawn=True, quick=(2, 30_000))}


def _classic(env: str, target: int, budget: int, quick_budget: int, eval_freq: int) -> Family:
    return Family("classic", env, "steps", target, (budget,), (2, quick_budget), eval_freq=eval_freq)


def _combinatorial(env: str, measure: Any, target: float, steps: int, **others: Any) -> Family:
    return Family("combinatorial", env, measure, target, (steps,), **{"quick": None, "runs": 3} | others)


def _minatar(game: str, target: float, quick: tuple[int, int] | None = None) -> Family:
    return Family("minatar", f"MinAtar/{game}-v1", "return", target, (200_000,), quick, runs=3, episodes=30)


FAMILIES = {
    "inventory": _endless("RandomInventory-v0"),
    "queues": _endless("RandomQueues-v0"),
    "mdp": _endless("RandomMDP-v0", n_states=30, n_actions=4),
    "chain": _endless("RandomChain-v0"),
    "switches": _combinatorial("Suite/Switches-v0", "gap", 0.0, 20_000, runs=5, quick=(1, 2_000)),
    "pairs": _combinatorial("Suite/Switches-v0", "gap", 0.0, 20_000, runs=5, env_kwargs={"paired": True}),
    "products": _combinatorial("MultiProductInventory-v0", "gap", 0.02, 200_000, drawn=True),
    "20-products": _combinatorial(
        "MultiProductInventory-v0", "lead", 0.0, 200_000, drawn=True, env_kwargs={"n_products": 20}
    ),
    "mobile-small": _combinatorial("Suite/MobileSmall-v0", "lead", 0.0, 100_000),
    "regulator": Family("box", "RandomRegulator-v0", "gap", 0.1, (10_000, 20_000, 30_000), (3, 10_000), 10, drawn=True),
    "lake": Family("lakes", "RandomLake-v0", "return gap", 0.1, (60_000,), (2, 30_000), 10, drawn=True),
    "FrozenLake8x8": Family("lakes", "Suite/FrozenLake8x8-v0", "return", 0.8, (60_000, 150_000), (2, 60_000)),
    **_choices("wait", "WaitOrFinish-v0"),
    **_choices("route", "ShortOrLongRoute-v0"),
    **_choices("plan", "ShortOrLongPlan-v0"),
    **_choices("quit", "QuitOrStay-v0"),
    "HeavenAndHell": Family("classic", "HeavenAndHell-v0", "gap", 0.001, (10_000,), (2, 10_000)),
    "CartPole": _classic("CartPole-v1", 3_000, 15_000, 6_000, 500),
    "Acrobot": _classic("Acrobot-v1", 4_000, 15_000, 8_000, 500),
    "MountainCar": _classic("MountainCar-v0", 5_000, 25_000, 10_000, 500),
    "LunarLander": _classic("LunarLander-v3", 24_000, 60_000, 32_000, 2_000),
    "Pendulum": _classic("Pendulum-v1", 1_500, 8_000, 3_000, 250),
    "MountainCarContinuous": _classic("MountainCarContinuous-v0", 5_000, 15_000, 7_000, 500),
    "TerminatingPendulum": Family(
        "classic", "Suite/TerminatingPendulum-v0", "return", -200, (8_000,), (2, 8_000), episodes=50
    ),
    "Empty": Family("minigrid", "Suite/Empty-5x5-v0", "return", 0.9, (10_000, 60_000), (2, 20_000)),
    "DoorKey": Family("minigrid", "Suite/DoorKey-5x5-v0", "return", 0.9, (50_000,), (1, 50_000), episodes=50),
    "Breakout": _minatar("Breakout", 9, quick=(1, 40_000)),
    "Asterix": _minatar("Asterix", 7),
    "SpaceInvaders": _minatar("SpaceInvaders", 33),
}
GROUPS = list(dict.fromkeys(family.group for family in FAMILIES.values()))


def chosen_families(args: argparse.Namespace) -> dict[str, Family]:
    """The families that the flags ask for, with their runs and looks as the flags set them."""
    chosen = {}
    for name, family in FAMILIES.items():
        in_form = family.quick is not None or not args.quick
        if not (name in args.families or (in_form and (family.group in args.families or not args.families))):
            continue
        runs, budget = family.quick if args.quick and family.quick else (family.runs, family.looks[-1])
        budget = args.steps or budget
        looks = (*(look for look in family.looks if look < budget), budget)
        chosen[name] = replace(family, runs=args.instances or runs, looks=looks)
    return chosen


def planned_runs(family: Family, variant: str, first_seed: int) -> list[Settings]:
    """The runs of one setting on one family, as ``compare`` plans them but with the suite's judge."""
    flags = argparse.Namespace(
        algos=[variant],
        envs=[family.env],
        conf_file=[],
        steps=family.looks[-1],
        eval_freq=family.eval_freq or max(math.gcd(*family.looks), family.looks[-1] // 100),
        until_solved=family.measure == "steps",
        no_eval_at_start=True,
        first_seed=first_seed,
        seeds=family.runs,
        score="rate" if family.measure in ("gap", "lead") else "return",
        rate_steps=RATE_STEPS,
        eval_episodes=family.episodes,
        episode_cap=None,
        threshold=None,
    )
    runs = []
    for settings in plan(flags):
        if family.measure.endswith(("gap", "lead")) and (wrappers := WRAPPERS & settings.hyperparams.keys()):
            raise InputError(f"{family.env} is scored from its model, which knows nothing of {min(wrappers)}")
        drawn = {"seed": settings.seed} if family.drawn else {}
        env_kwargs = family.env_kwargs | drawn | settings.hyperparams.get("env_kwargs", {})
        hyperparams = settings.hyperparams | {"env_kwargs": env_kwargs, "curve_callback": JUDGE}
        runs.append(replace(settings, hyperparams=hyperparams, code=settings.code | {"judge": source_hash([JUDGE])}))
    return runs


def train_missing(wanted: list[Settings], packages: list[str], out: Path, jobs: int) -> dict[str, Run]:
    """Train the runs that ``out`` lacks, and return all of its runs by digest."""
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot use {out} as the output folder: {error}") from error
    done = {run.settings.digest for run in load_runs(out) if run.status == "done"}
    missing = [settings for settings in wanted if settings.digest not in done]
    print(f"{len(wanted)} runs: {len(wanted) - len(missing)} already in {out}, {len(missing)} to train")
    with closing(train_all(missing, packages, "joblib", jobs)) as runs:
        for run in tqdm(runs, total=len(missing), unit="run", disable=None):
            run.save(out)
    return {run.settings.digest: run for run in load_runs(out)}


def measured(family: Family, run: Run, look: int) -> float:
    """The family's measure of a finished run, after ``look`` steps."""
    if family.measure == "steps":
        return cost_to_solve(run, "steps")
    score = next(score for steps, score in zip(run.curve.steps, run.curve.score, strict=True) if steps >= look)
    if family.measure == "lead":
        return score - run.optimum
    return score if family.measure == "return" else max(run.optimum - score, 0) / abs(run.optimum)


def cells(name: str, family: Family, runs: list[Run], look: int) -> Iterator[str]:
    """The cells of one row. A run that failed counts as missing the target, and is left out of the other cells."""
    done = [run for run in runs if run.status == "done"]
    values = np.array([measured(family, run, look) for run in done])
    sign = -1 if family.measure in ("return", "lead") else 1  # Then lower is better.
    pattern = {"steps": "{:,.0f}", "return": "{:.4g}", "lead": "{:+.3g}"}.get(family.measure, "{:.1%}")
    errors = [error for run in done if look == family.looks[-1] and (error := theta_error(run)) is not None]
    yield from (name, f"`{runs[0].settings.label}`", family.measure, f"{look:,}")
    yield from _median_and_worst(values, sign, pattern)
    yield from (pattern.format(family.target), f"{np.sum(sign * values <= sign * family.target)}/{len(runs)}")
    yield from _median_and_worst(np.array(errors), 1, "{:.1%}")


def _median_and_worst(values: np.ndarray, sign: int, pattern: str) -> list[str]:
    if not len(values):
        return ["-", "-"]
    both = np.median(values), sign * np.max(sign * values)
    return ["unsolved" if np.isinf(value) else pattern.format(value) for value in both]


def table(body: list[list[str]]) -> str:
    """A Markdown table, padded so that it reads in a terminal."""
    widths = [max(map(len, column)) for column in zip(HEADINGS, *body, strict=True)]
    rule = ["-" * width if i < 3 else "-" * (width - 1) + ":" for i, width in enumerate(widths)]
    padded = [
        [cell.ljust(widths[i]) if i < 3 else cell.rjust(widths[i]) for i, cell in enumerate(row)]
        for row in (HEADINGS, rule, *body)
    ]
    return "".join(f"| {' | '.join(row)} |\n" for row in padded)


def write_table(name: str, body: list[list[str]], page: Path) -> None:
    """Put the suite's table in the page."""
    several = len({setting for _, setting, *_ in body}) > 1
    rows, columns = {}, [HEADINGS[2], *HEADINGS[4:]]
    for family, setting, measure, steps, *figures in body:
        texts = [measure, *(figure.replace("-", "−") for figure in figures)]
        rows[f"{family}, {steps} steps" + (f", {setting}" if several else "")] = dict(zip(columns, texts, strict=True))
    write_marked(name, "Family", rows, page)


def write_marked(name: str, corner: str, rows: dict[str, dict[str, str]], page: Path) -> None:
    """
    Put a table in the page's marker that has ``suite: name``, or else in a new one at the page's end.

    The marker holds the figures, so ``tables.py`` makes the same table from it.
    """
    columns = {column: {"show": f"{{{column}}}"} for column in next(iter(rows.values()))}
    spec = {"suite": name, "corner": corner, "columns": columns, "rows": rows}
    source = yaml.safe_dump(spec, allow_unicode=True, sort_keys=False, default_flow_style=None, width=math.inf)
    marked, text = f"<!-- table\n{source}-->\n\n{tables.render(spec)}\n<!-- end -->", page.read_text("utf-8")
    old = next((m[0] for m in tables.MARKED.finditer(text) if m[4] and yaml.safe_load(m[2]).get("suite") == name), None)
    page.write_text(text.replace(old, marked) if old else f"{text}\n{marked}\n", "utf-8", newline="\n")


def prepare(families: dict[str, Family]) -> list[str]:
    """Register the families' tasks, and return the packages that a worker must import for them."""
    packages = [Judge.__module__]
    if any(family.group == "minatar" for family in families.values()):
        packages.append("benchmarks.minatar_task")
    zoo.register()
    import_packages(packages)
    return packages


def run_suite(args: argparse.Namespace) -> int:
    """Plan, train and report. The status is 1 if a run failed, and then no table is written."""
    families = chosen_families(args)
    packages = prepare(families)
    plans = {
        name: [planned_runs(family, variant, args.first_seed) for variant in dict.fromkeys(args.settings)]
        for name, family in families.items()
    }
    wanted = [settings for variants in plans.values() for runs in variants for settings in runs]
    # Published runs lie a folder below the other studies: `tables.py --prune` would take instances for stale settings.
    out = args.out or (tables.DATA / "suite" / args.write if args.write else Path("results/suite"))
    found = train_missing(wanted, packages, out, args.jobs)
    body = [
        list(cells(name, family, [found[settings.digest] for settings in runs], look))
        for name, family in families.items()
        for look in family.looks
        for runs in plans[name]
    ]
    print(f"\n{table(body)}")
    runs = [found[settings.digest] for settings in wanted]
    print(f"Training took {sum(run.curve.cpu_seconds[-1] for run in runs if run.status == 'done'):.0f} CPU seconds.")
    unfinished = [run for run in runs if run.status != "done"]
    for run in unfinished:
        settings = run.settings
        print(f"{run.status.capitalize()}: {settings.label} on {settings.env}, seed {settings.seed}. {run.reason}")
    failed = any(run.status == "failed" for run in unfinished)
    if args.write and not failed:
        write_table(args.write, body, PAGE)
        print(f"Wrote the table {args.write!r} in {PAGE}")
    return int(failed)


def main(argv: list[str] | None = None) -> int:
    """Read the flags and run the suite."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("settings", nargs="*", default=["eval:default"], help="variants, as for compare (default: eval:default)")
    names = [*GROUPS, *FAMILIES]
    add("--families", nargs="+", default=[], choices=names, metavar="NAME", help=f"of {', '.join(names)}")
    add("--quick", action="store_true", help="fewer and shorter runs: about ten core-minutes for each setting")
    add("--first-seed", type=int, default=0, help="seeds count up from here (default: 0)")
    add("--instances", type=int, help="runs in each family (default: the family's own)")
    add("--steps", type=int, help="the budget of every run (default: the family's own)")
    add("--jobs", type=int, default=1, help="runs at a time (default: 1)")
    add("--out", type=Path, help="the folder of runs (default: results/suite, or benchmarks/data/suite/NAME)")
    add("--write", metavar="NAME", help="put the table in docs/benchmarks.md, in place of the one of this name")
    args = parser.parse_args(argv)
    for flag, least in (("first_seed", 0), ("instances", 1), ("steps", 100), ("jobs", 1)):
        if (value := getattr(args, flag)) is not None and value < least:
            parser.error(f"--{flag.replace('_', '-')} must be at least {least}, not {value}")
    try:
        return run_suite(args)
    except InputError as error:
        parser.error(str(error))
    except KeyboardInterrupt:
        print("Interrupted. Finished runs are saved, and the same command resumes.", file=sys.stderr)
        return 130


if __name__ == "__main__":
    sys.exit(main())
