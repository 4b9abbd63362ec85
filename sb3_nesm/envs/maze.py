"""A grid maze that restarts at its goal."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from sb3_nesm.envs.finite_mdp import FiniteMDP

LAYOUT = (
    "S..#.",
    ".#...",
    ".#.#.",
    "...#G",
)
#: Row and column step of the actions left, down, right and up. The order is FrozenLake's.
MOVES = np.array([(0, -1), (1, 0), (0, 1), (-1, 0)])


class Maze(FiniteMDP):
    """
    Move left (0), down (1), right (2) or up (3). Any action at the goal pays 1 and returns to the start.

    The states are the open cells. ``grid`` holds the state of each cell, and −1 for a wall.

    :param layout: Rows of ``S`` (the one start), ``G`` (a goal), ``#`` (a wall) and ``.``
    :param slip: Probability that a move goes in a uniformly drawn direction instead
    :param render_mode: Ignored
    """

    def __init__(self, layout: Sequence[str] = LAYOUT, slip: float = 0.0, render_mode: str | None = None) -> None:
        text = "".join(layout)
        if len(set(map(len, layout))) != 1 or text.count("S") != 1 or not set(text) <= set("SG#."):
            raise ValueError("layout must be rows of equal length, made of 'G', '#', '.' and exactly one 'S'")
        if not 0 <= slip <= 1:
            raise ValueError(f"slip must be from 0 to 1, not {slip}")
        cells = np.array([list(row) for row in layout])
        is_open = cells != "#"
        states = np.arange(is_open.sum())
        self.grid = np.full(cells.shape, -1)
        self.grid[is_open] = states
        start, is_goal = int(self.grid[cells == "S"][0]), cells[is_open] == "G"

        ahead = np.argwhere(is_open)[:, None] + MOVES + 1
        targets = np.pad(self.grid, 1, constant_values=-1)[ahead[..., 0], ahead[..., 1]]
        targets = np.where(targets < 0, states[:, None], targets)
        targets[is_goal] = start
        moves = sparse.eye_array(len(states), format="csr")[targets.ravel()]
        directions = sparse.kron(sparse.eye_array(len(states)), (1 - slip) * np.eye(4) + slip / 4, format="csr")
        super().__init__(directions @ moves, np.outer(is_goal, np.ones(4)), start, render_mode=render_mode)
