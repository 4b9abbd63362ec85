"""``train()``: the equations of EVAL, applied to replayed windows."""

import math
from typing import Any

import numpy as np
import torch as th
from stable_baselines3.common.utils import ConstantSchedule, configure_logger, update_learning_rate

from sb3_nesm import adaptation
from sb3_nesm.adaptation import ROUND_STEPS, STATISTICS_SPAN, recent_weight
from sb3_nesm.buffers import WindowBuffer, sample_steps
from sb3_nesm.collector import Collector
from sb3_nesm.curiosity import novelty, reward_ignores_state
from sb3_nesm.equations import rate_correction, residual, terminal_value, traced_residual
from sb3_nesm.heads.base import Head
from sb3_nesm.knobs import K
from sb3_nesm.networks import move_towards
from sb3_nesm.replay import Replay, steps_that_fit
from sb3_nesm.targets import Steps, evaluate_windows
from sb3_nesm.updates import Updater

# Q is defined up to a constant. Each round takes this share of its mean away, which keeps log u bounded.
CENTRING = 0.05


class Learner(Collector):
    """The part of ``EVAL`` that learns. The attributes are its arguments."""

    beta: Any
    risk: float
    reset_delay: float
    reset_reward: float
    compile: bool
    loss: str
    behaviour_entropy: float | None
    target_entropy: Any
    curiosity: float
    damping: float
    weight_averaging: float
    theta_step: float
    normalize_values: bool
    target_update_interval: int
    max_grad_norm: float | None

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
        steps_since_training = estimates.age - estimates.lagged_age
        for done in range(0, gradient_steps, ROUND_STEPS):
            n = min(ROUND_STEPS, gradient_steps - done)
            swapped = self._update_copies(n * max(steps_since_training / gradient_steps, 0) or n)
            replay = self._replay(n, batch_size or self.batch_size)
            steps = evaluate_windows(replay, policy.lagged, swapped, self._starts)

            delta, duration = self._residuals(steps, replay)
            correction = rate_correction(delta, duration, self.risk * estimates.sharpness).item()
            change = (1 - (1 - self.theta_step) ** (n / ROUND_STEPS)) * correction
            estimates.theta += estimates.scale * change
            targets = steps.evaluation.output + traced_residual(delta - change * duration, steps.carry)
            if self.normalize_values:
                targets -= K["centre"] * steps.evaluation.output.mean()

            loss = self._fit(replay, targets, swapped, n)
            self._adapt_temperatures(steps.evaluation.divergence.mean().item(), n / ROUND_STEPS)
        estimates.swaps_due = 0
        self._record(loss.item(), steps.evaluation.entropy.mean().item())

    def _residuals(self, steps: Steps, replay: Replay) -> tuple[th.Tensor, th.Tensor]:
        """δ for each step in units of the reward scale, and the time that θ was charged for in it."""
        estimates, seen = self.policy.estimates, steps.evaluation
        scale, v_next, duration = estimates.scale, steps.v_next, steps.duration
        early = adaptation.early_phase(estimates)
        if self.damping and early:
            v_next = v_next.lerp(seen.value.mean(), self.damping * early)
        if steps.v_start is not None:
            tilt = self.risk * estimates.sharpness
            v_end = terminal_value(
                steps.v_start, self.reset_reward / scale, self.reset_delay, estimates.theta / scale, tilt
            )
            v_next = th.where(steps.terminated, v_end, v_next)
            duration = th.add(duration, steps.terminated, alpha=self.reset_delay)
        delta = residual(steps.reward, steps.duration, estimates.theta, v_next, seen.q, scale)
        if self.curiosity and early and estimates.curious:
            delta += self.curiosity * early * estimates.curious * novelty(replay)
        return delta if steps.usable is None else th.where(steps.usable, delta, 0.0), duration

    def _update_copies(self, timesteps: float) -> Head | None:
        """Let some timesteps pass for the lagged network, do any swap that PPI asked for, and return PPI's prior."""
        policy, estimates, interval = self.policy, self.policy.estimates, self.target_update_interval
        before, estimates.lagged_age = estimates.lagged_age, round(estimates.lagged_age + timesteps, 6)
        estimates.age = max(estimates.age, round(estimates.lagged_age))
        weight = 1 - (1 - self.tau) ** (round(estimates.lagged_age) // interval - round(before) // interval)
        if weight:
            move_towards(self._tensors["lagged"], self._tensors["online"], weight)
        if estimates.swaps_due >= 1:
            move_towards(self._tensors["swapped"], self._tensors["online"], 1)
            adaptation.note_swap(estimates, fades=self.beta != "auto" or self.policy.joint is not None)
            if weight == 1:
                return policy.lagged  # the same weights, so one pass serves both
        return policy.swapped if estimates.swaps else None

    def _replay(self, n: int, batch_size: int) -> Replay:
        """Sample for ``n`` gradient steps, and follow the size of the rewards."""
        estimates, buffer = self.policy.estimates, self.replay_buffer
        size = max(batch_size, n * batch_size // K["reuse"])
        if isinstance(buffer, WindowBuffer):
            length = 1 if self.risk else min(self.n_steps, size)  # only at κ = 0 do residuals have mean zero
            windows = buffer.sample_windows(math.ceil(size / length), length, self._rng)
        else:
            windows = sample_steps(buffer, min(size, 8 * steps_that_fit(self.policy, batch_size)))
        ended = bool(windows.terminated.any())
        rewards = windows.rewards + self.reset_reward * windows.terminated if self.reset_reward else windows.rewards
        if self.normalize_values:
            weight = recent_weight(estimates, n, STATISTICS_SPAN)
            adaptation.update_scale(estimates, rewards, ended, weight, None if self.beta == "auto" else self.beta)
            self._impose_beta()
        if not estimates.updates:
            self._adapt_temperatures(0.0, 0.0)
        if (
            estimates.curious == 1
            and adaptation.early_phase(estimates)
            and (ended or not reward_ignores_state(windows, self.policy.joint))
        ):
            estimates.curious = K["cfade"] if estimates.updates else 0.0
        elif estimates.curious < 1:
            estimates.curious *= K["cfade"] if estimates.curious > 0.01 else 0
        return Replay(windows, self.policy, self._vec_normalize_env, batch_size)

    def _fit(self, replay: Replay, targets: th.Tensor, swapped: Head | None, n: int) -> th.Tensor:
        """Take ``n`` gradient steps towards the targets, and average the weights."""
        policy, estimates = self.policy, self.policy.estimates
        automatic = self.learning_rate == "auto"
        progress = max(self._current_progress_remaining, 0.0)  # a rollout may overshoot the budget
        update_learning_rate(
            policy.optimizer, adaptation.learning_rate(estimates) if automatic else self.lr_schedule(progress)
        )
        if policy.online.encoder.normalizers:
            policy.online.encoder.observe(replay.sample_observations(), recent_weight(estimates, n, STATISTICS_SPAN))
        size = n * replay.batch_size
        order = np.concatenate([self._rng.permutation(replay.size) for _ in range(math.ceil(size / replay.size))])
        loss = self._updater.fit(replay, targets, swapped, order[:size])
        move_towards(
            self._tensors["averaged"], self._tensors["online"], recent_weight(estimates, n, self.weight_averaging)
        )
        estimates.updates += n
        self._n_updates += n
        return loss

    def _adapt_temperatures(self, divergence: float, share: float) -> None:
        estimates, fixed = self.policy.estimates, self.beta != "auto"
        freedom = 1.0 if self.prior is None else adaptation.letting_go(estimates)
        if self.policy.joint:
            adaptation.steer_discrete(estimates, divergence, share, fixed, self.behaviour_entropy, freedom)
            return
        dimensions = self.policy.online.action_dim
        target = None if self.target_entropy == "auto" else math.log(2) - self.target_entropy / dimensions
        adaptation.steer_box(estimates, divergence, share, fixed, self.behaviour_entropy, freedom, target)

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

    def _record(self, loss: float, entropy: float) -> None:
        if not hasattr(self, "_logger"):  # train() was called before any learn()
            self._logger = configure_logger(self.verbose)
        estimates, record = self.policy.estimates, self.logger.record
        record("train/theta", estimates.theta)
        record("train/beta", estimates.beta)
        record("train/loss", loss)
        record("train/entropy", entropy)
        record("train/reward_scale", estimates.scale)
        record("train/learning_rate", self.policy.optimizer.param_groups[0]["lr"])
        record("train/n_updates", self._n_updates, exclude="tensorboard")
        if estimates.swaps:
            record("train/ppi_swaps", int(estimates.swaps))

    def _setup_lr_schedule(self) -> None:
        if self.learning_rate == "auto":
            self.lr_schedule = ConstantSchedule(K["lr"])
        else:
            super()._setup_lr_schedule()

    def _setup_model(self) -> None:
        super()._setup_model()
        policy = self.policy
        self._impose_beta()
        self._updater = Updater(policy, self.loss, self.risk, self.max_grad_norm, self.compile)
        self._tensors = {name: getattr(policy, name).tensors() for name in ("online", "lagged", "averaged", "swapped")}

    def _excluded_save_params(self) -> list[str]:
        return [*super()._excluded_save_params(), "_updater", "_tensors"]
