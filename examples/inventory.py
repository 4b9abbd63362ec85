"""
Lost-sales inventory: EVAL against the textbook base-stock rule, from scratch and starting from that rule.

    python examples/inventory.py
"""

import argparse
from functools import partial

from sb3_nesm import EVAL, envs, exact

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=100_000)
steps = parser.parse_args().steps

env = envs.LostSalesInventory(lead_time=4)
rule = partial(env.base_stock, level=env.best_base_stock_level())
print(f"{'Cost per step':<22}{'final':>7}{'in training':>13}")
print(f"{'The optimum':<22}{-exact.optimal_rate(env):7.3f}")
print(f"{'The best base stock':<22}{-exact.policy_rate(env, rule):7.3f}")
for name, prior in ("EVAL from scratch", None), ("EVAL from the rule", rule):
    model = EVAL("MlpPolicy", env, prior=prior, seed=0).learn(steps)
    print(f"{name:<22}{-exact.policy_rate(env, model):7.3f}{-model.replay_buffer.rewards[:steps].mean():13.3f}")
