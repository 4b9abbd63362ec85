import json
import multiprocessing
import os
import signal
import zipfile
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from tasks import Matching, vector_matching

from sb3_nesm import EVAL, PPICallback, envs
from sb3_nesm.persistence import MODEL_FORMAT

DATA = Path(__file__).parent / "data"


def outputs(model, obs):
    discrete = model.policy.joint is not None
    actions = model.predict(obs, deterministic=True)[0]
    values = [model.log_u(obs), model.action_probabilities(obs)] if discrete else [model.log_u(obs, actions)]
    return np.concatenate([np.ravel(part) for part in (model.theta, model.current_beta, actions, *values)])


def observations(model):
    return np.linspace(-1, 1, 5 * model.observation_space.shape[0], dtype=np.float32).reshape(5, -1)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_every_way_of_copying_keeps_the_outputs(env, tmp_path):
    model = EVAL("MlpPolicy", env, seed=0).learn(400, callback=PPICallback())
    obs = observations(model)
    model.save(tmp_path / "model")
    model.policy.save(tmp_path / "policy")
    loaded, copied, bare = (
        EVAL.load(tmp_path / "model", model.get_env()),
        EVAL("MlpPolicy", env),
        EVAL("MlpPolicy", env),
    )
    copied.set_parameters(model.get_parameters())
    bare.policy = type(model.policy).load(tmp_path / "policy")
    for other in loaded, copied, bare:
        assert np.array_equal(outputs(other, obs), outputs(model, obs))
    loaded.learn(320, callback=PPICallback())
    assert loaded.policy.estimates.swaps > model.policy.estimates.swaps > 0
    assert loaded.theta != model.theta


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_the_same_seed_gives_the_same_run(env):
    models = [EVAL("MlpPolicy", env, seed=seed).learn(400) for seed in (1, 1, 2)]
    first, same, other = (outputs(model, observations(model)) for model in models)
    assert np.array_equal(first, same) and not np.array_equal(first, other)


class Unusual(BaseFeaturesExtractor):
    """Has a weight with two names, and a buffer that is not saved."""

    def __init__(self, space):
        super().__init__(space, 4)
        self.first, self.second = th.nn.Linear(4, 4), th.nn.Linear(4, 4)
        self.second.weight = self.first.weight
        self.register_buffer("gain", th.full((4,), 2.0), persistent=False)

    def forward(self, obs):
        return self.second(self.first(self.gain * obs))


def test_weights_and_the_optimisers_state_survive_packing(tmp_path):
    model = EVAL("MlpPolicy", "CartPole-v1", policy_kwargs={"features_extractor_class": Unusual}, seed=0).learn(320)
    model.save(tmp_path / "model")
    loaded = EVAL.load(tmp_path / "model")
    assert np.array_equal(outputs(loaded, observations(model)), outputs(model, observations(model)))
    states = [list(each.policy.optimizer.state.values()) for each in (loaded, model)]
    th.testing.assert_close(*states, rtol=0, atol=0)


def test_load_can_change_beta(tmp_path):
    EVAL("MlpPolicy", Matching(), beta=1, seed=0).learn(400).save(tmp_path / "model")
    assert EVAL.load(tmp_path / "model", beta=4).current_beta == pytest.approx(4)
    with pytest.raises(ValueError, match="no argument betta"):
        EVAL.load(tmp_path / "model", betta=4)
    with pytest.raises(ValueError, match="cannot replace"):
        EVAL.load(tmp_path / "model", prior=[1, 0, 0])


@pytest.mark.parametrize("peer", [EVAL, DQN])
def test_a_saved_replay_buffer_is_enough_to_learn_from(peer, tmp_path):
    env = Matching()
    logger = peer("MlpPolicy", env, buffer_size=1000, learning_starts=1000, seed=0)
    logger.action_space.seed(1)  # with the environment's seed, DQN's random actions would copy the cues
    logger.learn(640).save_replay_buffer(tmp_path / "buffer")
    model = EVAL("MlpPolicy", env, seed=0)
    model.load_replay_buffer(tmp_path / "buffer")
    model.train(500)
    assert env.solved_by(model)
    other = EVAL("MlpPolicy", vector_matching()).learn(32)
    with pytest.raises(ValueError, match="observation_space"):
        other.load_replay_buffer(tmp_path / "buffer")
    assert other.replay_buffer.pos == 32


@pytest.mark.parametrize("method", ["save", "save_replay_buffer", "policy.save"])
@pytest.mark.parametrize("kill", [False, True])
def test_a_save_that_fails_or_is_killed_keeps_the_previous_file(method, kill, tmp_path):
    class Fatal:
        def __reduce__(self):
            if kill:
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError("the disk is full")

    model, path = EVAL("MlpPolicy", Matching(), buffer_size=10), tmp_path / "saved.bin"
    save = model.policy.save if method == "policy.save" else getattr(model, method)
    save(path)
    before = path.read_bytes()
    model.extra = model.replay_buffer.extra = model.policy._arguments["extra"] = Fatal()
    if kill:
        process = multiprocessing.get_context("fork").Process(target=save, args=[path])
        process.start()
        process.join()
        assert process.exitcode == -signal.SIGKILL
    else:
        with pytest.raises(OSError, match="disk is full"):
            save(path)
        assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == before


def test_other_files_get_a_clear_error(tmp_path):
    DQN("MlpPolicy", Matching()).save(tmp_path / "dqn")
    with pytest.raises(ValueError, match=r"not saved by EVAL.*dqn"):
        EVAL.load(tmp_path / "dqn")
    with zipfile.ZipFile(tmp_path / "newer.zip", "w") as archive:
        archive.writestr("data", json.dumps({"format_version": 99}))
    with pytest.raises(ValueError, match=r"format 99.*upgrade"):
        EVAL.load(tmp_path / "newer")
    (tmp_path / "text.zip").write_text("not a model")
    with pytest.raises(ValueError, match="not a saved model"):
        EVAL.load(tmp_path / "text")


@pytest.mark.parametrize("version", range(1, MODEL_FORMAT + 1))
@pytest.mark.parametrize(("name", "env"), [("discrete", "CartPole-v1"), ("box", "Pendulum-v1")])
def test_every_format_still_opens(name, env, version, tmp_path):
    """These files are never regenerated: a new format adds files, and a migration."""
    path = DATA / f"format{version}_{name}.zip"
    EVAL.load(path, device="cpu").save(tmp_path / "again")
    expected = json.loads((DATA / f"format{version}_outputs.json").read_text())[name]
    first, model = (EVAL.load(each, gym.make(env), device="cpu") for each in (path, tmp_path / "again"))
    assert json.loads(zipfile.ZipFile(tmp_path / "again.zip").read("data"))["format_version"] == MODEL_FORMAT
    for each in first, model:
        assert outputs(each, observations(each)) == pytest.approx(expected, rel=1e-4, abs=1e-5)
        steps = [each.policy.optimizer.state[weight]["step"] for weight in each.policy.online.parameters()]
        assert steps == [each._n_updates] * len(steps)
    model.load_replay_buffer(DATA / f"format1_{name}_buffer.pkl")
    updates = model._n_updates
    assert model.learn(32)._n_updates == updates + 32


@pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")
def test_a_model_moves_between_devices(tmp_path):
    model = EVAL("MlpPolicy", envs.forest(), device="cuda", seed=0).learn(400)
    model.save(tmp_path / "model")
    on_cpu = EVAL.load(tmp_path / "model", device="cpu")
    assert on_cpu.log_u(np.arange(3)) == pytest.approx(model.log_u(np.arange(3)), abs=1e-3)
