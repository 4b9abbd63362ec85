"""The best return on episodes, and a θ that can be trusted."""

import math

import gymnasium as gym
import numpy as np
import pytest
from tasks import Matching, Tamper

from sb3_nesm import EVAL, envs, evaluate_rate, exact
from sb3_nesm.eval import endings, rate, replay, schedules
from sb3_nesm.eval.state import Rate, State


@pytest.fixture
def hasty(monkeypatch):
    """Maturity in 4,000 steps, so that what takes 60,000 fits in a test."""
    monkeypatch.setattr(schedules, "PATIENCE", 4000)


@pytest.mark.parametrize("make", [envs.wait_or_finish, envs.short_or_long_plan])
def test_the_best_return_wins_over_the_best_rate(make, hasty):
    env = make()
    model = EVAL("MlpPolicy", env, seed=0).learn(12_000)
    total, length = env.expected_episode(model.predict(np.arange(len(env.P)), deterministic=True)[0])
    assert total == pytest.approx(env.best_return()) and model.theta == pytest.approx(total / length, rel=0.03)


def test_a_number_keeps_its_exact_meaning():
    env = envs.short_or_long_plan()
    model = EVAL("MlpPolicy", env, reset_delay=20, seed=0).learn(5000)
    assert model.predict(0, deterministic=True)[0] == 0 and model.theta == pytest.approx(10 / 30, rel=0.03)


@pytest.mark.parametrize(
    ("episodes", "factor"),
    [
        ([(10, 10), (12, 40)], math.exp(endings.GROWTH)),  # the delay favours the short one, which earns less
        ([(-10, 1), (-15, 150)], math.exp(endings.GROWTH)),  # it favours the long one, which costs more
        ([(0.9, 8), (0.5, 12)], 0.05),  # it favours the better one
        ([(1, 8), (1, 12)], 1),
    ],
)
def test_the_delay_grows_only_where_it_misranks(episodes, factor):
    state = State()
    for total, length in episodes * 500:
        endings.note_episode(state.episodes, total, length, 1000)
    endings.steer_delay(state, 1.0, True)
    assert state.episodes.delay == pytest.approx(100 * factor, rel=0.01)


def test_the_delay_waits_while_the_model_hopes_and_the_episodes_lose():
    state = State()
    for total, length in [(-100, 100), (-300, 1000)] * 500:
        endings.note_episode(state.episodes, total, length, 1000)
    state.rate.theta = 0.5
    endings.steer_delay(state, 1.0, True)
    assert state.episodes.delay == 100


@pytest.mark.parametrize(
    ("episodes", "promise", "factor"),
    [
        ([(0.9, 8), (0.5, 12)], 8, 0.05),  # a maze that pays for speed needs a short delay, however hopeful the network
        ([(0, 30)] * 9 + [(1, 100)], 1, math.exp(endings.GROWTH)),  # a rare prize can be won every time
    ],
)
def test_a_high_promise_does_not_pin_the_delay_where_rewards_are_sparse(episodes, promise, factor):
    state = State()
    for total, length in episodes * 500:
        endings.note_episode(state.episodes, total, length, 1000)
    state.rate.theta, state.scale.highest = promise / (state.episodes.mean_length + 100), 1.0
    endings.steer_delay(state, 1.0, True)
    assert state.episodes.delay == pytest.approx(100 * factor, rel=0.01)


def test_youth_falls_to_exactly_zero():
    assert schedules.youth(0) == 1 > schedules.youth(1.99) > 0 == schedules.youth(2) == schedules.youth(20)


def test_theta_is_what_the_deterministic_policy_earns_from_early_on():
    def lake():
        return gym.make("FrozenLake-v1", desc=["SFF", "FHF", "FFG"], is_slippery=False)

    model = EVAL("MlpPolicy", lake(), seed=0).learn(2500)
    assert evaluate_rate(model, lake(), 400)[0] == 0.25 and model.theta == pytest.approx(0.25, rel=0.03)
    assert model.logger.name_to_value["train/reset_delay"] == model.policy.state.episodes.delay


