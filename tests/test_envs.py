"""The bundled environments follow Gymnasium's API, and step as their own arrays say."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from pytest import approx
from scipy import sparse

from sb3_nesm import envs, exact

FINITE = [
    envs.AccessControl,
    envs.LatticeGas,
    lambda: envs.LostSalesInventory(1),
    lambda: envs.LostSalesInventory(3),
    lambda: envs.Maze(slip=0.2),
    envs.forest,
    envs.maintenance,
    envs.random_mdp,
    envs.safe_or_risky,
    envs.two_loops,
]


@pytest.mark.filterwarnings("ignore:.*symmetric and normalized")
@pytest.mark.parametrize("make", [*FINITE, envs.heaven_and_hell, envs.NoisyLQR])
def test_gymnasium_api(make):
    env = pickle.loads(pickle.dumps(make()))
    check_env(env, skip_render_check=True)


@pytest.mark.parametrize("name", ["AccessControl", "HeavenAndHell", "LatticeGas", "LostSalesInventory", "NoisyLQR"])
def test_only_heaven_and_hell_has_a_time_limit(name):
    assert gym.make(f"{name}-v0").spec.max_episode_steps == (100 if name == "HeavenAndHell" else None)


@pytest.mark.parametrize("make", FINITE)
def test_steps_follow_the_arrays(make):
    env = make()
    solution = exact.solve(env, beta=1)
    index = {observation.tobytes(): state for state, observation in enumerate(env.observations)}
    cumulative, draws = solution.policy.cumsum(axis=1), np.random.default_rng(1).random(20_000)
    state = index[np.asarray(env.reset(seed=0)[0]).tobytes()]
    assert env.start[state] > 0
    steps = []
    for draw in draws:
        action = np.searchsorted(cumulative[state, :-1], draw)
        observation, reward, terminated, truncated, info = env.step(action)
        assert not (terminated or truncated)
        row, state = state * env.action_space.n + action, index[np.asarray(observation).tobytes()]
        steps.append((row, state, reward, info.get("duration", 1)))
    rows, states, rewards, durations = map(np.array, zip(*steps, strict=True))
    assert (solution.P[rows, states] > 0).all()
    assert rewards.sum() / durations.sum() == approx(solution.reward_rate, rel=0.03, abs=0.01)


def test_any_arrays_make_an_environment():
    P, R = sparse.csr_array([[0, 1.0], [1, 0]]), sparse.csr_array([[0, 2.0], [0, 0]])
    env = gym.make("FiniteMDP-v0", P=P, R=R, start=0, durations=[3, 4])
    env.reset(seed=0)
    assert [env.step(0), env.step(0)] == [(1, 2, False, False, {"duration": 3}), (0, 0, False, False, {"duration": 4})]
    assert exact.optimal_rate(env) == approx(2 / 7)


def test_best_base_stock_level():
    env = envs.LostSalesInventory(2)
    rates = [exact.policy_rate(env, env.base_stock(env.observations, level)) for level in range(env.capacity + 3)]
    assert env.best_base_stock_level() == np.argmax(rates)
    assert env.base_stock([3.0, 5.0], 12) == 4


def test_the_riccati_controller_earns_the_optimum():
    env = envs.NoisyLQR()
    observation, rewards = env.reset(seed=0)[0], []
    for _ in range(30_000):
        observation, reward, *_ = env.step(env.optimal_action(observation))
        rewards.append(reward)
    assert np.mean(rewards) == approx(exact.optimal_rate(env), rel=0.03)


def test_a_bad_controller_stays_in_bounds():
    env = envs.NoisyLQR()
    env.reset(seed=0)
    assert all(env.step([1e9])[0] in env.observation_space for _ in range(100))


@pytest.mark.parametrize("make", [envs.forest, envs.LostSalesInventory, envs.LatticeGas])
def test_an_action_out_of_range_raises(make):
    env = make()
    for action in (-1, env.action_space.n):
        with pytest.raises(ValueError, match="action"):
            env.step(action)


@pytest.mark.parametrize(
    "make",
    [
        lambda: envs.AccessControl(free_probability=2),
        lambda: envs.LatticeGas(5, 5),
        lambda: envs.LostSalesInventory(0),
        lambda: envs.LostSalesInventory(penalty=0),
        lambda: envs.Maze(["..G"]),
        lambda: envs.FiniteMDP(np.ones((2, 2)), [0, 1]),
    ],
)
def test_bad_arguments_raise(make):
    with pytest.raises(ValueError):
        make()
