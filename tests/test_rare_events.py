"""The model-free generating function, against closed forms and the exact solver."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv

from sb3_nesm import envs, estimate_scgf, exact
from sb3_nesm.rare_events import SCGFEstimate, table
from sb3_nesm.rare_events.simulation import simulate

QUICK = {"seed": 0, "max_gradient_steps": 512}


@pytest.fixture(params=["table", "network"])
def route(request, monkeypatch):
    """Run a test on a small task twice: as it is, and as if its observations were too many for a table."""
    if request.param == "network":
        monkeypatch.setattr(table, "MAX_OBSERVATIONS", 0)


class AR1(gym.Env):
    """x' = a x + a unit Gaussian, and r = x + a unit Gaussian. So λ(s) = s² (1 + 1 / (1 − a)²) / 2."""

    observation_space = spaces.Box(-np.inf, np.inf, (1,))
    action_space = spaces.Discrete(1)

    def __init__(self, a):
        self.a = a

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = 0.0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.x = self.a * self.x + self.np_random.standard_normal()
        return np.array([self.x], np.float32), self.x + self.np_random.standard_normal(), False, False, {}


class Paid(gym.Env):
    """Pays the sum of the action, and observes noise."""

    def __init__(self, action_space, observation_space=None):
        self.action_space, self.observation_space = action_space, observation_space or spaces.Discrete(2, start=3)
        self.observation_space.seed(0)

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.observation_space.sample(), np.sum(action), False, False, {}


def two_states(**kwargs):
    return envs.FiniteMDP([[[0.9, 0.1]], [[0.2, 0.8]]], [0.0, 1.0], **kwargs)


def star(staying):
    """A hub leads to traps, and each of them holds the walker with its own probability. Every move pays 1."""
    n = len(staying) + 1
    moves = np.diag([0.0, *staying])
    moves[0, 1:], moves[1:, 0] = 1 / (n - 1), 1 - np.array(staying)
    return envs.FiniteMDP(moves[:, None], (1 - np.eye(n))[:, None])


def mean_reward(env, policy=None):
    return simulate(env, policy, 1000, 0, 0.0, seed=0).rewards.mean()


def assert_close(estimate, truth, share):
    """Each error is within its bar, and the bars are tight enough for that to mean something."""
    assert estimate.supported.all()
    assert (abs(estimate.scgf - truth) <= 3.5 * estimate.stderr).all()
    assert (estimate.stderr <= share * np.abs(truth)).all()


def test_lattice_gas():
    gas, tilts = gym.make("LatticeGas-v0"), [-1, 0, 1, 2]
    estimate = estimate_scgf("LatticeGas-v0", tilts, 200_000, seed=0)
    truth = exact.scgf(gas, tilts=tilts)
    assert (abs(estimate.scgf - truth) <= 0.005 + 0.03 * abs(truth)).all()
    assert_close(estimate, truth, 0.07)
    assert estimate.scgf[1] == estimate.stderr[1] == 0
    assert estimate.mean_rate == pytest.approx(25 / 90, abs=0.004)
    rates = [0.1, 0.5, 0.7]
    errors = estimate.rate_function(rates) - exact.rate_function(gas, rates=rates)
    assert (abs(errors) <= np.minimum(3.5 * estimate.rate_function_stderr(rates), 0.02)).all()


def test_tied_states_are_pooled_without_bias():
    """The luckiest of these 20 traps would make λ about 0.017 too high."""
    env = star([0.9] * 20)
    estimates = [estimate_scgf(env, [-2], 20_000, seed=seed) for seed in range(12)]
    errors = np.array([estimate.scgf[0] for estimate in estimates]) - exact.scgf(env, tilts=-2)
    assert abs(errors.mean()) < 0.003 and errors.std() < 0.005
    assert 0.4 < np.sqrt(np.mean((errors / [estimate.stderr[0] for estimate in estimates]) ** 2)) < 1.6


def test_a_state_that_stands_out_is_not_pooled():
    env = star([0.8] * 9 + [0.88])
    assert_close(estimate_scgf(env, [-2], 30_000, seed=0), exact.scgf(env, tilts=[-2]), 0.07)


