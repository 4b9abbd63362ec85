import base64
import copy
import io
import json
import os
import pickle
import pickletools
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import cloudpickle
import gymnasium as gym
import numpy as np
import pytest
import torch as th
from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from tasks import Constant, Matching, Neighbours, dict_matching, vector_matching

from sb3_nesm import EVAL, PPICallback, envs
from sb3_nesm.common.saving import MODEL_FORMAT

DATA = Path(__file__).parents[1] / "data"


def outputs(model, obs):
    discrete = model.policy.choices is not None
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
    for other in loaded, copied, bare, copy.deepcopy(model), pickle.loads(cloudpickle.dumps(model)):
        assert np.array_equal(outputs(other, obs), outputs(model, obs))
    loaded.learn(320, callback=PPICallback())
    assert loaded.policy.state.ppi.swaps > model.policy.state.ppi.swaps > 0
    assert not np.array_equal(outputs(loaded, obs), outputs(model, obs))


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


def test_weights_and_the_optimisers_state_survive(tmp_path):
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


METHODS = ["save", "save_replay_buffer", "policy.save"]
# A new process, since one that has started CUDA cannot fork. It saves whole files, and is then killed in each save.
KILLED = """
import operator, os, signal, sys
from sb3_nesm import EVAL, envs
class Fatal:
    def __reduce__(self):
        os.kill(os.getpid(), signal.SIGKILL)
model = EVAL("MlpPolicy", envs.forest(), buffer_size=10, device="cpu")
for method in sys.argv[2:]:
    operator.attrgetter(method)(model)(f"{sys.argv[1]}/{method}.bin")
    os.link(f"{sys.argv[1]}/{method}.bin", f"{sys.argv[1]}/{method}.before")
model.extra = model.replay_buffer.extra = model.policy._arguments["extra"] = Fatal()
for method in sys.argv[2:]:
    if not os.fork():
        operator.attrgetter(method)(model)(f"{sys.argv[1]}/{method}.bin")
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


def test_a_save_that_is_killed_keeps_the_previous_file(tmp_path):
    command, no_gpu = [sys.executable, "-c", KILLED, tmp_path, *METHODS], os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    assert subprocess.check_output(command, text=True, env=no_gpu).split() == [str(-signal.SIGKILL.value)] * 3
    for method in METHODS:
        assert (tmp_path / f"{method}.bin").samefile(tmp_path / f"{method}.before")
    assert EVAL.load(tmp_path / "save.bin").buffer_size == 10
    assert pickle.loads((tmp_path / "save_replay_buffer.bin").read_bytes()).buffer_size == 10
    assert "state_dict" in th.load(tmp_path / "policy.save.bin", weights_only=False)


@pytest.mark.parametrize("method", METHODS)
def test_a_save_that_fails_keeps_the_previous_file(method, tmp_path):
    class Fatal:
        def __reduce__(self):
            raise OSError("the disk is full")

    model, path = EVAL("MlpPolicy", Matching(), buffer_size=10), tmp_path / "saved.bin"
    save = model.policy.save if method == "policy.save" else getattr(model, method)
    save(path)
    before = path.read_bytes()
    model.extra = model.replay_buffer.extra = model.policy._arguments["extra"] = Fatal()
    with pytest.raises(OSError, match="disk is full"):
        save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before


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


def as_from_another_python(model):
    saved, relabelled = io.BytesIO(), io.BytesIO()
    model.save(saved)
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(relabelled, "w") as new:
        for name in old.namelist():
            new.writestr(name, "- Python: 3.11.7" if name == "system_info.txt" else old.read(name))
    return relabelled


@pytest.mark.parametrize("kind", ["learning_rate", "prior", "nested prior"])
def test_another_pythons_bytecode_is_asked_for_again(kind):
    given = {"learning_rate": lambda _: 1e-3} if kind == "learning_rate" else {"prior": lambda obs: 1}
    if kind == "nested prior":
        given = {"prior": EVAL("MlpPolicy", Matching(), **given)}
    model = EVAL("MlpPolicy", Matching(), seed=0, **given).learn(320)
    with pytest.raises(ValueError, match=rf'Python 3\.11.*custom_objects=\{{"{kind.split()[-1]}": \.\.\.\}}'):
        EVAL.load(as_from_another_python(model))
    again = EVAL.load(as_from_another_python(model), Matching(), custom_objects=given)
    assert again.action_probabilities(np.arange(3)) == pytest.approx(model.action_probabilities(np.arange(3)))
    assert again.learn(64).num_timesteps == 64


@pytest.mark.parametrize("before_0_6", [False, True])
def test_a_prior_with_a_predict_method_opens_under_another_python(before_0_6):
    prior = Constant()
    if before_0_6:
        code = compile("def describe(prior): return lambda obs, model=prior: 1 / 0", "", "exec")
        exec(code, names := {"__name__": "sb3_nesm.networks.priors"})
        prior = names["describe"](prior)
    model = EVAL.load(as_from_another_python(EVAL("MlpPolicy", Matching(), prior=prior)))
    assert model.predict(np.arange(3), deterministic=True)[0].tolist() == [2] * 3


@pytest.mark.parametrize("version", range(1, MODEL_FORMAT + 1))
@pytest.mark.parametrize(("name", "env"), [("discrete", "CartPole-v1"), ("box", "Pendulum-v1")])
def test_every_format_still_opens(name, env, version, tmp_path):
    """These files are never regenerated: a new format adds files, and a migration."""
    path = DATA / f"format{version}_{name}.zip"
    EVAL.load(path, device="cpu").save(tmp_path / "again")
    expected = json.loads((DATA / "outputs.json").read_text())[str(version)][name]
    first, model = (EVAL.load(each, gym.make(env), device="cpu") for each in (path, tmp_path / "again"))
    assert json.loads(zipfile.ZipFile(tmp_path / "again.zip").read("data"))["format_version"] == MODEL_FORMAT
    for each in first, model:
        assert outputs(each, observations(each)) == pytest.approx(expected, rel=1e-4, abs=1e-5)
        steps = [each.policy.optimizer.state[weight]["step"] for weight in each.policy.online.parameters()]
        assert max(steps) == each._n_updates <= 2 * min(steps)
        assert version > 2 or each.reset_delay == 100
    model.load_replay_buffer(DATA / f"format1_{name}_buffer.pkl")
    updates = model._n_updates
    assert model.learn(32)._n_updates == updates + 32


@pytest.mark.skipif(not th.cuda.is_available(), reason="needs a GPU")
def test_a_model_moves_between_devices(tmp_path):
    model = EVAL("MlpPolicy", envs.forest(), device="cuda", seed=0).learn(400)
    model.save(tmp_path / "model")
    on_cpu = EVAL.load(tmp_path / "model", device="cpu")
    assert on_cpu.log_u(np.arange(3)) == pytest.approx(model.log_u(np.arange(3)), abs=1e-3)


def committed(version):
    """Files that each format's own release wrote, and what their models then answered."""
    archive = zipfile.ZipFile(DATA / f"format{version}_more.zip")
    return lambda name: io.BytesIO(archive.read(name)), json.loads(archive.read("outputs.json"))