def test_the_log_has_the_share_of_episodes_that_terminate():
    cut = Tamper(gym.wrappers.TimeLimit(Matching(), 10), 5, lambda obs, reward, *_: (obs, reward, True, False, {}))
    model, shown = EVAL("MlpPolicy", cut, train_freq=35).learn(35, log_interval=None), {}
    model.logger.record = shown.__setitem__
    model._rollout.ledger.record()
    assert shown["rollout/terminated_share"] == 0.25


def test_one_late_ending_leaves_an_endless_task_as_it_was():
    task = Matching()
    paid = gym.wrappers.TransformReward(task, lambda reward: 99 + 2 * reward)
    model = EVAL("MlpPolicy", Tamper(paid, 2000, lambda obs, r, *_: (obs, r, True, False, {})), seed=0).learn(2000)
    for _ in range(8):
        model.learn(250, reset_num_timesteps=False)
        assert task.solved_by(model) and model.theta == pytest.approx(101, abs=0.1)


def test_one_outlier_leaves_the_policy_as_it_was():
    env = envs.random_mdp(seed=5)
    model = EVAL("MlpPolicy", Tamper(env, 1500, lambda obs, _, *rest: (obs, 1e4, *rest)), seed=0).learn(6000)
    assert exact.policy_rate(env, model) == pytest.approx(exact.optimal_rate(env), abs=0.02)
    assert model.theta == pytest.approx(exact.optimal_rate(env), abs=0.1)


def test_theta_is_zero_before_any_reward_and_tiny_after_tiny_ones():
    task = Matching()
    env = gym.wrappers.TransformReward(task, lambda reward: 1e-6 * reward * (model.num_timesteps > 600))
    model = EVAL("MlpPolicy", env, seed=0)
    assert model.learn(576).theta == 0
    assert 0.8e-6 <= model.learn(4000, reset_num_timesteps=False).theta <= 1.0001e-6 and task.solved_by(model)


@pytest.mark.parametrize(("lengths", "delay"), [([200] * 3, 0), ([200, 200, 199], 100), ([], 100)])
def test_an_ending_has_no_delay_while_all_episodes_are_of_one_length(lengths, delay):
    state = State()
    state.episodes.terminations = state.episodes.endings = 3
    for length in lengths:
        endings.note_episode(state.episodes, -1000.0, length, 100)
    assert endings.ending(state, None, 0.0, 0.0, np.zeros(1)).time == delay


@pytest.mark.parametrize(("lengths", "softened"), [([200] * 3, [-8, 3, -50]), ([200, 199], [-50, 3, -50])])
def test_only_a_surprising_end_of_equal_episodes_is_softened(lengths, softened):
    state = State()
    state.scale.lowest, state.scale.highest, state.scale.value = -16.0, -1.0, 2.0
    for length in lengths:
        endings.note_episode(state.episodes, -1000.0, length, 100)
    assert endings.soften_surprises(state, np.array([-50, 3, -50]), np.array([1, 1, 0], bool)).tolist() == softened


def test_a_horizon_that_is_observed_is_planned_for():
    """Investing costs 1 and then pays 0.3 a step, so it is right only while four steps are left to pay."""
    horizon, P = 20, {}
    for t, rich in np.ndindex(horizon, 2):
        after = [2 * ((t + 1) % horizon) + max(rich, invests) for invests in (0, 1)]
        P[2 * t + rich] = {a: [(1.0, after[a], 5 + 0.3 * rich - a, t + 1 == horizon)] for a in (0, 1)}
    env = envs.EpisodicMDP(P, np.eye(2 * horizon)[0], horizon + 1)
    model = EVAL("MlpPolicy", env, seed=0).learn(4000)
    assert model.policy.state.episodes.of_one_length
    assert env.expected_episode(model.predict(np.arange(len(P)), deterministic=True)[0])[0] == pytest.approx(104.7)
    assert model.log_u(np.array([0, 2 * horizon - 2])).argmax(1).tolist() == [1, 0]


