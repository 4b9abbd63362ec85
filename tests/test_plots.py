"""Each picture draws the numbers that it was given, and renders."""

import gymnasium as gym
import numpy as np
import pytest
from pytest import approx

from sb3_nesm import envs, exact

plt = pytest.importorskip("matplotlib.pyplot")
plots = pytest.importorskip("sb3_nesm.plots")


@pytest.fixture(autouse=True)
def render_and_close():
    plt.switch_backend("agg")
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()
    plt.close("all")


def test_rate_functions_share_axes_and_skip_infinity():
    figure = plots.plot_rate_function([0, 1, 2], [1, 0, np.inf], label="exact")
    assert plots.plot_rate_function([0, 1], [1.1, 0], ax=figure.axes[0], marker="o") is figure
    assert figure.axes[0].lines[0].get_ydata() == approx([1, 0, np.nan], nan_ok=True)
    assert len(figure.axes[0].lines) == 2


def test_scgf_bars_are_two_standard_errors():
    figure = plots.plot_scgf([0, 1], [0, 2], stderr=[0, 0.25], label="learned")
    assert figure.axes[0].collections[0].get_segments()[1][:, 1] == approx([1.5, 2.5])


def test_grid():
    maze = envs.Maze()
    solution = exact.solve(maze, beta=20)
    drawn = plots.plot_grid(solution, maze.grid).axes[0].images[0].get_array()
    assert drawn.compressed() == approx(solution.values)
    plots.plot_grid(exact.solve(gym.make("FrozenLake-v1")), (4, 4))
    with pytest.raises(ValueError, match="grid"):
        plots.plot_grid(solution, (9, 9))


def test_beta_sweep_and_ppi():
    env = envs.forest()
    sweep, iterates = [exact.solve(env, beta=beta) for beta in (0.1, 1, 10)], exact.ppi(env, n_iterations=3)
    for figure, solutions in ((plots.plot_beta_sweep(sweep), sweep), (plots.plot_ppi(iterates, state=1), iterates)):
        assert figure.axes[0].lines[1].get_ydata() == approx([solution.theta for solution in solutions])


def test_discounting():
    _, earned, critical = plots.plot_discounting(envs.two_loops()).axes[0].lines
    assert earned.get_ydata()[[0, -1]] == approx([0.2, 0.4])
    assert critical.get_xdata()[0] == approx(0.5**0.25)