def pickled_names(data):
    """The strings in a pickle, which include its modules, and in any pickle that a prior's description holds."""
    strings = {arg for _, arg, _ in pickletools.genops(data) if isinstance(arg, str)}
    return strings.union(*(pickled_names(base64.b64decode(text)) for text in strings if text.startswith("gA")))


PRIORS = ["eval_prior", "twice_nested", "box_eval_prior", "ppo_prior", "module_prior", "model_in_a_function"]


@pytest.mark.parametrize("version", range(1, MODEL_FORMAT + 1))
@pytest.mark.parametrize("name", PRIORS)
def test_every_formats_priors_still_open(name, version, tmp_path):
    read, expected = committed(version)
    EVAL.load(read(f"{name}.zip"), device="cpu").save(tmp_path / "again")
    for file in read(f"{name}.zip"), tmp_path / "again":
        model = EVAL.load(file, gym.make("Pendulum-v1" if "box" in name else "CartPole-v1"), device="cpu")
        assert outputs(model, observations(model)) == pytest.approx(expected[name], rel=1e-4, abs=1e-4)
        updates = model._n_updates
        assert model.learn(96)._n_updates == updates + 64
    data = zipfile.ZipFile(tmp_path / "again.zip").read("data")
    pickles = [
        entry.get(":serialized:") or entry.get("pickled")
        for entry in json.loads(data).values()
        if isinstance(entry, dict)
    ]
    names = set().union(*(pickled_names(base64.b64decode(text)) for text in pickles if text))
    # A function that holds a whole model pickles that, its buffer and its monitor, which are public classes too.
    whole = {"sb3_nesm.eval.algorithm", "sb3_nesm.buffers", "sb3_nesm.monitor"} if "function" in name else set()
    assert {each for each in names if each.startswith("sb3_nesm")} <= {"sb3_nesm", "sb3_nesm.policies", *whole}


