"""Settings, spaces and networks that come along when DQN or SAC is renamed."""

import gymnasium as gym
import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from tasks import Bandit, BatchNormed, Matching, Quadratic, vector_matching

from sb3_nesm import EVAL


@pytest.mark.parametrize(
    ("env", "arguments", "times"),
    [(Quadratic, {}, 32), (Quadratic, {"target_update_interval": 4}, 8), (Matching, {}, 32)],
)
def test_tau_applies_at_each_gradient_step_as_in_sac(env, arguments, times):
    model = EVAL("MlpPolicy", env(), tau=0.005, seed=0, **arguments).learn(256)
    online, lagged = (
        th.nn.utils.parameters_to_vector(x.parameters()) for x in (model.policy.online, model.policy.lagged)
    )
    model.learn(32)
    moved = th.nn.utils.parameters_to_vector(model.policy.lagged.parameters())
    th.testing.assert_close(moved, lagged.lerp(online, 1 - 0.995**times))


def test_tau_may_be_zero():
    assert not EVAL("MlpPolicy", Matching(), tau=0, seed=0).learn(400).policy.lagged.mlp.weight2.any()


@pytest.mark.parametrize(("env", "updates"), [(Quadratic, 101), (Matching, 26)])
def test_gradient_steps_alone_keep_the_peers_frequency(env, updates):
    assert EVAL("MlpPolicy", env(), gradient_steps=1).learn(356)._n_updates == updates


@pytest.mark.parametrize("optimized", [False, True])
def test_time_limits_are_endings_only_by_choice(optimized):
    arguments = {"optimize_memory_usage": optimized, "replay_buffer_kwargs": {"handle_timeout_termination": False}}
    model = EVAL("MlpPolicy", gym.wrappers.TimeLimit(Matching(), 5), buffer_size=500, **arguments).learn(288)
    assert model.replay_buffer.sample_windows(50, 8, np.random.default_rng(0)).terminated.any() != optimized
    assert model.seeks_return != optimized


def test_an_episodic_train_freq_works_with_and_without_endings():
    endless = EVAL("MlpPolicy", Matching(), train_freq=(1, "episode"), seed=0).learn(2000)
    assert endless.num_timesteps == endless._n_updates == 2000 and Matching().solved_by(endless)
    assert (
        EVAL("MlpPolicy", gym.wrappers.TimeLimit(Matching(), 7), train_freq=(3, "episode")).learn(1).num_timesteps == 21
    )


@settings(max_examples=12, derandomize=True, deadline=None, phases=[Phase.generate])
@given(
    tau=st.sampled_from([0.005, 0.01, 0.02, 1.0]),
    interval=st.sampled_from(["auto", 1, 10, 250, 600]),
    train_freq=st.sampled_from(["auto", 1, 4, 16, 32, 256]),
    gradient_steps=st.sampled_from([-1, 1, 8, 32, 128]),
    batch_size=st.sampled_from([32, 64, 128, 512]),
    n_envs=st.integers(1, 4),
    pays=st.permutations([0, 1, 2]),
)
def test_any_schedule_finds_a_bandits_best_arm(tau, interval, train_freq, gradient_steps, batch_size, n_envs, pays):
    arguments = {"train_freq": train_freq, "gradient_steps": gradient_steps, "batch_size": batch_size}
    model = EVAL(
        "MlpPolicy",
        make_vec_env(lambda: Bandit(pays), n_envs),
        tau=tau,
        target_update_interval=interval,
        seed=0,
        **arguments,
    )
    model.learn(20_000, callback=lambda *_: model._n_updates < 800)
    assert pays[model.predict(np.zeros(1, np.float32), deterministic=True)[0]] == 2 and 0 <= model.theta <= 2


@pytest.mark.parametrize("seed", range(5))
def test_a_slow_lagged_network_leaves_theta_right(seed):
    model = EVAL("MlpPolicy", Bandit(), train_freq=4, gradient_steps=1, target_update_interval=250, seed=seed).learn(
        8000
    )
    assert model.predict(np.zeros(1, np.float32), deterministic=True)[0] == 2
    assert model.theta == pytest.approx(2, abs=0.06)


@pytest.mark.parametrize(("high", "head"), [(5, "auto"), (5, "gaussian"), (40, "auto")])
def test_whole_number_orders_reach_both_bounds(high, head):
    class Orders(Matching):
        def step(self, action):
            assert self.action_space.contains(action), action
            miss = abs(int(action[0]) - high * self.cue) / high
            return self._next(), -miss, False, False, {}

    env, kwargs = Orders(2, action_space=spaces.Box(0, high, (1,), np.int64)), {"head": head, "net_arch": [32, 32]}
    model = EVAL("MlpPolicy", env, policy_kwargs=kwargs, seed=0).learn(2000)
    assert model.predict(np.arange(2), deterministic=True)[0].tolist() == [[0], [high]]


