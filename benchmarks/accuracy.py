"""
Check EVAL against exact answers on long runs: ``python benchmarks/accuracy.py [--only NAME ...] [--out FILE]``.

Each result is saved as its run ends, and is not repeated.
"""

import argparse
import json
import resource
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch as th
from stable_baselines3.common.env_util import make_vec_env

from sb3_nesm import EVAL, PPICallback, envs, evaluate_rate, exact

FIRST_SEED = 100
Result = dict[str, Any]


def score(env: Any, model: EVAL) -> Result:
    """The optimum, what the greedy policy earns, and θ."""
    return {"optimum": exact.optimal_rate(env), "earns": exact.policy_rate(env, model), "theta": model.theta}


def random_mdp(seed: int, risk: float = 0, time_limit: int = 10**9) -> Result:
    """The errors in θ and in the action probabilities, at β = 2."""
    env = envs.random_mdp(10, 4, seed)
    solution = exact.solve(env, beta=2, risk=risk)
    model = EVAL("MlpPolicy", gym.wrappers.TimeLimit(env, time_limit), beta=2, risk=risk, seed=seed).learn(30_000)
    error = np.abs(model.action_probabilities(env.observations) - solution.policy).max()
    return {"theta_error": model.theta - solution.theta, "probability_error": float(error)}


def ppi(seed: int) -> Result:
    """From β = 0.2: the error in θ, and the sampled policy's shortfall."""
    env = envs.random_mdp(10, 4, seed)
    model, best = EVAL("MlpPolicy", env, beta=0.2, seed=seed).learn(30_000, PPICallback()), exact.optimal_rate(env)
    return {"theta_error": model.theta - best, "shortfall": best - exact.policy_rate(env, model, deterministic=False)}


def endless(make: Callable[[], Any], steps: int, seed: int, **arguments: Any) -> Result:
    """The score, and the mean reward during training."""
    env = make()
    model = EVAL("MlpPolicy", env, seed=seed, **arguments).learn(steps)
    return {**score(env, model), "while_training": float(model.replay_buffer.rewards[:steps].mean())}


def base_stock_prior(seed: int) -> Result:
    """Inventory, starting from the best base-stock rule."""
    env = envs.LostSalesInventory()
    rule = partial(env.base_stock, level=env.best_base_stock_level())
    return {**endless(envs.LostSalesInventory, 100_000, seed, prior=rule), "rule": exact.policy_rate(env, rule)}


def logged(seed: int) -> Result:
    """Access control from 50,000 random transitions alone."""
    env, rng = make_vec_env(envs.AccessControl, seed=seed), np.random.default_rng(seed)
    actions, first = rng.integers(2, size=(50_000, 1)), env.reset()
    after, rewards = map(np.concatenate, zip(*(env.step(action)[:2] for action in actions), strict=True))
    model = EVAL("MlpPolicy", env, seed=seed)
    model.add_transitions(np.concatenate([first, after[:-1]]), actions, rewards, after)
    model.train(30_000)
    return score(envs.AccessControl(), model)


def regulator(seed: int) -> Result:
    """The cost above the optimal controller's, under the same noise."""
    model = EVAL("MlpPolicy", envs.NoisyLQR(), seed=seed).learn(30_000)
    earns, best = (
        evaluate_rate(m, make_vec_env(envs.NoisyLQR, 20), 100_000, seed=0)[0]
        for m in (model, envs.NoisyLQR().optimal_action)
    )
    return {"optimum": best, "earns": earns}


def million_steps(seed: int) -> Result:
    """Access control with a buffer of 100,000, compiled, and looked at every 200,000 steps."""
    env, memory, log_u = envs.AccessControl(), [], []
    model = EVAL("MlpPolicy", env, buffer_size=100_000, compile=True, seed=seed)
    for _ in range(5):
        model.learn(200_000, reset_num_timesteps=False)
        memory.append(int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() // 2**20)
        log_u.append(round(float(np.abs(model.log_u(env.observations)).max())))
    return {**score(env, model), "resident_mib": memory, "largest_log_u": log_u}


#: Each check, and its number of seeds.
CHECKS: dict[str, tuple[Callable[[int], Result], int]] = {
    "million-steps": (million_steps, 1),
    "inventory": (partial(endless, envs.LostSalesInventory, 100_000), 3),
    "inventory-prior": (base_stock_prior, 3),
    "random-mdp": (random_mdp, 2),
    "random-mdp-risk": (partial(random_mdp, risk=1), 2),
    "random-mdp-time-limit": (partial(random_mdp, time_limit=10), 2),
    "ppi": (ppi, 2),
    "access-control": (partial(endless, envs.AccessControl, 60_000), 2),
    "access-control-logged": (logged, 2),
    "maintenance": (partial(endless, envs.maintenance, 40_000), 3),
    "regulator": (regulator, 3),
}


def main() -> None:
    """Run what the output file lacks."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    parser.add_argument("--out", type=Path, default=Path("results/accuracy.jsonl"))
    args = parser.parse_args()
    th.set_num_threads(1)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.touch()
    done = {(row["check"], row["seed"]) for row in map(json.loads, args.out.read_text().splitlines())}
    for name in args.only:
        check, n_seeds = CHECKS[name]
        for seed in range(FIRST_SEED, FIRST_SEED + n_seeds):
            if (name, seed) not in done:
                line = json.dumps({"check": name, "seed": seed, **check(seed)})
                print(line, flush=True)
                with args.out.open("a") as file:
                    print(line, file=file)


if __name__ == "__main__":
    main()
