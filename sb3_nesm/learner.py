"""``train()``: the equations of EVAL, applied to replayed windows."""

import math
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.utils import ConstantSchedule, configure_logger, update_learning_rate

from sb3_nesm import adaptation, head_start
from sb3_nesm.adaptation import ROUND_STEPS, STATISTICS_SPAN, recent_weight
from sb3_nesm.buffers import WindowBuffer, sample_steps
from sb3_nesm.collector import Collector
from sb3_nesm.equations import on_policy_weights, rate_correction, residual, terminal_value, traced_residual
from sb3_nesm.head_start import CAUTIOUS_DAMPING, CAUTIOUS_RIDGE, CAUTIOUS_THETA_STEP, CAUTIOUS_WINDOW
from sb3_nesm.heads.base import Head
from sb3_nesm.networks import move_towards
from sb3_nesm.replay import Replay, steps_that_fit
from sb3_nesm.targets import Evaluator, Steps, following
from sb3_nesm.updates import Updater

# Q is defined up to a constant. Each round takes this share of its mean away, which keeps log u bounded.
CENTRING = 0.05
# A small sample is cut into at least this many windows, since the steps of one window are much alike.
LEAST_WINDOWS = 8
# Each target serves in this many batches, which halves the cost of computing targets.
TARGET_USES = 2
# The rate that users see is measured once in so many gradient steps, and averaged over this share of all of them.
MEASURE_EVERY, MEASURE_SPAN = 256, 0.2
# The temperatures and the observation normalisers move once in so many gradient steps.
STEER_EVERY = 64


