"""The callback that scores a run of the suite, with as little noise as it can."""

import json
from functools import cached_property
from typing import Any

import numpy as np
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv, VecEnvWrapper

from benchmarks.suite_tasks import Switches
from sb3_nesm import envs, evaluate_rate, exact
from sb3_nesm.compare.evaluation import CurveCallback
from sb3_nesm.compare.records import Run
from sb3_nesm.zoo.tasks import make_env

#: Copies of a regulator, the steps in which they forget their start, and the steps that count.
COPIES, SETTLING_STEPS, SCORED_STEPS = 200, 100, 300
#: Steps of the final policy from which its rate is measured, and those that do where only the spread is unknown.
RATE_STEPS, SPREAD_STEPS = 20_000, 5_000
#: Copies of a task on which a policy and a rule meet the same chances, and the steps of each.
RIVAL_COPIES, RIVAL_STEPS = 10, 1_000


class _RewardLog(VecEnvWrapper):
    def __init__(self, venv: VecEnv) -> None:
        super().__init__(venv)
        self.rewards: list[np.ndarray] = []

    def reset(self) -> Any:
        return self.venv.reset()

    def step_wait(self) -> Any:
        step = self.venv.step_wait()
        normalizer = getattr(self.venv, "get_original_reward", None)
        self.rewards.append(normalizer() if normalizer else step[1].copy())
        return step


class Judge(CurveCallback):
    """
    Score a finite task from its model, one with a controller under the same noise as that, and others by sampling.

    The run's ``optimum`` is the best score or the rule's. Its ``reason`` holds what the final policy earns, as JSON.
    """

    #: The policy's reward per step at the last evaluation, if that gave it without sampling.
    earned: float | None = None

    @cached_property
    def task(self) -> Any:
        """The environment, without its wrappers."""
        return make_env(self.settings.env, self.settings.hyperparams).unwrapped

    def result(self) -> Run:
        run = super().result()
        if run.theta is not None:
            log = _RewardLog(self.eval_env)
            sampled, _ = evaluate_rate(self.model, log, RATE_STEPS if self.earned is None else SPREAD_STEPS)
            earned = sampled if self.earned is None else self.earned
            run.reason = json.dumps({"earned": earned, "spread": float(np.std(log.rewards))})
        return run

    @cached_property
    def _rule(self) -> Any:
        """The textbook rule of a task that is too large to solve."""
        if hasattr(self.task, "observations"):
            return None
        return getattr(self.task, "base_stock", None) or getattr(self.task, "strongest_cell", None)

    def _optimum(self) -> float | None:
        if self._rule:
            return self._rival_rate(self._rule)
        if isinstance(self.task, Switches):
            return float(self.task.most)
        return self.task.best_return() if isinstance(self.task, envs.EpisodicMDP) else super()._optimum()

    def _evaluate(self) -> tuple[float, float]:
        if isinstance(self.task, envs.EpisodicMDP):
            total, length = self.task.expected_episode(self._act(np.arange(len(self.task.P))))
            self.earned = total / length
            return total, 0.0
        if self.settings.score != "rate":
            return super()._evaluate()
        if isinstance(self.task, envs.Regulator):
            optimal = self._regulator_rate(self.task.optimal_action)
            self.earned = self.task.optimal_rate() * self._regulator_rate(self._act) / optimal
        elif self._rule:
            self.earned = self._rival_rate(self._act)
        elif isinstance(self.task, Switches):
            bits = np.random.default_rng(0).integers(2, size=(1000, self.task.action_space.n), dtype=np.int8)
            self.earned = float(self.task.reward(bits, self._act(bits)).mean())
        else:
            actions = self._act(self.task.observations)
            self.earned = exact.policy_rate(self._mdp, actions)
        return self.earned, 0.0

    @cached_property
    def _mdp(self) -> exact.MDP:
        return exact.from_env(self.task)

    def _act(self, observations: np.ndarray) -> np.ndarray:
        if (normalizer := self.model.get_vec_normalize_env()) is not None:
            observations = normalizer.normalize_obs(observations)
        return self.model.predict(observations, deterministic=True)[0]

    def _rival_rate(self, controller: Any) -> float:
        copies = DummyVecEnv([lambda: make_env(self.settings.env, self.settings.hyperparams)] * RIVAL_COPIES)
        copies.seed(10_000)
        observations, total = copies.reset(), 0.0
        for _ in range(RIVAL_STEPS):
            observations, rewards, *_ = copies.step(controller(observations))
            total += float(rewards.mean())
        return total / RIVAL_STEPS

    def _regulator_rate(self, controller: Any) -> float:
        rng, states, rates = np.random.default_rng(0), np.zeros((COPIES, len(self.task.A))), []
        for _ in range(SETTLING_STEPS + SCORED_STEPS):
            actions = controller(states.astype(np.float32))
            states, rewards = self.task.advance(states, actions, rng.standard_normal(states.shape))
            rates.append(rewards.mean())
        return float(np.mean(rates[SETTLING_STEPS:]))


def theta_error(run: Run) -> float | None:
    """How far θ ends from the rate earned, as a share of that rate or of the rewards' spread, whichever is larger."""
    if run.theta is None:
        return None
    final = json.loads(run.reason)
    # A policy that never meets a reward gives no scale, and the error is then in the task's own units.
    return abs(run.theta - final["earned"]) / (max(abs(final["earned"]), final["spread"]) or 1)
