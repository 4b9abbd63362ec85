"""
Tasks with a known optimum. Importing this package registers them with Gymnasium.

Every finite one has ``P``, ``R``, ``start``, ``durations`` and ``observations`` (the observation of each state).
"""

import gymnasium as gym

from sb3_nesm.envs.access_control import AccessControl
from sb3_nesm.envs.finite_mdp import FiniteMDP
from sb3_nesm.envs.inventory import LostSalesInventory
from sb3_nesm.envs.lattice_gas import LatticeGas
from sb3_nesm.envs.lqr import NoisyLQR
from sb3_nesm.envs.maze import Maze
from sb3_nesm.envs.small import forest, heaven_and_hell, maintenance, random_mdp, safe_or_risky, two_loops

__all__ = [
    "AccessControl",
    "FiniteMDP",
    "LatticeGas",
    "LostSalesInventory",
    "Maze",
    "NoisyLQR",
    "forest",
    "heaven_and_hell",
    "maintenance",
    "random_mdp",
    "safe_or_risky",
    "two_loops",
]

gym.register("AccessControl-v0", "sb3_nesm.envs:AccessControl")
gym.register("FiniteMDP-v0", "sb3_nesm.envs:FiniteMDP")
gym.register("HeavenAndHell-v0", "sb3_nesm.envs:heaven_and_hell", max_episode_steps=100)
gym.register("LatticeGas-v0", "sb3_nesm.envs:LatticeGas")
gym.register("LostSalesInventory-v0", "sb3_nesm.envs:LostSalesInventory")
gym.register("NoisyLQR-v0", "sb3_nesm.envs:NoisyLQR")