class Learner(Collector):
    """The part of ``EVAL`` that learns. The attributes are its arguments."""

    beta: Any
    risk: float
    reset_delay: float
    reset_reward: float
    loss: str
    behaviour_entropy: float | None
    target_entropy: Any
    curiosity: float
    damping: float
    ridge: float
    weight_averaging: float
    theta_step: float
    normalize_values: bool
    target_update_interval: int
    max_grad_norm: float | None

    @property
    def theta(self) -> float:
        """The learned rate, in the environment's reward per step, or per unit of ``info["duration"]``."""
        return self.policy.estimates.theta if self.risk else self.policy.estimates.measured_rate

    @th.no_grad()
    def train(self, gradient_steps: int, batch_size: int | None = None) -> None:
        """
        Learn from the replay buffer. Called by itself, it trains with no environment steps.

        :param gradient_steps: The gradient steps to take. Targets are computed for a round of 32 at a time.
        :param batch_size: The transitions in each, if not the model's own number
        """
        if not self.replay_buffer.size() or gradient_steps < 1:
            raise ValueError(
                "train() needs a gradient step to take, and transitions from learn() or add_transitions()."
            )
        policy, estimates = self.policy, self.policy.estimates
        # With no environment steps since the last call, the gradient steps are the model's clock.
        timesteps_per_step = max(estimates.age - estimates.lagged_age, 0) / gradient_steps or 1
        for done in range(0, gradient_steps, ROUND_STEPS):
            n = min(ROUND_STEPS, gradient_steps - done)
            swapped = self._update_copies(n * timesteps_per_step)
            replay = self._replay(n, batch_size or self.batch_size)
            steps = self._evaluate(replay, policy.lagged, swapped, self._starts)

            delta, duration = self._residuals(steps)
            delta = steps.where_usable(self._with_head_start(delta, duration, steps, replay))

            correction = rate_correction(delta.ravel(), duration.ravel(), self.risk * estimates.sharpness).item()
            theta_step = self._tempered(self.theta_step, CAUTIOUS_THETA_STEP)
            change = (1 - (1 - theta_step) ** (n / ROUND_STEPS)) * correction
            estimates.theta += estimates.scale * change

            targets = steps.evaluation.output + traced_residual(delta - change * duration, steps.carry)
            if self.normalize_values:
                targets -= CENTRING * steps.evaluation.output.sum() / replay.size
            self._fit(replay, targets, swapped, n)
            if self._due(STEER_EVERY, n):
                self._steer(replay)
            if self._due(MEASURE_EVERY, n) and not self.risk:
                self._measure_rate(replay, swapped)
            estimates.updates += n
        estimates.swaps_due = 0
        self._record()

    def _due(self, interval: int, n: int) -> bool:
        """Whether this round of ``n`` gradient steps is the first, or the first since a multiple of the interval."""
        return self.policy.estimates.updates % interval < n

    def _may_overfit(self) -> bool:
        """Whether a plain perceptron ranks discrete actions from Box observations, with no exact objective to meet."""
        encoder = self.policy.online.encoder
        return bool(encoder.normalizers and encoder.weightless and self.policy.joint and self.beta == "auto")

    def _tempered(self, setting: float, factor: float) -> float:
        """A setting, moved towards ``factor`` times itself by the head start's caution."""
        if not (self.damping and self._may_overfit()):
            return setting
        return float(setting * factor ** head_start.caution(self.policy.estimates))

    def _residuals(self, steps: Steps) -> tuple[np.ndarray, np.ndarray]:
        """δ for each step in units of the reward scale, and the time that θ was charged for in it."""
        estimates = self.policy.estimates
        scale, v_next, duration = estimates.scale, steps.v_next, steps.duration
        if steps.v_start is not None:
            reward, theta, tilt = self.reset_reward / scale, estimates.theta / scale, self.risk * estimates.sharpness
            v_end = terminal_value(steps.v_start, reward, self.reset_delay, theta, tilt)
            v_next = np.where(steps.terminated, v_end, v_next)
            duration = duration + steps.terminated * np.float32(self.reset_delay)
        return residual(steps.reward, steps.duration, estimates.theta, v_next, steps.evaluation.q, scale), duration

    def _with_head_start(self, delta: np.ndarray, duration: np.ndarray, steps: Steps, replay: Replay) -> np.ndarray:
        """δ with the early terms. A numeric β asks for an exact objective, so it gets only the damping."""
        policy, estimates = self.policy, self.policy.estimates
        automatic = self.beta == "auto"
        if not (strength := head_start.strength(estimates, automatic, policy.joint is None)):
            return delta
        if self.damping:
            damping = self._tempered(self.damping, CAUTIOUS_DAMPING) * head_start.damping_share(estimates)
            delta += strength * damping * head_start.damping_term(steps)
        if automatic and self.damping and steps.v_start is not None:
            delta += strength * head_start.delay_refund(steps, duration, estimates)
        if automatic and self.curiosity and estimates.curious and policy.lagged.encoder.normalizers:
            head_start.update_curiosity(estimates, replay.windows, policy.joint)
            if estimates.updates:  # before that, the normalisers know nothing
                delta += strength * self.curiosity * estimates.curious * head_start.novelty(replay)
        return delta

    def _measure_rate(self, replay: Replay, swapped: Head | None) -> None:
        """
        Estimate the rate of the policy that ``predict`` follows, for users to see.

        The θ in the targets takes on the network's errors wherever the buffer has data. Weighting the residuals by
        how likely the policy is to be there removes most of that, and changes nothing at the exact solution.
        An automatic β is no part of the user's objective, so there the KL cost is given back.
        """
        policy, estimates, automatic = self.policy, self.policy.estimates, self.beta == "auto"
        # Under a numeric β, PPI's KL cost must be that of the network which was trained against its prior.
        head = policy.lagged if swapped is not None and not automatic else policy.averaged
        steps = self._evaluate(replay, head, swapped, self._starts)
        delta, duration = self._residuals(steps)
        seen, trace = steps.evaluation, steps.trace
        if automatic:
            delta += seen.cost
        if policy.joint:  # π itself is a weight that needs no μ, which logged data may lack
            trace = seen.likeliest.astype(np.float32) if automatic else np.maximum(trace, np.exp(seen.log_pi))
        weights = on_policy_weights(trace, following(trace) * replay.windows.continues)
        delta, duration = weights * steps.where_usable(delta), weights * duration
        offset = estimates.scale * rate_correction(delta.ravel(), duration.ravel(), 0).item()
        weight = recent_weight(estimates, MEASURE_EVERY, MEASURE_SPAN)
        estimates.measured_rate += weight * (estimates.theta + offset - estimates.measured_rate)

    def _update_copies(self, timesteps: float) -> Head | None:
        """Let some timesteps pass for the lagged network, do any swap that PPI asked for, and return PPI's prior."""
        policy, estimates, interval = self.policy, self.policy.estimates, self.target_update_interval
        before, estimates.lagged_age = estimates.lagged_age, round(estimates.lagged_age + timesteps, 6)
        estimates.age = max(estimates.age, round(estimates.lagged_age))
        weight = 1 - (1 - self.tau) ** (round(estimates.lagged_age) // interval - round(before) // interval)
        if weight:
            move_towards(policy.lagged.tensors, policy.online.tensors, weight)
        if estimates.swaps_due >= 1:
            move_towards(policy.swapped.tensors, policy.online.tensors, 1)
            adaptation.note_swap(estimates, fades=self.beta != "auto" or self.policy.joint is not None)
            if weight == 1:
                return policy.lagged  # the same weights, so one pass serves both
        return policy.swapped if estimates.swaps else None

    def _replay(self, n: int, batch_size: int) -> Replay:
        """Sample for ``n`` gradient steps, and follow the size of the rewards."""
        estimates, buffer = self.policy.estimates, self.replay_buffer
        size = max(batch_size, n * batch_size // TARGET_USES)
        if isinstance(buffer, WindowBuffer):
            # Only at κ = 0 do the residuals have mean zero, so that they can be summed.
            longest = 1 if self.risk else round(self._tempered(self.n_steps, CAUTIOUS_WINDOW))
            length = max(1, min(longest, size // LEAST_WINDOWS))
            windows = buffer.sample_windows(math.ceil(size / length), length, self._rng)
        else:
            windows = sample_steps(buffer, min(size, 8 * steps_that_fit(self.policy, batch_size)))
        if self.normalize_values:
            weight, beta = recent_weight(estimates, n, STATISTICS_SPAN), None if self.beta == "auto" else self.beta
            adaptation.update_scale(estimates, windows, self.reset_reward, weight, beta)
            self._impose_beta()
        return Replay(windows, self.policy, self._vec_normalize_env, batch_size)

    def _fit(self, replay: Replay, targets: np.ndarray, swapped: Head | None, n: int) -> None:
        """Take ``n`` gradient steps towards the targets, and average the weights."""
        policy, estimates, encoder = self.policy, self.policy.estimates, self.policy.online.encoder
        if self.learning_rate == "auto":
            update_learning_rate(policy.optimizer, adaptation.learning_rate(estimates, encoder.weightless))
        else:  # a rollout may overshoot the budget
            update_learning_rate(policy.optimizer, self.lr_schedule(max(self._current_progress_remaining, 0.0)))
        if encoder.normalizers and self._due(STEER_EVERY, n):
            encoder.observe(replay.sample_states()[0], recent_weight(estimates, STEER_EVERY, STATISTICS_SPAN))
        ridge = 0.0
        if self._may_overfit():
            risk = adaptation.overfitting_risk(estimates, adaptation.variance(targets))
            ridge = self._tempered(self.ridge, CAUTIOUS_RIDGE) * risk

        size = n * replay.batch_size
        order = np.concatenate([self._rng.permutation(replay.size) for _ in range(math.ceil(size / replay.size))])
        estimates.loss = self._updater.fit(replay, targets, swapped, order[:size], ridge).item()
        weight = recent_weight(estimates, n, self.weight_averaging)
        move_towards(policy.averaged.tensors, policy.online.tensors, weight)
        self._n_updates += n

    def _steer(self, replay: Replay) -> None:
        """Move the temperatures."""
        policy, estimates = self.policy, self.policy.estimates
        spread = policy.online.spread(*replay.sample_states(), estimates)
        estimates.entropy = spread.entropy
        freedom = 1.0 if self.prior is None else adaptation.letting_go(estimates)
        arguments = estimates, spread, STEER_EVERY / ROUND_STEPS, self.beta != "auto", self.behaviour_entropy, freedom
        if policy.joint:
            adaptation.steer_discrete(*arguments)
        elif self.target_entropy == "auto":
            adaptation.steer_box(*arguments)
        else:
            adaptation.steer_box(*arguments, math.log(2) - self.target_entropy / policy.online.action_dim)

    def _impose_beta(self) -> None:
        """Make a numeric ``beta`` hold in the current units."""
        estimates = self.policy.estimates
        if self.beta == "auto":
            return
        if not self.normalize_values and not estimates.updates:
            estimates.scale = 1 / self.beta  # so that the network's output is log u
        softening = estimates.behaviour_sharpness / estimates.sharpness
        estimates.sharpness = self.beta * estimates.scale
        estimates.behaviour_sharpness = softening * estimates.sharpness

    def _record(self) -> None:
        if not hasattr(self, "_logger"):  # train() was called before any learn()
            self._logger = configure_logger(self.verbose)
        estimates, record = self.policy.estimates, self.logger.record
        record("train/theta", self.theta)
        record("train/beta", estimates.beta)
        record("train/loss", estimates.loss)
        record("train/entropy", estimates.entropy)
        record("train/reward_scale", estimates.scale)
        record("train/learning_rate", self.policy.optimizer.param_groups[0]["lr"])
        record("train/n_updates", self._n_updates, exclude="tensorboard")
        if estimates.swaps:
            record("train/ppi_swaps", int(estimates.swaps))

    def _setup_lr_schedule(self) -> None:
        if self.learning_rate == "auto":
            self.lr_schedule = ConstantSchedule(adaptation.FIRST_LEARNING_RATE)
        else:
            super()._setup_lr_schedule()

    def _setup_model(self) -> None:
        super()._setup_model()
        policy = self.policy
        self._impose_beta()
        self._updater = Updater(policy, self.loss, self.risk, self.max_grad_norm, self.compile)
        self._evaluate = Evaluator(self.compile)

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_updater", "_evaluate"]
