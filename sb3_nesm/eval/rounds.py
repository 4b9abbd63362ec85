"""The chores around a round of gradient steps: its length, the running statistics, the copies and the log."""

from typing import TYPE_CHECKING

from stable_baselines3.common.utils import configure_logger

from sb3_nesm.eval import copies, rate, temperature
from sb3_nesm.eval.curiosity import update_curiosity
from sb3_nesm.eval.replay import Replay
from sb3_nesm.eval.scale import update_scale
from sb3_nesm.eval.schedules import ROUND_STEPS, recent_weight

if TYPE_CHECKING:
    from sb3_nesm.eval.algorithm import EVAL

# A round that serves several calls of ``train`` spans at most this many timesteps.
LONGEST_SPAN = 128
# The temperatures and the normalisers move once in so many gradient steps.
STEER_EVERY = 64


def clock_in(model: EVAL, gradient_steps: int) -> float:
    """Check a call of ``train``, and return the timesteps since the last."""
    if not model.replay_buffer.size() or gradient_steps < 1:
        raise ValueError("train() needs a gradient step to take, and transitions from learn() or add_transitions().")
    clock = model.policy.state.clock
    elapsed, clock.trained_at = max(clock.age - clock.trained_at, 0), clock.age
    return elapsed


def begin(model: EVAL, left: int, pace: float, batch_size: int) -> Replay:
    """
    Bring the copies and the statistics up to date, and sample a round.

    :param model: The model
    :param left: The gradient steps left in this call of ``train``
    :param pace: The timesteps for each gradient step. At 0, the gradient steps are the model's clock.
    :param batch_size: The steps in a batch
    """
    policy, state = model.policy, model.policy.state
    n = max(left, int(LONGEST_SPAN / pace) if model._learning and pace else 0)
    n = min(n, model._targets.longest_round(batch_size))
    if not pace:
        state.clock.age = state.clock.trained_at = state.clock.age + n
    model._rollout.ledger.review()
    model._rollout.explorer.behaviour.rebind()
    windows = model._targets.sample(n, batch_size)
    rate.note_range(model, windows)
    if model.normalize_values:
        beta = None if model.beta == "auto" else model.beta
        factor = update_scale(
            state, windows, model.reset_reward, recent_weight(n, state.clock.updates), beta, policy.squash_output
        )
        if factor != 1 and policy.online.output_weights():
            state.episodes.end_value *= factor
            for head in policy.online, policy.lagged, policy.averaged:
                for weight in head.output_weights():
                    weight.mul_(factor)
        temperature.impose_beta(model)
    replay = Replay(windows, policy, model._vec_normalize_env, copies.refresh(model), n, batch_size)
    if not policy.online.encoder.normalizers:
        state.fit.curious = 0.0
    elif state.fit.curious:
        update_curiosity(replay)
    if _due(replay, STEER_EVERY):
        policy.online.observe(*replay.sample()[:2], recent_weight(STEER_EVERY, state.clock.updates))
    return replay


def adapt(model: EVAL, replay: Replay) -> None:
    """Now and then, steer the temperatures and measure the rate."""
    if _due(replay, STEER_EVERY):
        temperature.steer(model, replay, STEER_EVERY / ROUND_STEPS)
    if _due(replay, rate.MEASURE_EVERY):
        rate.measure(model, replay)


def _due(replay: Replay, interval: int) -> bool:
    """Whether this round takes the first gradient step, or one after a multiple of the interval."""
    return -int(replay.policy.state.clock.updates) % interval < replay.n_batches


def end(model: EVAL) -> None:
    """Close the round, if one is open."""
    if n := model._updates.end():
        copies.average(model, n)
        record(model)


def record(model: EVAL) -> None:
    """Put the state of training into the log."""
    if not hasattr(model, "_logger"):  # train() was called before any learn()
        model._logger = configure_logger(model.verbose)
    state, record = model.policy.state, model.logger.record
    if not state.clock.updates:
        return
    record("train/theta", model.theta)
    record("train/beta", state.beta)
    record("train/loss", state.fit.loss)
    record("train/entropy", state.temperature.entropy)
    record("train/reward_scale", state.scale.value)
    record("train/learning_rate", model.policy.optimizer.param_groups[0]["lr"])
    record("train/n_updates", model._n_updates, exclude="tensorboard")
    if model.seeks_return:
        record("train/reset_delay", state.episodes.charged_delay)
    if state.ppi.swaps:
        record("train/ppi_swaps", int(state.ppi.swaps))