def test_the_table_corrects_its_bias():
    """With 50 steps from each of 100 states, the empirical matrix's eigenvalue is too high by half a standard error."""
    env = envs.FiniteMDP((0.5 * np.eye(100) + 0.005)[:, None], np.eye(100)[:, None])
    estimates = [estimate_scgf(env, [0.4], 5000, seed=seed) for seed in range(24)]
    deviations = [(estimate.scgf[0] - exact.scgf(env, tilts=0.4)) / estimate.stderr[0] for estimate in estimates]
    assert abs(np.mean(deviations)) < 0.4


def test_the_data_choose_the_route():
    def part(env):
        return table.recurrent_part(simulate(env, None, 1000, 0, 0.0, seed=0))

    assert part(AR1(0.5)) is None
    assert part(gym.wrappers.TransformObservation(AR1(0.5), np.round, None)) is not None
    # With the time in the observation, each one repeats but none leads back to itself.
    assert part(gym.wrappers.TimeAwareObservation(gym.wrappers.TimeLimit(Paid(spaces.Discrete(1)), 5))) is None
    left_for_good = part(envs.FiniteMDP([[[0, 1, 0]], [[0, 0.5, 0.5]], [[0, 0.5, 0.5]]], [5.0, 0.0, 1.0], start=0))
    assert len(left_for_good.observations) == 2 and len(left_for_good.rewards) == 999


def test_a_table_refuses_tilts_beyond_the_data():
    with pytest.warns(UserWarning, match="At -2, -1000 the run holds too few"):
        estimate = estimate_scgf(envs.LatticeGas(), [0.3, -2, -1e3], 10_000, seed=0)
    assert estimate.supported.tolist() == [True, False, False]


def test_continuous_states_and_tilts_beyond_the_data():
    tilts = np.array([0.2, -0.25, 1, -3, 1e3, 1e300])
    with pytest.warns(UserWarning, match="At 1, -3, 1000, 1e.300 the run holds too few") as caught:
        estimate = estimate_scgf(AR1(0.5), tilts, 30_000, **QUICK)
    assert len(caught) == 1
    assert estimate.supported.tolist() == [True, True, False, False, False, False]
    assert np.isnan(estimate.scgf[2:]).all() and np.isnan(estimate.stderr[2:]).all()
    assert (abs(estimate.scgf[:2] - 2.5 * tilts[:2] ** 2) <= 3.5 * estimate.stderr[:2]).all()
    assert (estimate.stderr[:2] < 0.01).all()
    assert estimate.rate_function(0.5) == pytest.approx(0.5**2 / 10, abs=0.007)
    assert np.isnan(estimate.rate_function([-5, 5])).all()


def test_a_hidden_state_is_refused(route):
    blind = gym.wrappers.TransformObservation(AR1(0.8), lambda obs: 0, spaces.Discrete(1))
    with pytest.warns(UserWarning, match="Markov"):
        assert not estimate_scgf(blind, [0.2], 20_000, **QUICK).supported.any()


def test_a_policy_and_rewards_in_odd_units():
    mdp, policy, tilts = envs.random_mdp(), [0.7, 0.2, 0.1], np.array([-2, 1e-9, 2])
    env = gym.wrappers.TransformReward(mdp, lambda reward: 1e6 * (reward + 1e3))
    estimate = estimate_scgf(env, tilts / 1e6, 20_000, policy, **QUICK)
    errors = estimate.scgf - 1e3 * tilts - exact.scgf(mdp, tilts=tilts, policy=policy)
    assert (abs(errors) <= 3.5 * estimate.stderr).all() and (estimate.stderr < 0.01 * abs(tilts)).all()


def test_a_time_limit_is_no_ending(route):
    env, tilts = gym.wrappers.TimeLimit(two_states(start=0), 5), [-1, 0.1, 10]
    estimate = estimate_scgf(env, tilts, 20_000, **QUICK)
    assert_close(estimate, exact.scgf(env, tilts=tilts), 0.05)
    assert estimate.mean_rate == pytest.approx(1 / 3, abs=0.03)  # the run itself averages 0.15


def test_a_termination_is_a_delay_and_a_restart(route):
    lake, tilts, ending = gym.make("FrozenLake-v1", desc=["SF", "HG"]), [-1, 1], {"reset_delay": 7, "reset_reward": 0.5}
    truth = exact.scgf(exact.from_env(lake, **ending), tilts=tilts)
    assert_close(estimate_scgf(lake, tilts, 15_000, **ending, **QUICK), truth, 0.03)


