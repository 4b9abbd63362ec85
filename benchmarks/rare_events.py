"""
Score ``estimate_scgf`` against exact answers over many seeds, beside direct sampling from the very same steps.

    OMP_NUM_THREADS=1 python benchmarks/rare_events.py

Direct sampling cuts the run into blocks, and takes (1/L) log of the mean of exp(s Σ r) over them.
"""

import argparse
import csv
import time
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
from scipy.special import logsumexp

from sb3_nesm import envs, estimate_scgf, exact

BLOCK_LENGTHS = (10, 100, 1000)


class PushedAR1(gym.Env):
    """x' = x/2 + a push of −0.3, 0 or 0.3 + noise, and r = x + noise. Both noises are Gaussian, of deviation ½."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = 0.0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        reward = self.x + 0.5 * self.np_random.standard_normal()
        self.x = self.x / 2 + 0.3 * (int(action) - 1) + 0.5 * self.np_random.standard_normal()
        return np.array([self.x], np.float32), reward, False, False, {}

    @staticmethod
    def scgf(tilts: np.ndarray) -> np.ndarray:
        """Under the uniform policy. Whatever is added to x adds twice as much to the sum of the rewards."""
        return tilts**2 / 8 + tilts**2 / 2 + np.log((1 + 2 * np.cosh(0.6 * tilts)) / 3)


def sticky_gas() -> gym.Env:
    """The lattice gas, with one of its ten jams a fifth slower to break up. A run can barely tell which."""
    moves = envs.LatticeGas().P.toarray()
    jam = moves.diagonal().argmax()
    moves[jam] *= 0.8
    moves[jam, jam] += 0.2
    return envs.FiniteMDP(moves[:, None], (1 - np.eye(len(moves)))[:, None])


class RecordRewards(gym.RewardWrapper):
    def __init__(self, env: gym.Env):
        super().__init__(env)
        self.rewards: list[float] = []

    def reward(self, reward):
        self.rewards.append(reward)
        return reward


#: The environment, its steps, the seeds, the tilts, and the rates at which the rate function is scored.
TASKS = {
    "lattice-gas": (envs.LatticeGas, 200_000, 60, [-1, -0.5, 0.5, 1, 2], [0.1, 0.2, 0.4, 0.6]),
    "short-gas": (envs.LatticeGas, 10_000, 30, [-1, -0.5, 1], []),
    "sticky-gas": (sticky_gas, 200_000, 10, [-1, -0.5], []),
    "ar1": (PushedAR1, 50_000, 20, [-1, -0.5, -0.25, 0.25, 0.5, 0.75, 2], []),
    "access-control": (envs.AccessControl, 50_000, 40, [-1, -0.3, 0.1, 0.3, 1], []),
}


def direct(rewards: list[float], tilts: np.ndarray, length: int) -> np.ndarray:
    sums = np.reshape(rewards[: len(rewards) // length * length], (-1, length)).sum(1)
    return logsumexp(np.outer(tilts, sums), axis=1, b=1 / len(sums)) / length


def score(values: np.ndarray, stderrs: np.ndarray, truth: float) -> dict[str, float]:
    """Summarise the seeds that gave an answer. The counts are of seeds."""
    given = ~np.isnan(values)
    errors, stderrs = values[given] - truth, stderrs[given]
    if not given.any():
        return {"exact": truth, "supported": 0}
    return {
        "exact": truth,
        "supported": given.sum(),
        "bias": errors.mean(),
        "rms_error": np.sqrt(np.mean(errors**2)),
        "mean_stderr": stderrs.mean(),
        "within_1_stderr": (abs(errors) <= stderrs).sum(),
        "within_2_stderr": (abs(errors) <= 2 * stderrs).sum(),
        "within_tolerance": (abs(errors) <= 0.005 + 0.03 * abs(truth)).sum(),
    }


def measure(task: str, n_seeds: int | None, first_seed: int) -> list[dict]:
    make, n_steps, usual_seeds, tilts, rates = TASKS[task]
    tilts, n_seeds = np.array(tilts, dtype=float), n_seeds or usual_seeds
    truth = make.scgf(tilts) if hasattr(make, "scgf") else exact.scgf(make(), tilts=tilts)
    estimates, blocks, seconds = [], [], []
    for seed in range(first_seed, first_seed + n_seeds):
        env, start = RecordRewards(make()), time.process_time()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The data do not support")
            estimates.append(estimate_scgf(env, tilts, n_steps, seed=seed))
        seconds.append(time.process_time() - start)
        blocks.append([direct(env.rewards, tilts, length) for length in BLOCK_LENGTHS])
        print(
            task, seed, np.round((estimates[-1].scgf - truth) / estimates[-1].stderr, 1), "standard errors", flush=True
        )

    common = {"task": task, "steps": n_steps, "seeds": n_seeds, "median_seconds": np.median(seconds)}
    block_errors = np.sqrt(np.mean((np.array(blocks) - truth) ** 2, axis=0))
    values, stderrs = np.array([(estimate.scgf, estimate.stderr) for estimate in estimates]).transpose(1, 2, 0)
    rows = [
        common
        | {"quantity": "scgf", "at": tilt}
        | score(values[i], stderrs[i], truth[i])
        | {f"direct_{length}_rms_error": block_errors[j, i] for j, length in enumerate(BLOCK_LENGTHS)}
        for i, tilt in enumerate(tilts)
    ]
    for rate in rates:
        costs, stderrs = np.array([(e.rate_function(rate), e.rate_function_stderr(rate)) for e in estimates]).T
        cost = float(exact.rate_function(make(), rates=rate))
        rows.append(common | {"quantity": "rate_function", "at": rate} | score(costs, stderrs, cost))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", type=int, help="how many, if not each task's usual number")
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--out", type=Path, default=Path(__file__).parent / "data" / "rare_events.csv")
    args = parser.parse_args()
    rows = [row for task in args.tasks for row in measure(task, args.seeds, args.first_seed)]
    with args.out.open("w", newline="") as file:
        writer = csv.DictWriter(file, list(dict.fromkeys(key for row in rows for key in row)), lineterminator="\n")
        writer.writeheader()
        writer.writerows({key: f"{x:.4g}" if isinstance(x, float) else x for key, x in row.items()} for row in rows)
    print(args.out.read_text())


if __name__ == "__main__":
    main()