@st.composite
def simple_spaces(draw):
    """A space, and two of its elements that differ everywhere."""
    shape = draw(st.sampled_from([(), (1,), (2,), (2, 2), (1, 2, 1)]))
    kind, start = draw(st.sampled_from(["Box", "Discrete", "MultiDiscrete", "MultiBinary"])), draw(st.integers(-1, 2))
    if kind == "Discrete":
        return spaces.Discrete(3, start=start), [np.int64(start), np.int64(start + 2)]
    if kind == "MultiBinary":
        return spaces.MultiBinary(shape or 2), [np.full(shape or 2, bit, np.int8) for bit in (0, 1)]
    dtype = draw(
        st.sampled_from(
            [np.int64, np.int8, np.uint8, np.uint16] + [np.float16, np.float32, np.float64, bool] * (kind == "Box")
        )
    )
    low = 0 if np.dtype(dtype).kind in "ub" else start
    ends = [np.full(shape, end, dtype) for end in (low, low + 1)]
    if kind == "Box":
        return spaces.Box(*ends, shape, dtype), ends
    return spaces.MultiDiscrete(np.full(shape, 2), dtype, start=np.full(shape, low)), ends


class Echo(Matching):
    """Pays for being near the action that the cue stands for."""

    def step(self, action):
        assert self.action_space.contains(np.asarray(action)), action  # a VecEnv passes a scalar for no axes
        miss = np.abs(np.float64(action) - np.float64(self.answer(self.cue))).mean()
        return self._next(), -float(miss), False, False, {}


@settings(max_examples=25, derandomize=True, deadline=None, phases=[Phase.generate])
@given(seen=simple_spaces(), done=simple_spaces(), in_dict=st.booleans(), n_envs=st.integers(1, 2))
def test_spaces_of_any_rank_and_dtype_are_learned(seen, done, in_dict, n_envs):
    (space, shown), (action_space, best) = seen, done
    if in_dict:
        space, shown = (
            spaces.Dict(cue=space, other=spaces.Box(0, 1, ())),
            [{"cue": x, "other": np.array(1, np.float32)} for x in shown],
        )
    env = make_vec_env(lambda: Echo(2, space, shown.__getitem__, action_space, best.__getitem__), n_envs)
    arguments = {"learning_starts": 128, "batch_size": 32, "policy_kwargs": {"net_arch": [32, 32]}}
    model = EVAL("MultiInputPolicy" if in_dict else "MlpPolicy", env, seed=0, **arguments).learn(640)
    for obs, wanted in zip(shown, best, strict=True):
        action = model.predict(obs, deterministic=True)[0]
        assert action_space.contains(action) and np.abs(np.float64(action) - np.float64(wanted)).max() < 0.45


@pytest.mark.parametrize("role", ["observation_space", "action_space"])
@pytest.mark.parametrize("space", [spaces.Tuple([spaces.Discrete(2)] * 2), spaces.Text(3), spaces.Box(0, 1, (0,))])
def test_other_spaces_are_refused_by_name(role, space):
    env = Matching()
    setattr(env, role, space)
    with pytest.raises(ValueError, match=f"{role.replace('_', ' ')} must be.*not {type(space).__name__}"):
        EVAL("MlpPolicy", env)


class Unruly(BaseFeaturesExtractor):
    """Draws a mask and an order, builds a layer lazily, and keeps a tensor from its first call."""

    def __init__(self, space):
        super().__init__(space, 16)
        self.register_buffer("mask", th.rand(16) < 0.7)
        self.register_buffer("order", th.randperm(16))
        self.layer, self.kept = th.nn.LazyLinear(16), None

    def forward(self, obs):
        self.kept = th.rand(16) + 1 if self.kept is None else self.kept
        return (self.layer(obs) * self.kept * self.mask)[:, self.order]


def test_an_extractor_with_integer_buffers_a_lazy_layer_and_a_kept_tensor():
    env = vector_matching()
    model = EVAL("MlpPolicy", env, policy_kwargs={"features_extractor_class": Unruly}, seed=0)
    model.policy.online.encoder.extractor.order.copy_(th.arange(16))
    assert env.solved_by(model.learn(800))
    assert model.policy.averaged.encoder.extractor.order.tolist() == list(range(16))


def test_predict_after_policy_train():
    env = vector_matching()
    model = EVAL("MlpPolicy", env, policy_kwargs={"features_extractor_class": BatchNormed}, seed=0).learn(1000)
    model.policy.train()
    assert env.solved_by(model) and env.solved_by(model.learn(32))


def test_a_replaced_optimiser_or_policy_is_the_one_that_trains():
    model = EVAL("MlpPolicy", Matching(), seed=0).learn(288)
    model.policy.optimizer = th.optim.RMSprop(model.policy.online.parameters())
    assert len(model.learn(32).policy.optimizer.state) == 4
    model.policy = EVAL("MlpPolicy", Matching()).policy
    assert model.learn(32).policy.state.clock.updates == 32
