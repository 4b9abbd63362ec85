import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.noise import NormalActionNoise
from tasks import Matching, Quadratic

from sb3_nesm import EVAL, PPICallback
from sb3_nesm.eval import schedules
from sb3_nesm.networks.layers import ResidualCritics, has_bfloat16

SMALL = {"policy_kwargs": {"net_arch": [32, 32]}, "seed": 0}
ZERO = np.zeros(1, np.float32)


def samples(model):
    return model.predict(np.zeros((20_000, 1), np.float32))[0]


def test_one_state_matches_the_closed_form_in_any_units():
    unit = 50.0
    beta = 20.0  # π is a Gaussian of variance 1/(2β), and exp(βθ) is its integral over a box of width 2
    model = EVAL("MlpPolicy", Quadratic(unit), ent_coef=1 / beta, **SMALL).learn(6000)
    actions = samples(model) / unit
    assert model.theta == pytest.approx(np.log(np.sqrt(np.pi / beta) / 2) / beta, abs=0.003)
    assert actions.mean() == pytest.approx(0.2, abs=0.02)
    assert actions.std() == pytest.approx((2 * beta) ** -0.5, rel=0.06)
    log_u = model.log_u(np.zeros((2, 1), np.float32), unit * np.array([[0.2], [0.5]]))
    assert log_u[0] - log_u[1] == pytest.approx(beta * 0.3**2, rel=0.15)


def test_ppi_removes_the_entropy_cost():
    model = EVAL("MlpPolicy", Quadratic(), beta=2, **SMALL).learn(4000, callback=PPICallback())
    assert model.theta == pytest.approx(0, abs=0.015)  # −0.29 without PPI
    assert samples(model).std() < 0.1


def test_a_controller_as_the_prior_gives_the_product_of_gaussians():
    model = EVAL("MlpPolicy", Quadratic(), beta=10, prior=lambda obs: [-0.2], prior_smoothing=0.05, **SMALL)
    assert model.predict(ZERO, deterministic=True)[0] == pytest.approx(-0.2)
    assert model.learn(4000).predict(ZERO, deterministic=True)[0] == pytest.approx(0, abs=0.03)


def test_the_defaults_solve_the_pendulum():
    model = EVAL("MlpPolicy", "Pendulum-v1", seed=0).learn(3000)
    assert evaluate_policy(model, make_vec_env("Pendulum-v1", 20, seed=1), 20)[0] >= -200


@pytest.mark.parametrize("entropy", [0.2, -1.2])
def test_sacs_arguments_are_honoured(entropy):
    kwargs = {"net_arch": {"pi": [16], "qf": [32, 32]}, "n_critics": 3}
    noise = NormalActionNoise(np.zeros(1), np.full(1, 0.1))
    model = EVAL("MlpPolicy", Quadratic(), target_entropy=entropy, action_noise=noise, policy_kwargs=kwargs, seed=0)
    actions = samples(model.learn(3000))
    assert model.policy.online.critics.n_critics == 3
    assert 0.5 * np.log(2 * np.pi * np.e * actions.var()) == pytest.approx(entropy, abs=0.15)


def test_ppi_under_an_automatic_beta_finds_the_best_action():
    model = EVAL("MlpPolicy", Quadratic(), **SMALL).learn(3000, callback=PPICallback())
    assert model.policy.state.ppi.swaps > 80
    assert model.predict(ZERO, deterministic=True)[0] == pytest.approx(0.2, abs=0.03)
    assert model.theta == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize(("numbers", "width", "span"), [(32, 192, 0.05), (191, 192, 0.05), (192, 256, 0.15)])
def test_a_large_tasks_critics_are_narrow_unless_their_input_is_wider(numbers, width, span):
    observations, actions = gym.spaces.Box(-1, 1, (numbers,)), gym.spaces.Box(-1, 1, (1,))
    sizes = schedules.sizes(observations, actions, "gaussian")
    assert (sizes.net_arch["qf"], sizes.weight_averaging) == ([width] * 3, span)


@pytest.mark.skipif(not has_bfloat16(), reason="needs a processor with bfloat16")
def test_half_precision_critics_agree_with_single_precision():
    th.manual_seed(0)
    critics, x = ResidualCritics([5, 256, 256], th.nn.ReLU, 2), th.randn(64, 5)
    critics.readout.data.normal_(std=0.1)

    def results(half_precision):
        critics.half_precision = half_precision
        outputs = critics(x)
        return outputs, *th.autograd.grad(outputs.square().mean(), list(critics.parameters()))

    for half, single in zip(results(True), results(False), strict=True):
        assert (half - single).norm() < 0.05 * single.norm()


def test_the_critics_keep_the_norms_that_they_were_born_with():
    critics = EVAL("MlpPolicy", "Pendulum-v1", learning_rate=0.01, seed=0).learn(400).policy.online.critics
    for weight in critics.weight0, critics.weight1:
        assert weight.square().sum((1, 2)).tolist() == pytest.approx([128 / 3] * 2, rel=1e-4)


@pytest.mark.parametrize(
    "box",
    [spaces.Box(-np.inf, np.inf, (1,)), spaces.Box(-3e38, 3e38, (1,)), spaces.Box(np.zeros(2), np.array([1.0, 0.0]))],
)
def test_a_box_without_a_uniform_density_is_refused(box):
    with pytest.raises(ValueError, match="bounded action box"):
        EVAL("MlpPolicy", Matching(action_space=box))


def test_what_box_actions_lack_is_named():
    model = EVAL("MlpPolicy", gym.make("Pendulum-v1"))
    obs = model.observation_space.sample()
    with pytest.raises(ValueError, match="needs the action"):
        model.log_u(obs)
    with pytest.raises(ValueError, match="density"):
        model.action_probabilities(obs)