@pytest.mark.parametrize("version", range(1, MODEL_FORMAT + 1))
def test_every_formats_policy_and_head_still_open(version):
    read, expected = committed(version)
    model = EVAL.load(read("eval_prior.zip"), device="cpu")
    model.policy = type(model.policy).load(read("eval_prior.pth"), device="cpu")
    assert outputs(model, observations(model)) == pytest.approx(expected["eval_prior"], rel=1e-4, abs=1e-4)

    env = dict_matching()
    env.action_space, env.answer = gym.spaces.MultiDiscrete([3, 3, 3]), lambda cue: [cue % 2, cue // 2, 1]
    model = EVAL.load(read("joint.zip"), env, device="cpu")
    obs = {"level": np.float32([[0], [1000]]), "flag": np.array([0, 1])}
    assert outputs(model, obs) == pytest.approx(expected["joint"], rel=1e-4, abs=1e-4)
    assert model.policy.lists_actions == (version < 3)
    assert model.policy.architecture.get("local") == {3: False, 4: True, 5: True}.get(version)
    assert model.policy.architecture.get("local_norm", False) == (version >= 5)
    del model.replay_buffer
    model.load_replay_buffer(read("joint.pkl"))
    assert model.replay_buffer.size() == 192 and model.learn(64).num_timesteps == 64
    assert version not in (2, 3) or env.solved_by(model.learn(4000))  # one joint head and one factored


def test_a_factored_policy_of_format_3_opens_alone_and_as_a_pickle():
    read, _ = committed(4)
    expected = EVAL.load(committed(3)[0]("joint.zip"), device="cpu").policy
    for policy in type(expected).load(read("format3_factored.pth"), "cpu"), pickle.load(read("format3_factored.pkl")):
        th.testing.assert_close(policy.state_dict(), expected.state_dict())


@pytest.mark.parametrize("version", [4, 5])
def test_a_model_of_a_grid_keeps_its_inputs(version):
    read, expected = committed(5)
    model, grids = EVAL.load(read(f"format{version}_grid.zip"), Neighbours(), device="cpu"), Neighbours().draw(5)[0]
    assert outputs(model, grids) == pytest.approx(expected[f"format{version}_grid"], rel=1e-4, abs=1e-4)
    for file in (f"format{version}_grid.pth", f"format{version}_grid.pkl"):
        policy = pickle.load(read(file)) if file.endswith("pkl") else type(model.policy).load(read(file), "cpu")
        th.testing.assert_close(policy.state_dict(), model.policy.state_dict())
    assert model.policy.architecture["grid_counts"] == (version == 5) and model.learn(320).num_timesteps == 320


def test_an_earlier_box_models_weights_fit_a_new_model():
    old = EVAL.load(DATA / "format4_box.zip", device="cpu")
    new = EVAL("MlpPolicy", "Pendulum-v1", policy_kwargs={"net_arch": [8, 8]}, device="cpu")
    new.set_parameters(str(DATA / "format4_box.zip"))
    assert np.array_equal(outputs(new, observations(old)), outputs(old, observations(old)))


def test_resuming_with_another_number_of_environments(tmp_path):
    noise = NormalActionNoise(np.zeros(1), np.full(1, 0.1))
    model = EVAL("MlpPolicy", make_vec_env("Pendulum-v1", 3), action_noise=noise, buffer_size=900, seed=0).learn(288)
    model.save(tmp_path / "model"), model.save_replay_buffer(tmp_path / "buffer")
    for n_envs in 1, 2:
        resumed = EVAL.load(tmp_path / "model", make_vec_env("Pendulum-v1", n_envs))
        resumed.load_replay_buffer(tmp_path / "buffer")
        rewards = (each.replay_buffer.rewards[: each.replay_buffer.pos].ravel() for each in (model, resumed))
        assert np.array_equal(*map(np.sort, rewards))
        assert resumed.learn(64)._n_updates == model._n_updates + 64


@pytest.mark.parametrize("partial", [False, True])
def test_edited_weights_reach_predict(partial):
    model = EVAL("MlpPolicy", Matching(), seed=0).learn(400)
    for best in 2, 0:
        weights = copy.deepcopy(model.get_parameters()["policy"])
        weights["online.mlp.weight2"] = th.eye(4)[best][:, None].expand(4, 64).clone()
        weights = {"online.mlp.weight2": weights["online.mlp.weight2"]} if partial else weights
        model.set_parameters({"policy": weights}, exact_match=False)
        assert model.predict(np.arange(3), deterministic=True)[0].tolist() == [best] * 3


def test_a_deep_copy_keeps_adams_state_through_set_parameters():
    model = EVAL("MlpPolicy", Matching(), seed=0).learn(320)
    twin = copy.deepcopy(model)
    twin.set_parameters(model.get_parameters())
    th.testing.assert_close(*(list(each.policy.optimizer.state.values()) for each in (twin, model)))
    assert len(twin.policy.optimizer.state) == 4


def test_a_joint_head_has_the_default_widths_that_formats_1_and_2_rely_on():
    env = Matching(action_space=gym.spaces.MultiDiscrete([4, 5, 6]))
    assert EVAL("MlpPolicy", env, policy_kwargs={"head": "joint"}).policy.architecture["net_arch"] == [64, 64]
