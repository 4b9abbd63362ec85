import numpy as np
import onnxruntime
import pytest
import torch as th
from gymnasium import spaces
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from tasks import Matching, Neighbours, dict_matching, image_matching

from sb3_nesm import EVAL, export_onnx

RNG = np.random.default_rng(0)


def run(model, tmp_path, inputs):
    export_onnx(model, tmp_path / "policy.onnx", action_masks="action_masks" in inputs)
    return onnxruntime.InferenceSession(tmp_path / "policy.onnx").run(["action"], inputs)[0]


@pytest.mark.parametrize(
    "prior",
    [
        lambda: [0.3, 0.7],
        lambda: th.nn.Sequential(th.nn.Linear(4, 2), th.nn.Softmax(-1)),
        lambda: PPO("MlpPolicy", "CartPole-v1"),
    ],
)
def test_with_a_prior_and_vec_normalize(prior, tmp_path):
    env = VecNormalize(make_vec_env("CartPole-v1"))
    model = EVAL("MlpPolicy", env, prior=prior(), beta=3, seed=0).learn(600)
    obs = RNG.normal(0, 0.3, (1000, 4)).astype(np.float32)
    actions = model.predict(env.normalize_obs(obs), deterministic=True)[0]
    assert np.array_equal(run(model, tmp_path, {"observation": obs}), actions) and len(set(actions)) == 2


def test_box_actions(tmp_path):
    teacher = SAC("MlpPolicy", "Pendulum-v1", policy_kwargs={"net_arch": [8]}, seed=0).learn(105)
    model = EVAL("MlpPolicy", "Pendulum-v1", prior=teacher, seed=0).learn(400)
    obs = RNG.normal(size=(1000, 3)).astype(np.float32)
    assert run(model, tmp_path, {"observation": obs}) == pytest.approx(
        model.predict(obs, deterministic=True)[0], abs=1e-4
    )


def test_dict_observations_joint_actions_and_masks(tmp_path):
    env = dict_matching()
    env.action_space, env.answer = spaces.MultiDiscrete([2, 3]), lambda cue: [cue % 2, cue // 2]
    model = EVAL("MultiInputPolicy", env, seed=0).learn(600)
    obs = {"level": RNG.uniform(0, 1000, (1000, 1)).astype(np.float32), "flag": RNG.integers(2, size=1000)}
    masks = (RNG.random((1000, 5)) < 0.6) | np.array([1, 0, 0, 0, 1], dtype=bool)
    actions = model.predict(obs, deterministic=True, action_masks=masks)[0]
    assert np.array_equal(run(model, tmp_path, {**obs, "action_masks": masks}), actions)


def test_images_keep_the_environments_layout_after_a_load(tmp_path):
    env = image_matching()
    EVAL("CnnPolicy", env, buffer_size=400, batch_size=32, seed=0).learn(320).save(tmp_path / "model")
    images = np.stack([env.show(cue) for cue in range(3)])
    assert run(EVAL.load(tmp_path / "model"), tmp_path, {"observation": images}).tolist() == [0, 1, 2]


def test_a_grids_counts_are_part_of_the_graph(tmp_path):
    model, (grids, _) = EVAL("MlpPolicy", Neighbours(), seed=0).learn(320), Neighbours().draw(50)
    assert np.array_equal(run(model, tmp_path, {"observation": grids}), model.predict(grids, deterministic=True)[0])


def test_a_lost_vec_normalize_is_not_left_out(tmp_path):
    EVAL("MlpPolicy", VecNormalize(make_vec_env("CartPole-v1"))).save(tmp_path / "model")
    with pytest.raises(ValueError, match=r"VecNormalize\.load"):
        export_onnx(EVAL.load(tmp_path / "model"), tmp_path / "policy.onnx")


def test_a_python_function_cannot_be_exported(tmp_path):
    with pytest.raises(ValueError, match="torch module"):
        export_onnx(EVAL("MlpPolicy", Matching(), prior=lambda cue: 0), tmp_path / "policy.onnx")


def test_keys_named_as_the_output_or_as_an_operation(tmp_path):
    space = spaces.Dict(action=spaces.Box(-1, 1, ()), relu=spaces.MultiDiscrete([[2, 3], [3, 2]]))
    env = Matching(3, space, lambda cue: {"action": np.float32(cue - 1), "relu": np.full((2, 2), cue % 2)})
    model = EVAL("MultiInputPolicy", env, seed=0).learn(800)
    obs = {"observation.action": np.float32([-1, 0, 1]), "relu": np.stack([env.show(cue)["relu"] for cue in range(3)])}
    assert run(model, tmp_path, obs).tolist() == [0, 1, 2]


def test_the_factored_head_with_masks_and_a_prior(tmp_path):
    env = Matching(3, spaces.Box(-1, 1, (3,)), lambda cue: np.eye(3, dtype=np.float32)[cue])
    env.action_space, env.answer = spaces.MultiDiscrete([3, 2, 4], start=[0, 5, 0]), lambda cue: [cue, 5, 3 - cue]
    model = EVAL("MlpPolicy", env, prior=[0.2, 0.3, 0.5, 0.5, 0.5, 0.1, 0.2, 0.3, 0.4], seed=0).learn(500)
    obs, masks = RNG.normal(size=(500, 3)).astype(np.float32), RNG.random((500, 9)) < 0.6
    masks[:, [0, 3, 5]] = True
    actions = model.predict(obs, deterministic=True, action_masks=masks)[0]
    assert np.array_equal(run(model, tmp_path, {"observation": obs, "action_masks": masks}), actions)


@pytest.mark.parametrize("high", [5, 500])
def test_whole_number_actions(high, tmp_path):
    env = Matching(action_space=spaces.Box(1, high, (2,), np.int64), answer=lambda cue: [1 + cue, 5])
    model = EVAL("MlpPolicy", env, seed=0).learn(400)
    actions = model.predict(np.arange(3), deterministic=True)[0]
    assert np.array_equal(run(model, tmp_path, {"observation": np.arange(3)}), actions)
