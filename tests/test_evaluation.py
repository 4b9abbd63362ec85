import numpy as np
import pytest
from stable_baselines3.common.callbacks import StopTrainingOnRewardThreshold
from stable_baselines3.common.env_util import make_vec_env
from tasks import Matching

from sb3_nesm import EVAL, RateEvalCallback, envs, evaluate_rate


class Always:
    def predict(self, obs, **_):
        return np.zeros(len(obs), dtype=int), None


def test_the_standard_error_allows_for_autocorrelation():
    flip, n = 0.02, 10_000
    env = envs.FiniteMDP(np.array([[[1 - flip, flip]], [[flip, 1 - flip]]]), [[0.0], [1.0]])
    rates, errors = np.transpose([evaluate_rate(Always(), env, n, seed=seed) for seed in range(8)])
    true_error = np.sqrt(0.25 * (1 - flip) / flip / n)  # seven times that of independent steps
    assert errors.mean() == pytest.approx(true_error, rel=0.2)
    assert rates == pytest.approx(0.5, abs=3.5 * true_error)


def test_the_rate_is_per_unit_of_time_over_all_environments():
    env = make_vec_env(lambda: envs.FiniteMDP(np.ones((1, 1, 1)), [[3.0]], durations=[[2.0]]), 3)
    assert evaluate_rate(Always(), env, 300) == (1.5, 0)


def test_a_plain_function_can_be_evaluated():
    assert evaluate_rate(lambda cue: cue, Matching(), 100) == (1, 0)


def test_the_callback_refuses_the_training_environment():
    env = Matching()
    with pytest.raises(ValueError, match="training environment"):
        EVAL("MlpPolicy", env).learn(1, callback=RateEvalCallback(env))


def test_the_callback_keeps_the_best_model(tmp_path):
    stop = StopTrainingOnRewardThreshold(1.0)
    callback = RateEvalCallback(Matching(), 200, 300, tmp_path, callback_on_new_best=stop)
    EVAL("MlpPolicy", make_vec_env(Matching, 2), seed=0).learn(5000, callback=callback)
    timesteps, rates, _ = np.transpose(callback.evaluations)
    assert timesteps[0] == 200 and timesteps[-1] < 2000 and rates[0] < 0.5 and rates[-1] == 1
    assert Matching().solved_by(EVAL.load(tmp_path / "best_model"))
