"""``estimate_scgf``: its arguments, its units and its warnings."""

import math
import warnings
from dataclasses import replace
from numbers import Real
from typing import Any

import gymnasium as gym
import numpy as np

from sb3_nesm.rare_events.crossing import MIN_UPDATES, cross_fit
from sb3_nesm.rare_events.result import SCGFEstimate
from sb3_nesm.rare_events.simulation import simulate
from sb3_nesm.rare_events.table import recurrent_part, tabulate

MIN_STEPS = 1_000
# Tilts are used in units of one over the reward's spread. The smallest gives λ'(0), and single precision sets both.
SMALLEST_TILT, LARGEST_TILT = 1e-4, 1e4


def estimate_scgf(
    env: gym.Env | str,
    tilts: Any,
    n_steps: int,
    policy: Any = None,
    seed: int | None = None,
    *,
    reset_delay: float = 100,
    reset_reward: float = 0.0,
    max_gradient_steps: int = 4096,
) -> SCGFEstimate:
    """
    Estimate λ(s) = lim (1/T) log E exp(s Σ r) at every tilt, from one run of an environment.

    The observation must be a Markov state. Tilts that the run cannot support give NaN, and one warning.

    :param env: An environment, or its id. A time limit is no ending, and ``info["duration"]`` is honoured.
    :param tilts: The values of s, of either sign
    :param n_steps: The length of the run, at least 1,000
    :param policy: Action probabilities, a function from one observation to probabilities or an action, or a trained
        model, read as ``EVAL`` reads a prior. The default is uniform.
    :param seed: Seeds the environment, the actions and the fit
    :param reset_delay: The steps of zero reward that a termination stands for, as in ``EVAL`` and ``exact``
    :param reset_reward: The reward for a termination
    :param max_gradient_steps: Where a network's training stops if λ has not settled. Observations that repeat are
        learned as a table, which needs none.
    """
    tilts = _checked_tilts(tilts)
    _check_arguments(env, n_steps, reset_delay, reset_reward, max_gradient_steps)
    rng = np.random.default_rng(seed)
    arguments = policy, int(n_steps), reset_delay, reset_reward, int(rng.integers(2**63))
    if isinstance(env, str):
        with gym.make(env) as made:
            run = simulate(made, *arguments)
    else:
        run = simulate(env, *arguments)

    mean = run.rewards.sum() / run.durations.sum()
    excess = run.rewards - mean * run.durations
    if abs(excess).max() <= 1e-12 * abs(run.rewards).max():
        warnings.warn(f"The reward rate was {mean:g} at every step, so the run shows no fluctuations.", stacklevel=2)
        ones = np.ones(len(tilts))
        return SCGFEstimate(tilts, mean * tilts, 0 * ones, 0 * ones, mean * ones, n_steps * ones, ones > 0, mean)

    spread = _long_run_spread(excess)
    scaled = tilts * spread
    # Below the smallest tilt λ is a straight line. Above the largest nothing is fitted.
    used = np.where(abs(scaled) < SMALLEST_TILT, SMALLEST_TILT, scaled)
    fitted = np.unique(np.append(used[abs(used) <= LARGEST_TILT], SMALLEST_TILT))
    run = replace(run, rewards=excess / spread)
    recurrent = recurrent_part(run)
    verdicts = tabulate(recurrent, fitted) if recurrent else cross_fit(run, fitted, max_gradient_steps, rng)
    found = dict(zip(fitted, verdicts, strict=True))
    mean_rate = mean + spread * found[SMALLEST_TILT].best.value / SMALLEST_TILT

    scgf, stderr, fit_error, rates = np.full((4, len(tilts)), np.nan)
    effective_steps, unsettled = np.zeros(len(tilts)), np.zeros(len(tilts), dtype=bool)
    for i, tilt in enumerate(tilts):
        verdict, share = found.get(used[i]), scaled[i] / used[i]
        if tilt == 0:
            scgf[i], stderr[i], fit_error[i], rates[i], effective_steps[i] = 0, 0, 0, mean_rate, n_steps
        elif verdict:
            effective_steps[i], unsettled[i] = verdict.effective_steps, verdict.enough_data and not verdict.supported
            if verdict.supported:
                scgf[i], rates[i] = mean * tilt + share * verdict.best.value, mean + spread * verdict.best.slope
                fit_error[i] = abs(share) * verdict.fit_error
                stderr[i] = math.hypot(share * verdict.best.noise, fit_error[i])
    estimate = SCGFEstimate(tilts, scgf, stderr, fit_error, rates, effective_steps, ~np.isnan(scgf), mean_rate)
    _warn_if_unsupported(estimate, unsettled)
    return estimate


def _long_run_spread(excess: np.ndarray) -> float:
    """The rewards' standard deviation, or that of their sums per step if correlation makes it larger."""
    length = math.isqrt(len(excess))
    largest = abs(excess).max()
    sums = (excess[: length**2] / largest).reshape(length, length).sum(1)
    return largest * max((excess / largest).std(), sums.std() / math.sqrt(length))


def _warn_if_unsupported(estimate: SCGFEstimate, unsettled: np.ndarray) -> None:
    scarce = ~estimate.supported & ~unsettled
    reasons = {
        "the run holds too few of the events that the tilt selects (raise `n_steps`, or use weaker tilts)": scarce,
        "the fit did not settle (raise `n_steps` or `max_gradient_steps`, and check that "
        "the observation is a Markov state)": unsettled,
    }
    parts = [
        f"At {', '.join(f'{tilt:g}' for tilt in estimate.tilts[where])} {reason}."
        for reason, where in reasons.items()
        if where.any()
    ]
    if parts:
        warnings.warn(
            " ".join(["The data do not support every tilt, and those results are NaN.", *parts]), stacklevel=3
        )


def _checked_tilts(tilts: Any) -> np.ndarray:
    message = f"`tilts` must be a finite number or a flat, non-empty list of them, not {tilts!r}."
    try:
        array = np.array(tilts, dtype=float, ndmin=1)
    except (TypeError, ValueError) as error:
        raise ValueError(message) from error
    if array.ndim != 1 or not array.size or not np.isfinite(array).all():
        raise ValueError(message)
    return array


def _check_arguments(env: Any, n_steps: Any, reset_delay: Any, reset_reward: Any, max_gradient_steps: Any) -> None:
    if not isinstance(env, gym.Env | str):
        raise ValueError(f"`env` must be one Gymnasium environment or its id, not a {type(env).__name__}.")
    for name, value, least in (
        ("n_steps", n_steps, MIN_STEPS),
        ("max_gradient_steps", max_gradient_steps, MIN_UPDATES),
        ("reset_delay", reset_delay, 0),
    ):
        if not (isinstance(value, Real) and least <= float(value) < math.inf):
            raise ValueError(f"`{name}` must be a finite number of at least {least:,}, not {value!r}.")
    if not (isinstance(reset_reward, Real) and math.isfinite(reset_reward)):
        raise ValueError(f"`reset_reward` must be a finite number, not {reset_reward!r}.")
