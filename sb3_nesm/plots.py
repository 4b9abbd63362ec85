"""Pictures of exact and learned solutions. Each function returns a matplotlib figure."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from sb3_nesm import exact
from sb3_nesm.envs.maze import MOVES

try:
    from matplotlib import pyplot as plt
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator, NullLocator
except ImportError as error:
    raise ImportError("The plots need matplotlib, which comes with the [plots] extra") from error

REFERENCE_LINE: dict[str, Any] = {"color": "0.4", "linestyle": "--", "linewidth": 1}


def plot_rate_function(rates: Any, costs: Any, ax: Axes | None = None, **style: Any) -> Figure:
    """
    Draw a rate function, exact or estimated. Infinite values are left out.

    :param rates: The values of x
    :param costs: I(x) at each
    :param ax: Axes to add the curve to, such as ``figure.axes[0]`` of an earlier call
    :param style: Arguments of ``Axes.plot``, such as ``label``
    """
    ax = ax or _subplots()[1][0]
    ax.plot(rates, np.where(np.isfinite(costs), costs, np.nan), **style)
    ax.set(xlabel="average reward x", ylabel="rate function I(x)")
    if "label" in style:
        ax.legend(frameon=False)
    return _figure_of(ax)


def plot_scgf(tilts: Any, scgf: Any, stderr: Any = None, ax: Axes | None = None, **style: Any) -> Figure:
    """
    Draw a scaled cumulant generating function: a curve, or points with bars of two standard errors.

    :param tilts: The values of s
    :param scgf: λ(s) at each
    :param stderr: The standard error at each, for an estimate
    :param ax: Axes to add it to
    :param style: Arguments of ``Axes.errorbar``, such as ``label``
    """
    ax = ax or _subplots()[1][0]
    bars: dict[str, Any] = {} if stderr is None else {"yerr": 2 * np.asarray(stderr), "fmt": "o", "capsize": 3}
    ax.errorbar(tilts, scgf, **(bars | style))
    ax.set(xlabel="tilt s", ylabel="generating function λ(s)")
    if "label" in style:
        ax.legend(frameon=False)
    return _figure_of(ax)


def plot_grid(solution: exact.Solution | exact.DiscountedSolution, grid: Any, moves: Any = MOVES) -> Figure:
    """
    Draw the value, the policy and the occupancy of a solution on a grid.

    :param solution: An exact solution
    :param grid: The state of each cell with −1 for a wall, as in ``Maze.grid``; or the tuple (rows, columns), if the
        states are the cells in reading order
    :param moves: The (row, column) step of each action. The default is left, down, right, up.
    """
    grid = np.arange(np.prod(grid)).reshape(grid) if isinstance(grid, tuple) else np.asarray(grid)
    n_states, n_actions = solution.policy.shape
    if grid.ndim != 2 or grid.max() >= n_states or np.shape(moves) != (n_actions, 2):
        raise ValueError(f"grid must be a table of states below {n_states}, and moves must have {n_actions} pairs")
    figure, axes = _subplots(3, width=3.8)
    panels = [
        ("value", solution.values, "viridis"),
        ("policy", np.zeros(n_states), "Greys"),
        ("occupancy", solution.occupancy.sum(axis=1), "Oranges"),
    ]
    for ax, (title, values, colours) in zip(axes, panels, strict=True):
        colour_map = plt.get_cmap(colours).with_extremes(bad="0.6")
        lowest = None if title == "value" else 0
        image = ax.imshow(np.where(grid >= 0, values[grid], np.nan), cmap=colour_map, vmin=lowest)
        ax.set(title=title, xticks=[], yticks=[])
        if title != "policy":
            figure.colorbar(image, ax=ax, shrink=0.7)
    rows, columns = np.nonzero(grid >= 0)
    for (down, right), shares in zip(moves, solution.policy[grid[rows, columns]].T, strict=True):
        shown = shares > 0.01
        arrows = columns[shown], rows[shown], right * shares[shown], down * shares[shown]
        axes[1].quiver(*arrows, angles="xy", scale_units="xy", scale=2.2, units="xy", width=0.04)
    return figure


def plot_beta_sweep(solutions: Sequence[exact.Solution], state: int | None = None) -> Figure:
    """
    Draw θ and the policy as β grows.

    :param solutions: Solutions of one MDP at rising, finite values of β
    :param state: The state whose policy is drawn. By default, the one where it changes most.
    """
    figure = _plot_sequence([solution.beta for solution in solutions], solutions, state)
    for ax in figure.axes:
        ax.set(xlabel="β", xscale="log")
    return figure


def plot_ppi(iterates: Sequence[exact.Solution], state: int | None = None) -> Figure:
    """
    Draw θ and the policy over the iterations of PPI.

    :param iterates: The result of ``exact.ppi``
    :param state: The state whose policy is drawn. By default, the one where it changes most.
    """
    figure = _plot_sequence(range(1, len(iterates) + 1), iterates, state)
    for ax in figure.axes:
        ax.set(xlabel="PPI iteration")
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    return figure


def plot_discounting(P: Any, R: Any = None, gammas: Any = None, start: Any = None, ax: Axes | None = None) -> Figure:
    """
    Draw the rate that the best discounted policy earns against γ, and mark the γ below which it is wrong.

    :param P: As in ``exact.solve``, as are ``R`` and ``start``
    :param gammas: Rising values of γ. By default, from 0.5 to well past the critical one.
    :param ax: Axes to draw on
    """
    optimum = exact.solve(P, R, start=start)
    critical = exact.critical_gamma(optimum.mdp)
    if gammas is None:
        gammas = 1 - np.geomspace(0.5, np.clip((1 - critical) / 20, 1e-6, 1e-3), 80)
    earned = [exact.solve_discounted(optimum.mdp, gamma=gamma).reward_rate for gamma in gammas]
    ax = ax or _subplots()[1][0]
    ax.axhline(optimum.theta, label="optimum", **REFERENCE_LINE)
    ax.step(gammas, earned, where="mid", label="best discounted policy")
    if 0 < critical < 1:
        ax.axvline(critical, color="C3", linestyle=":", label=f"wrong below γ = {critical:.4g}")
    ax.set(xlabel="discount γ", ylabel="long-run reward rate", xscale="logit")
    ticks = [tick for tick in (0.1, 0.5, *(1 - 0.1 ** np.arange(1, 7))) if min(gammas) <= tick <= max(gammas)]
    ax.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    ax.xaxis.set_minor_locator(NullLocator())
    ax.legend(frameon=False)
    return _figure_of(ax)


def _plot_sequence(positions: Sequence[float], solutions: Sequence[exact.Solution], state: int | None) -> Figure:
    mdp = solutions[0].mdp
    policies = np.array([solution.policy for solution in solutions])
    if state is None:
        state = int(np.ptp(policies, axis=0).sum(axis=1).argmax())
    figure, (left, right) = _subplots(2)
    left.axhline(exact.solve(mdp).theta, label="optimum", **REFERENCE_LINE)
    left.plot(positions, [solution.theta for solution in solutions], label="θ")
    left.plot(positions, [exact.policy_rate(mdp, policy) for policy in policies], label="what the policy earns")
    left.set(ylabel="reward rate")
    right.plot(positions, policies[:, state], label=[f"action {action}" for action in range(mdp.n_actions)])
    right.set(ylabel=f"probability in state {state}", ylim=(-0.03, 1.03))
    for ax in (left, right):
        ax.legend(frameon=False)
    return figure


def _subplots(n_panels: int = 1, width: float = 4.8) -> tuple[Figure, list[Axes]]:
    figure = plt.figure(figsize=(width * n_panels, 3.3), layout="constrained")
    return figure, [figure.add_subplot(1, n_panels, panel + 1) for panel in range(n_panels)]


def _figure_of(ax: Axes) -> Figure:
    assert ax.figure is not None
    return ax.figure.figure
