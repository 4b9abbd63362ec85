"""Each shortcut round autograd or the optimiser against the public route, and where torch's private names may stand."""

import re
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import torch as th
from tasks import Matching, image_matching

import sb3_nesm
from sb3_nesm import EVAL
from sb3_nesm.eval import assembly, targets, updates
from sb3_nesm.networks.layers import MLP


@pytest.mark.parametrize("sizes", [[5, 3], [5, 8, 3], [5, 8, 7, 6, 3]])
@pytest.mark.parametrize("layer_norm", [False, True])
@pytest.mark.parametrize("lookup", [False, True])
def test_backpropagation_by_hand_gives_autograds_gradients(sizes, layer_norm, lookup):
    th.manual_seed(0)
    mlp, weights = MLP(sizes, th.nn.ReLU, layer_norm, lookup, from_zero=False), th.randn(16, 3)
    x = th.randint(5, (16,)) if lookup else th.randn(16, 5)
    expected = th.autograd.grad((mlp(x).square() * weights).sum(), list(mlp.parameters()))
    with th.no_grad():
        th.testing.assert_close(mlp.gradients(x, lambda outputs: 2 * outputs * weights), list(expected))


@pytest.mark.parametrize("env", ["CartPole-v1", "FrozenLake-v1", "Pendulum-v1"])
def test_a_hook_sees_every_step_and_the_public_route_gives_the_same_weights(env):
    def run(watched):
        kwargs, calls = {"optimizer_kwargs": {"weight_decay": 0.01, "betas": (0.8, 0.9), "eps": 1e-3}}, []
        model = EVAL("MlpPolicy", env, policy_kwargs=kwargs, seed=0)
        if watched:
            model.policy.optimizer.register_step_post_hook(lambda *_: calls.append(1))
        model.learn(288)
        assert len(calls) == watched * (64 if model.policy.choices else 128)
        assert model._updates._by_hand == (bool(model.policy.choices) and not watched)
        return model.policy.parameters_to_vector(), model.policy.state.fit.loss

    quick, public = run(False), run(True)
    assert quick[0] == pytest.approx(public[0], abs=2e-4) and quick[1] == pytest.approx(public[1], rel=1e-3)


def test_private_names_stand_in_one_module_and_none_is_imported():
    private = re.compile(r"\b(th|torch)(\.\w+)*\._[a-zA-Z]|from torch\S* import _|\.experimental\.")
    files = Path(sb3_nesm.__file__).parent.rglob("*.py")
    assert [path.name for path in files if private.search(path.read_text("utf-8"))] == ["kernels.py"]
    code = "import sys, torch; del torch._fused_adam_, torch._foreach_copy_; import sb3_nesm; print(*sys.modules)"
    assert "torch._inductor" not in subprocess.check_output([sys.executable, "-c", code], text=True).split()


def test_a_round_serves_several_calls_of_train(monkeypatch):
    model, rounds, begin = EVAL("MlpPolicy", Matching(), gradient_steps=1, seed=0), [], updates.Updates.begin
    monkeypatch.setattr(updates.Updates, "begin", lambda *arguments: rounds.append(1) or begin(*arguments))
    model.learn(1276)
    assert model._n_updates == 256 and len(rounds) <= 10
    assert Matching().solved_by(model)


def test_a_pass_in_pieces_gives_the_whole_ones_result(monkeypatch):
    def weights(rows):
        monkeypatch.setattr(targets, "LEAST_ROWS", rows)
        kwargs = {
            "buffer_size": 300,
            "batch_size": 8,
            "learning_starts": 64,
            "policy_kwargs": {"optimizer_class": th.optim.SGD},
        }
        model = EVAL("CnnPolicy", gym.wrappers.TimeLimit(image_matching(), 5), seed=0, **kwargs)
        for network in model.policy.online, model.policy.lagged:
            network.encoder.half_precision = False
        return model.learn(96).policy.parameters_to_vector()

    assert weights(51) == pytest.approx(weights(10_000), abs=1e-5)


def test_only_a_small_perceptron_prefers_the_cpu():
    assert assembly.is_small(EVAL("MlpPolicy", "CartPole-v1").policy)
    assert EVAL("MlpPolicy", "Pendulum-v1").device.type == "cpu"
    assert not assembly.is_small(EVAL("MlpPolicy", "Pendulum-v1", policy_kwargs={"net_arch": [256, 256]}).policy)
    assert not assembly.is_small(EVAL("CnnPolicy", image_matching(), buffer_size=10).policy)
