"""
Time ``exact.solve`` beside pymdptoolbox's relative value iteration, on a problem that mixes fast and one that does not.

    OMP_NUM_THREADS=1 python benchmarks/solver.py

Each run has a process of its own. Times are CPU seconds, which other work on the machine disturbs less than wall time.
"""

import argparse
import csv
import multiprocessing
import resource
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from scipy import sparse

from sb3_nesm import exact
from sb3_nesm.envs import Maze

N_ACTIONS = 4
#: The toolbox stops when it knows the rate to this accuracy. Our own tolerance is tighter.
ACCURACY = 1e-9
TIME_LIMIT = 60
#: The toolbox's input check builds dense S × S arrays, so memory limits it too.
TOOLBOX_SIZES = (2_500, 5_000, 10_000, 20_000)
LARGE_SIZES = (10_000, 100_000)


def random_problem(n_states: int) -> tuple[sparse.csr_array, np.ndarray]:
    """Five random successors for each action, and uniform rewards."""
    rng, n_rows = np.random.default_rng(0), n_states * N_ACTIONS
    entries = rng.dirichlet(np.ones(5), n_rows).ravel(), rng.integers(n_states, size=5 * n_rows)
    P = sparse.csr_array((*entries, 5 * np.arange(n_rows + 1)), shape=(n_rows, n_states))
    return P, rng.random((n_states, N_ACTIONS))


def grid_problem(n_states: int) -> tuple[sparse.csr_array, np.ndarray]:
    """A slippery square, to be crossed from corner to corner again and again."""
    side = round(n_states**0.5)
    maze = Maze(["S".ljust(side, "."), *["." * side] * (side - 2), "G".rjust(side, ".")], slip=0.2)
    return maze.P, maze.R


PROBLEMS = {"random": random_problem, "grid": grid_problem}


def measure(problem: str, n_states: int, solver: str) -> dict:
    """Solve one problem. ``check_seconds`` is the part of the toolbox's time that comes before its first iteration."""
    P, R = PROBLEMS[problem](n_states)
    row = {"problem": problem, "states": P.shape[1], "solver": solver}
    if solver == "exact":
        began = checked = time.process_time()
        rate = exact.solve(P, R).theta
    else:
        from mdptoolbox.mdp import RelativeValueIteration

        warnings.simplefilter("ignore", sparse.SparseEfficiencyWarning)
        by_action = [sparse.csr_matrix(P[action::N_ACTIONS]) for action in range(N_ACTIONS)]
        began = time.process_time()
        iteration = RelativeValueIteration(by_action, R, epsilon=ACCURACY, max_iter=10**7)
        checked = time.process_time()
        iteration.run()
        rate = iteration.average_reward
    return row | {
        "seconds": round(time.process_time() - began, 3),
        "check_seconds": round(checked - began, 3),
        "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        "rate": f"{rate:.12f}",
    }


def in_new_process(problem: str, n_states: int, solver: str) -> dict:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        row = pool.submit(measure, problem, n_states, solver).result()
    print(*row.values(), sep="\t", flush=True)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "data" / "solver.csv")
    out = parser.parse_args().out
    rows = []
    for problem in PROBLEMS:
        sizes = set(LARGE_SIZES)
        for n_states in TOOLBOX_SIZES:
            rows.append(in_new_process(problem, n_states, "pymdptoolbox"))
            sizes.add(n_states)
            if rows[-1]["seconds"] > TIME_LIMIT / 4:  # Twice the states take it at least four times as long.
                break
        rows += [in_new_process(problem, n_states, "exact") for n_states in sorted(sizes)]
    with out.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    main()
