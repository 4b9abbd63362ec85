"""
Turn off each ingredient alone on the quick suite, and put what changed in docs/benchmarks.md.

An ingredient is tried only on the families that it can touch, and only one on the costly Breakout.
The same command resumes.
"""

import argparse
import inspect
import sys
from pathlib import Path

import numpy as np

# The workers import the suite's tasks by name, also when this file is run by its path.
sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from benchmarks import suite, tables
from sb3_nesm.compare.records import Run
from sb3_nesm.policies import EVALPolicy

BOX = {"regulator", "Pendulum", "MountainCarContinuous", "TerminatingPendulum"}
CLASSIC = {"CartPole", "Acrobot", "MountainCar", "LunarLander"}
REAL = {"inventory", "queues", *CLASSIC}
EPISODES = {"lake", "FrozenLake8x8", "Empty", "DoorKey", *(f"{x}-drawn" for x in ("wait", "route", "plan", "quit"))}
WHOLE = {"mdp", "chain", "HeavenAndHell", *EPISODES}
CHOICES = REAL | WHOLE
#: Each ingredient's switch, and its families.
INGREDIENTS = {
    "n_steps=1": CHOICES | BOX,
    "recency=0": CHOICES | BOX,
    "behaviour_entropy=None": CHOICES,
    "noise_hold=1": CHOICES | BOX,
    "optimism=0": WHOLE,
    "curiosity=0": {"Acrobot", "MountainCar", "MountainCarContinuous"},
    "ridge=0": REAL,
    "weight_averaging=0": CHOICES | BOX,
    "reset_delay=100": {"TerminatingPendulum", "MountainCarContinuous", *CLASSIC, *EPISODES},
    "normalize_observations=False": {"Empty", "DoorKey", *REAL, *BOX},
    "layer_norm=False": CHOICES | BOX,
    "dueling=False": CHOICES,
    "residual=False": BOX,
    "n_critics=1": BOX,
    "local=False": {"switches"},
    "local_norm=False": {"switches"},
    "grid_counts=False": {"Breakout"},
}
OF_THE_POLICY = set(inspect.signature(EVALPolicy).parameters)
DEFAULT = "eval:default"


def variant(switch: str) -> str:
    """The setting that has this switch."""
    return f"{DEFAULT},policy_kwargs=dict({switch})" if switch.split("=")[0] in OF_THE_POLICY else f"{DEFAULT},{switch}"


def clearly_worse(family: suite.Family, value: float, other: float) -> bool:
    """Whether it takes 1.5 times the steps, loses a quarter of the return, or has twice the gap and 2 points more."""
    if family.measure == "steps":
        return value > other and value >= 1.5 * other
    if family.measure == "return":
        return other - value > 0.25 * abs(other) and value < other
    return value > max(2 * other, other + 0.02)


def median(family: suite.Family, runs: list[Run]) -> float:
    """The family's measure at the end. A run that failed, as by diverging, has the worst."""
    worst = -np.inf if family.measure == "return" else np.inf
    return float(
        np.median([suite.measured(family, r, family.looks[-1]) if r.status == "done" else worst for r in runs])
    )


def main() -> None:
    """Train what is missing, and write the table."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--instances", type=int, help="runs in each family (default: the quick suite's)")
    parser.add_argument("--without", nargs="+", default=[], choices=suite.FAMILIES, metavar="NAME", help="families")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time (default: 1)")
    args = parser.parse_args()
    families = suite.chosen_families(argparse.Namespace(quick=True, families=[], steps=None, instances=args.instances))
    families = {name: family for name, family in families.items() if name not in args.without}
    packages = suite.prepare(families)
    settings = {DEFAULT: set(families)} | {variant(switch): names for switch, names in INGREDIENTS.items()}
    plans = {
        (setting, name): suite.planned_runs(family, setting, 100)
        for name, family in families.items()
        for setting, names in settings.items()
        if name in names
    }
    wanted = [each for runs in plans.values() for each in runs]
    found = suite.train_missing(wanted, packages, tables.DATA / "suite" / "ablation", args.jobs)
    value = {key: median(families[key[1]], [found[each.digest] for each in runs]) for key, runs in plans.items()}

    rows = {}
    for switch, names in INGREDIENTS.items():
        pairs = {name: (value[variant(switch), name], value[DEFAULT, name]) for name in families if name in names}
        worse = [name for name, (off, on) in pairs.items() if clearly_worse(families[name], off, on)]
        better = [name for name, (off, on) in pairs.items() if clearly_worse(families[name], on, off)]
        cells = str(len(pairs)), ", ".join(worse) or "none", ", ".join(better) or "none"
        if pairs:
            rows[f"`{switch}`"] = dict(zip(("Families", "Clearly worse on", "Clearly better on"), cells, strict=True))
    suite.write_marked("ablation", "With", rows, suite.PAGE)
    print(f"Wrote the table in {suite.PAGE}")


if __name__ == "__main__":
    main()