def test_durations_and_the_seed(route):
    env, tilts, state = envs.maintenance(), [-1, 0.5], th.get_rng_state()
    first, second = (estimate_scgf(env, tilts, 10_000, **QUICK) for _ in range(2))
    assert_close(first, exact.scgf(env, tilts=tilts), 0.06)
    assert np.array_equal(first.scgf, second.scgf) and th.equal(state, th.get_rng_state())


def test_a_constant_reward():
    with pytest.warns(UserWarning, match="no fluctuations"):
        estimate = estimate_scgf(envs.FiniteMDP([[[1.0]]], [2.0]), [-1, 3], 1000)
    assert estimate.scgf.tolist() == [-2, 6]
    np.testing.assert_equal(estimate.rate_function([2, 2.1]), [0, np.nan])


def test_the_legendre_transform_of_a_parabola():
    s, ones = np.array([2.0, -1.0, 1.0, 3.0]), np.ones(4)
    estimate = SCGFEstimate(s, s**2 / 2, 0.01 * abs(s), 0 * ones, s, ones, s < 3, 0.0)
    x = np.array([[-1, 0], [0.3, 1.5]])
    np.testing.assert_allclose(estimate.rate_function(x), x**2 / 2, atol=1e-5)
    np.testing.assert_allclose(estimate.rate_function_stderr(x), 0.01 * abs(x), atol=1e-4)
    assert np.isnan(estimate.rate_function([-1.1, 2.1, np.inf])).all()
    with pytest.raises(ValueError, match="NaN"):
        estimate.rate_function([np.nan])


def test_forms_of_policy():
    env, rng = Paid(spaces.Discrete(2, start=1)), np.random.default_rng(0)
    assert mean_reward(env) == pytest.approx(1.5, abs=0.06)
    assert mean_reward(env, lambda obs: [0.2, 0.8]) == pytest.approx(1.8, abs=0.06)
    assert mean_reward(env, lambda obs: 1 + (rng.random() < 0.2)) == pytest.approx(1.2, abs=0.06)
    assert mean_reward(Paid(spaces.MultiBinary(3))) == pytest.approx(1.5, abs=0.1)
    env.action_masks = lambda: [False, True]
    assert mean_reward(env) == 2

    box = Paid(spaces.Box(1, 3, (1,)))
    assert mean_reward(box) == pytest.approx(2, abs=0.06)
    assert mean_reward(box, lambda obs: [7.0]) == 3


def test_a_model_as_the_policy():
    env = Paid(spaces.Discrete(2), spaces.Discrete(3))
    model = PPO("MlpPolicy", env, seed=0, device="cpu")
    model.policy.action_net.bias.data = th.tensor([0.1, 0.9]).log()
    assert mean_reward(env, model) == pytest.approx(0.9, abs=0.04)


def test_nested_observations(route):
    space = spaces.Dict(a=spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(2)]), b=spaces.MultiDiscrete([2, 2]))
    tilts = np.array([-1.0, 1.0])
    estimate = estimate_scgf(Paid(spaces.Discrete(2), space), tilts, 4000, **QUICK)
    assert_close(estimate, np.log((1 + np.exp(tilts)) / 2), 0.04)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"tilts": []}, "tilts"),
        ({"tilts": [np.nan]}, "tilts"),
        ({"tilts": [[1.0]]}, "tilts"),
        ({"tilts": "wide"}, "tilts"),
        ({"n_steps": 10}, "n_steps"),
        ({"reset_delay": -1}, "reset_delay"),
        ({"reset_reward": np.inf}, "reset_reward"),
        ({"max_gradient_steps": 1}, "max_gradient_steps"),
        ({"policy": [0.5, 0.5]}, "1 probabilities"),
        ({"policy": [0.5]}, "1 probabilities"),
        ({"policy": lambda obs: 4}, "no action"),
        ({"policy": "greedy"}, "`policy` must be"),
        ({"env": DummyVecEnv([two_states])}, "one Gymnasium environment"),
        ({"env": Paid(spaces.Box(-np.inf, np.inf))}, "unbounded"),
        ({"env": gym.wrappers.TransformReward(two_states(), lambda reward: np.nan)}, "reward is NaN at step 0"),
        ({"env": AR1(np.nan)}, "reward is NaN"),
        ({"env": gym.wrappers.TransformObservation(AR1(0), lambda obs: obs + np.inf, None)}, "observation is infinite"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        estimate_scgf(**{"env": two_states(), "tilts": [1], "n_steps": 10**9} | arguments)
