"""The learner against the exact solver, and on tasks with a known best score."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_nesm import EVAL, PAPER, PPICallback, envs, exact


def centred(x):
    return x - x.mean()


def test_the_defaults_solve_cartpole():
    model = EVAL("MlpPolicy", "CartPole-v1", seed=0).learn(10_000)
    assert evaluate_policy(model, make_vec_env("CartPole-v1", 10, seed=1))[0] >= 475


@pytest.mark.parametrize(("risk", "time_limit", "n_envs"), [(0, None, 1), (1, None, 1), (-0.5, None, 4), (0, 7, 4)])
def test_a_random_mdp_matches_the_solver(risk, time_limit, n_envs):
    def make():
        return gym.wrappers.TimeLimit(envs.random_mdp(seed=3), time_limit or 10**9)

    solution, states = exact.solve(make(), beta=2, risk=risk), np.arange(6)
    model = EVAL("MlpPolicy", make_vec_env(make, n_envs), beta=2, risk=risk, seed=0).learn(20_000)
    assert model.theta == pytest.approx(solution.theta, abs=0.02)
    assert model.action_probabilities(states) == pytest.approx(solution.policy, abs=0.03)
    assert centred(model.log_u(states)) == pytest.approx(centred(2 * solution.q), abs=0.15)


@pytest.mark.parametrize("beta", [0.2, "auto"])
def test_ppi_reaches_the_unregularised_optimum(beta):
    env = envs.random_mdp(seed=4)
    model = EVAL("MlpPolicy", env, beta=beta, seed=0).learn(20_000, callback=PPICallback())
    best = exact.solve(env)
    assert model.theta == pytest.approx(best.theta, abs=0.03)
    assert exact.policy_rate(env, model, deterministic=False) >= best.theta - 0.01
    if beta != "auto":  # log u is β times the differential value, and not flat
        assert centred(model.log_u(np.arange(6))) == pytest.approx(centred(beta * best.q), abs=0.1)


def test_the_papers_method_learns_the_eigenvector_of_a_maze():
    maze = envs.Maze(["S.#", "..G"])
    solution = exact.solve(maze, beta=PAPER["beta"], risk=1)
    model = EVAL("MlpPolicy", maze, seed=0, **PAPER).learn(10_000)
    assert model.theta == pytest.approx(solution.theta, abs=0.01)
    assert centred(model.log_u(maze.observations)) == pytest.approx(centred(PAPER["beta"] * solution.q), abs=0.05)


@pytest.mark.parametrize(("delay", "price"), [(0, 0), (5, 0), (2, -1)])
def test_an_ending_is_a_delay_and_a_restart(delay, price):
    lake = gym.make("FrozenLake-v1", desc=["SF", "HG"])
    solution = exact.solve(exact.from_env(lake, reset_delay=delay, reset_reward=price), beta=5)
    model = EVAL("MlpPolicy", lake, beta=5, reset_delay=delay, reset_reward=price, seed=0).learn(8000)
    assert model.theta == pytest.approx(solution.theta, abs=0.015)


def test_heaven_is_chosen_over_many_short_calls_where_dqn_chooses_hell():
    model = EVAL("MlpPolicy", "HeavenAndHell-v0", seed=0)
    for _ in range(35):
        model.learn(288)
    dqn = DQN("MlpPolicy", "HeavenAndHell-v0", learning_rate=3e-3, target_update_interval=100, seed=0).learn(6000)
    assert (model.predict(0, deterministic=True)[0], dqn.predict(0, deterministic=True)[0]) == (1, 0)
    assert model.theta == pytest.approx(1, abs=0.03)


def test_access_control():
    env = envs.AccessControl()
    model = EVAL("MlpPolicy", env, seed=0).learn(40_000)
    assert exact.policy_rate(env, model) >= 0.995 * exact.optimal_rate(env)


def test_durations_make_theta_a_reward_per_unit_of_time():
    task, unit = envs.maintenance(), 3600
    env = envs.FiniteMDP(task.P, task.R, start=0, durations=unit * task.durations)
    best, per_step = exact.solve(env), exact.solve(env.P, env.R)
    model = EVAL("MlpPolicy", env, seed=0).learn(30_000)
    assert exact.policy_rate(env, model) == pytest.approx(best.theta)
    assert exact.policy_rate(env, per_step.policy) < 0.95 * best.theta
    assert model.theta == pytest.approx(best.theta, rel=0.02)


@pytest.mark.parametrize("risk", [-0.35, -0.55])
def test_the_route_switches_at_the_solvers_risk(risk):
    env = envs.safe_or_risky()
    route = exact.solve(env, beta=1, risk=risk).policy[0].argmax()
    assert route == (risk > -0.446)
    assert EVAL("MlpPolicy", env, beta=1, risk=risk, seed=0).learn(12_000).predict(0, deterministic=True)[0] == route


@pytest.mark.parametrize(("gain", "offset"), [(1e6, 0), (1e-6, 0), (1, 1e4)])
def test_the_rewards_units_and_origin_do_not_matter(gain, offset):
    env = envs.random_mdp(seed=5)
    changed = gym.wrappers.TransformReward(env, lambda reward: gain * reward + offset)
    model = EVAL("MlpPolicy", changed, seed=0).learn(8000)
    best = exact.solve(env)
    assert np.array_equal(model.predict(np.arange(6), deterministic=True)[0], best.policy.argmax(1))
    assert (model.theta - offset) / gain == pytest.approx(best.theta, abs=0.05)


def test_a_hundred_short_calls_learn_as_one_long_one():
    env = envs.random_mdp(seed=6)
    short, long = EVAL("MlpPolicy", envs.random_mdp(seed=6), seed=0), EVAL("MlpPolicy", env, seed=0).learn(6400)
    short.learn(64)
    for _ in range(99):
        short.learn(64, reset_num_timesteps=False)
    assert np.array_equal(short.log_u(np.arange(6)), long.log_u(np.arange(6))) and short.theta == long.theta
    assert exact.policy_rate(env, short) == pytest.approx(exact.optimal_rate(env), abs=0.005)


def test_optimism_finds_the_far_end_of_the_cliff():
    model = EVAL("MlpPolicy", "CliffWalking-v1", seed=0).learn(15_000)
    assert exact.policy_rate(gym.make("CliffWalking-v1"), model) == pytest.approx(-13 / 113)
