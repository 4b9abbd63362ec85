"""
One choice: +1 for ever, or 1000 once and then −1 for ever. A discount takes the 1000.

    python examples/heaven_and_hell.py
"""

import argparse

import gymnasium as gym
from stable_baselines3 import DQN

from sb3_nesm import EVAL, exact

CHOICES = ("hell", "heaven")

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=40_000)
steps = parser.parse_args().steps

env = gym.make("HeavenAndHell-v0")
print(f"The average reward prefers {CHOICES[exact.solve(env).policy[0].argmax()]}.")
print(f"Every discount below {exact.critical_gamma(env):.4f} prefers hell.")
for model in EVAL("MlpPolicy", env, seed=0), DQN("MlpPolicy", env, target_update_interval=100, seed=0):
    choice, _ = model.learn(steps).predict(0, deterministic=True)
    print(f"After {steps:,} steps {type(model).__name__} chooses {CHOICES[choice]}.")