def test_a_trial_counts_only_whole():
    model = EVAL("MlpPolicy", envs.wait_or_finish())
    book, trials = model._rollout.ledger, model.policy.state.rate
    book.on_trial[0] = [0.0] * 3
    for _ in range(99):
        book.note([0.0], None, {})
        book.review()
    assert trials.trial_time == 0
    book.note([50.0], None, {0: False})
    assert trials.trial_reward / trials.trial_time == pytest.approx(0.5)


def test_theta_averages_over_luck_and_follows_a_change():
    trials, noise = Rate(), np.random.default_rng(0).normal(0, 0.3, 420)
    for i, luck in enumerate(noise):
        rate.note_trial(trials, 1, luck + 5 * (i >= 400), 1, i)
        if i in (399, 419):
            assert trials.trial_reward / trials.trial_time == pytest.approx(5 * (i > 400), abs=0.5 if i > 400 else 0.1)


def test_the_luck_of_a_start_state_is_its_value_less_that_of_the_others():
    task = Matching()
    paid = gym.wrappers.TransformReward(task, lambda _: float(model._last_obs[0]))
    model = EVAL("MlpPolicy", paid, seed=0)
    model.learn(1500)._starts["obs"] = np.array([0, 0, 0, 2])
    assert [rate.start_luck(model, back) for back in (1, 2, 6)] == pytest.approx([1.5, -0.5, 0], abs=0.15)


class RarePrize(gym.Env):
    """Episodes of two steps. One in twenty pays a hundred times as much as the others."""

    observation_space, action_space = gym.spaces.Discrete(4), gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = int(self.np_random.random() < 0.05)
        return self.state, {}

    def step(self, action):
        prize, last = self.state % 2, self.state >= 2
        self.state = prize + 2
        return self.state, 100.0 if prize else 1.0, last, False, {}


@pytest.mark.parametrize("seed", [0, 1])
def test_theta_does_not_depend_on_whether_short_trials_met_a_rare_prize(seed):
    model = EVAL("MlpPolicy", RarePrize(), seed=seed).learn(2000)
    assert model.theta == pytest.approx(model.replay_buffer.rewards[:2000].mean(), rel=0.1)


@pytest.mark.parametrize(("stage", "counted"), [(0, 400), (200, 200), (290, 100)])
def test_all_start_states_count_unless_a_curriculum_has_moved_on(stage, counted):
    values = np.random.default_rng(0).normal(size=400) + 5 * (np.arange(400) < stage)
    assert rate.steady_mean(values) == pytest.approx(values[-counted:].mean())


@pytest.mark.parametrize(("numbers", "kept"), [(1, 1024), (128, 256), (4096, 32)])
def test_the_newest_start_states_are_kept_as_far_as_they_are_small(numbers, kept):
    starts, rows = {"obs": None, "masks": None}, np.arange(1100, dtype=np.int16)[:, None]
    for indices in np.split(np.arange(1100), 11):
        replay.add_starts(starts, rows.repeat(numbers, 1), rows % 2 == 0, indices)
    assert (starts["obs"] == rows[-kept:]).all() and (starts["masks"] == (rows[-kept:] % 2 == 0)).all()


@pytest.mark.parametrize(("promise", "mature", "grows"), [(4, True, True), (12, True, False), (12, False, True)])
def test_the_delay_grows_only_while_a_mature_networks_promise_is_believable(promise, mature, grows):
    state = State()
    for total, length in [(2.0, 100), (4.0, 200)] * 10:
        endings.note_episode(state.episodes, total, length, 1000)
    state.episodes.delay = 300.0
    state.rate.theta = promise / (state.episodes.mean_length + 300)
    endings.steer_delay(state, 0.1, mature)
    assert state.episodes.delay == pytest.approx(300 * math.exp(0.15 if grows else -0.15))
