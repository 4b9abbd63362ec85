"""The head that decides one dimension after another."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from tasks import Matching, collect

from benchmarks.suite_tasks import Switches
from sb3_nesm import EVAL, PPICallback, envs, evaluate_rate, exact
from sb3_nesm.eval import ledger
from sb3_nesm.networks.local import own_numbers

SIZES, STATES = (3, 3, 3), np.arange(4)
MASK = np.array([1, 1, 0, 1, 1, 1, 0, 1, 1], dtype=bool)
SIDE_BY_SIDE = np.array([[0.2, 0.3, 0.5], [0.6, 0.4, 0.0], [0.3, 0.3, 0.4]])


def product(factors):
    return np.einsum("i,j,k->ijk", *factors).ravel()


class Split(gym.ActionWrapper):
    """A random MDP, whose rewards couple the dimensions, with its 27 actions as three choices."""

    def __init__(self, masked=False):
        super().__init__(envs.random_mdp(4, 27, seed=2))
        self.action_space = spaces.MultiDiscrete(SIZES)
        if masked:
            self.action_masks = lambda: MASK

    def action(self, action):
        return np.ravel_multi_index(action, SIZES)


JOINT_PRIOR = np.random.default_rng(0).dirichlet(np.full(27, 3)) * (np.arange(27) > 3)
JOINT_PRIOR /= JOINT_PRIOR.sum()


@pytest.mark.parametrize(
    ("arguments", "masked", "prior"),
    [
        ({}, False, None),
        ({"risk": 1}, False, None),
        ({"prior": JOINT_PRIOR}, False, JOINT_PRIOR),
        ({"prior": SIDE_BY_SIDE.ravel()}, True, product(SIDE_BY_SIDE * MASK.reshape(3, 3))),
    ],
)
def test_a_random_mdp_matches_the_solver(arguments, masked, prior):
    env, masks = Split(masked), np.tile(MASK, (4, 1)) if masked else None
    solution = exact.solve(
        env.unwrapped, beta=2, risk=arguments.get("risk", 0), prior=None if prior is None else prior / prior.sum()
    )
    model = EVAL("MlpPolicy", env, beta=2, seed=0, **arguments).learn(5000)
    assert model.policy.architecture["head"] == "factored"
    assert model.theta == pytest.approx(solution.theta, abs=0.03)
    probabilities = model.action_probabilities(STATES, masks)
    assert probabilities == pytest.approx(solution.policy, abs=0.04)

    drawn = model.predict(np.zeros(20_000, int), action_masks=np.tile(MASK, (20_000, 1)) if masked else None)[0]
    assert np.bincount(np.ravel_multi_index(drawn.T, SIZES), minlength=27) / 20_000 == pytest.approx(
        probabilities[0], abs=0.01
    )
    mask = MASK if masked else None
    assert model.log_u(1, [1, 0, 2], mask) == pytest.approx(model.log_u(1, None, mask)[11], abs=1e-4)


def test_ppi_reaches_the_unregularised_optimum():
    env = Split()
    model = EVAL("MlpPolicy", env, beta=0.5, seed=0).learn(6000, callback=PPICallback())
    best = exact.optimal_rate(env.unwrapped)
    assert exact.policy_rate(env.unwrapped, model.action_probabilities(STATES)) > best - 0.05
    assert model.theta == pytest.approx(best, abs=0.06)


def test_from_a_log_and_through_a_file(tmp_path):
    env = Split()
    model = EVAL("MlpPolicy", env, seed=0)
    model.add_transitions(*collect(env, 5000))
    model.train(3000)
    model.save(tmp_path / "model")
    actions = EVAL.load(tmp_path / "model").predict(STATES, deterministic=True)[0]
    assert (
        exact.policy_rate(env.unwrapped, np.ravel_multi_index(actions.T, SIZES))
        > exact.optimal_rate(env.unwrapped) - 0.05
    )


@pytest.mark.parametrize("paired", [False, True])
def test_eight_switches(paired):
    env = Switches(8, paired)
    model, bits = EVAL("MlpPolicy", env, seed=0).learn(4000), np.random.default_rng(0).integers(2, size=(500, 8))
    assert (env.reward(bits, model.predict(bits, deterministic=True)[0]) == env.most).all()


def test_a_dimension_owns_its_block_its_stride_and_what_is_left_over():
    assert own_numbers(7, 3).tolist() == [[0, 1, 0, 3, 6], [2, 3, 1, 4, 6], [4, 5, 2, 5, 6]]
    assert own_numbers(3, 3).tolist() == [[0], [1], [2]]
    assert own_numbers(1999, 1000).shape == (1000, 17)


def test_what_one_dimension_learns_serves_the_others():
    """Without the local network, this many switches take ten times as long."""
    env, bits = Switches(24), np.random.default_rng(0).integers(2, size=(200, 24))
    model = EVAL("MlpPolicy", env, seed=0).learn(1000)
    assert env.reward(bits, model.predict(bits, deterministic=True)[0]).mean() > 0.97 * 24


def test_the_local_network_stays_bounded_on_rare_states():
    local = EVAL("MlpPolicy", Switches(12), seed=0).learn(320).policy.online.local
    near, far = (local.forward(th.full((1, 12), size))[0].item() for size in (1e3, 1e6))
    assert near != 0 and far == pytest.approx(near, rel=0.05)


def test_theta_is_what_trials_earn_where_exploring_hardly_ever_takes_the_best_action(monkeypatch):
    monkeypatch.setattr(ledger, "LONGEST_STINT", 100)
    env = Switches(12)
    model = EVAL("MlpPolicy", env, seed=0).learn(2500)
    assert model.policy.state.rate.trial_time
    assert model.theta == pytest.approx(evaluate_rate(model, Switches(12), 500, seed=0)[0], rel=0.03)


def test_each_weight_bears_its_share_of_the_ridge_by_either_route():
    weights = []
    for hooked in False, True:  # a hook sends the step through the optimiser's own interface
        model = EVAL("MlpPolicy", envs.MultiProductInventory(6), ridge=1e4, seed=0)
        if hooked:
            model.policy.optimizer.register_step_post_hook(lambda *_: None)
        weights.append(th.nn.utils.parameters_to_vector(model.learn(320).policy.online.parameters()))
    assert set(model.policy.online.ridge_shares().values()) == {0.05, 0.33 * 6}
    assert (weights[0] - weights[1]).abs().mean() < 1e-4


def test_a_controller_as_the_prior_of_a_space_too_large_to_list():
    env, bits = Switches(100, False), np.random.default_rng(0).integers(2, size=(3, 100))
    model = EVAL("MlpPolicy", env, prior=lambda obs: obs, batch_size=16, seed=0).learn(288)
    assert np.mean(model.predict(bits)[0] == bits) == pytest.approx(0.975, abs=0.025)
    assert model.log_u(bits, bits).shape == (3,)
    for listing in model.log_u, model.action_probabilities:
        with pytest.raises(ValueError, match="at most 65,536 can be listed"):
            listing(bits)


def test_the_soft_value_is_the_value_whatever_the_weights():
    th.manual_seed(0)
    model = EVAL("MlpPolicy", Matching(action_space=spaces.MultiDiscrete([[2, 3], [4, 2]])), beta=1.5)
    for weight in model.policy.averaged.parameters():
        weight.normal_(std=0.2)
    log_u, probabilities = model.log_u(0), model.action_probabilities(0)
    assert probabilities.sum() == pytest.approx(1) and probabilities == pytest.approx(
        np.exp(log_u) / np.exp(log_u).sum(), abs=1e-5
    )


@pytest.mark.parametrize(
    "space", [spaces.MultiBinary(1025), spaces.MultiDiscrete([40_000, 2]), spaces.Discrete(65_537)]
)
def test_a_space_past_the_limits_is_refused(space):
    with pytest.raises(ValueError, match="At most 1,024 dimensions"):
        EVAL("MlpPolicy", Matching(action_space=space))


def test_the_solver_takes_a_models_multidiscrete_actions():
    env = envs.MultiProductInventory(2)
    numbered = np.ravel_multi_index(env.base_stock(env.observations).T, env.action_space.nvec)
    assert exact.policy_rate(env, env.base_stock) == exact.policy_rate(env, numbered)
