"""
Find a fixed point of the Bellman operator by policy iteration, which is Newton's method.

The Newton system is singular whenever a policy has several closed classes, and nearly so at a large β. So each solve is
an implicit step of value iteration over a long horizon H: it charges state s the rate θ + (V(s) − V_old(s)) / H.
That is a discounted problem, on which policy iteration always converges. Repeating it leaves no trace of H.
"""

from dataclasses import dataclass, replace

import numpy as np

from sb3_nesm.exact.bellman import Backup, Bellman
from sb3_nesm.exact.linear import ConvergenceError, LinearSystem, block_means

#: The residual to reach, as a share of the rewards in use.
TOLERANCE = 1e-12
#: The residual that rounding leaves, as a share of the values.
ROUNDING = 1e-14
#: Values so large that rounding leaves more than this share of the rewards are an error.
WORST_TOLERANCE = 1e-5
#: An implicit step may keep a residual of this share of the error that its horizon leaves anyway.
SLACK = 0.1
#: The horizons of successive implicit steps, in steps of mean duration. Short ones first prevent overshoot.
HORIZONS = (1e2, 1e4, 1e6, 1e8, 1e10, *[1e12] * 15)


@dataclass(frozen=True, eq=False)
class Estimate:
    """
    Values and rates on their way to a fixed point.

    :param values: V, per state
    :param rates: θ, per state
    :param free: The states to solve for. The others keep their values.
    :param blocks: Labels of closed sets that each share one unknown rate, or None if the rates are known
    :param floor: A known lower bound on the values
    """

    values: np.ndarray
    rates: np.ndarray
    free: np.ndarray
    blocks: np.ndarray | None = None
    floor: np.ndarray | float = -np.inf


def fixed_point(bellman: Bellman, estimate: Estimate) -> Estimate:
    """Solve the Bellman equation on the free states, or raise :class:`ConvergenceError`."""
    for horizon in HORIZONS:
        estimate, _ = implicit_step(bellman, estimate, horizon)
        if is_converged(bellman, estimate):
            return estimate
    raise not_converged(bellman, estimate)


def implicit_step(bellman: Bellman, estimate: Estimate, horizon: float) -> tuple[Estimate, np.ndarray]:
    """Advance value iteration by ``horizon`` steps at once. Also return the rate that each state earned meanwhile."""
    mdp, old_values = bellman.mdp, estimate.values
    mean_duration = mdp.durations.mean()
    leak = 1 / (horizon * mean_duration)
    held = None
    for _ in range(1000 + 2 * mdp.n_states):
        earned = estimate.rates + leak * (estimate.values - old_values)
        backup = bellman(estimate.values, earned)
        noise = tolerance(bellman, estimate, backup)
        enough = max(noise, SLACK * abs(earned - estimate.rates).max() * mean_duration)
        if abs(_errors(estimate, backup, noise)).max() <= enough:
            return estimate, earned
        if bellman.tilt < 0:
            # Against an adversary, Newton's method can cycle. Hold the policy until the adversary has its best reply.
            if held is None or abs((reply := _under_policy(held, backup)).residuals).max() <= enough:
                held = reply = backup
            backup = reply
        estimate = _newton_step(bellman, estimate, backup, leak, noise)
    raise not_converged(bellman, estimate)


def tolerance(bellman: Bellman, estimate: Estimate, backup: Backup) -> float:
    """Return the largest residual that counts as zero."""
    mdp = bellman.mdp
    sizes = abs(mdp.rewards) + abs(estimate.rates)[mdp.states] * mdp.durations
    # A huge penalty that the policy avoids must not loosen the tolerance much.
    in_use = mdp.state_sums(backup.flows(mdp) * sizes)[estimate.free].max() + 1e-6 * sizes.max()
    return TOLERANCE * in_use + ROUNDING * abs(estimate.values).max()


def is_converged(bellman: Bellman, estimate: Estimate) -> bool:
    """Say whether the Bellman equation holds on the free states. Its largest residual bounds the rates' error."""
    backup = bellman(estimate.values, estimate.rates)
    noise = 2 * tolerance(bellman, estimate, backup)
    if bellman.mdp.rewards.any():
        noise = min(noise, WORST_TOLERANCE * (abs(bellman.mdp.rewards).max() + abs(estimate.rates).max()))
    return bool(abs(_errors(estimate, backup, noise)).max() <= noise)


def not_converged(bellman: Bellman, estimate: Estimate) -> ConvergenceError:
    """Return the error that reports how far the estimate is from a fixed point."""
    residual = abs(bellman(estimate.values, estimate.rates).residuals[estimate.free]).max()
    return ConvergenceError(
        f"The Bellman residual is still {residual:.3g}, with values up to {abs(estimate.values).max():.3g}. "
        "The usual cause is a set of states that takes over 1e10 steps to leave, which double precision cannot resolve."
    )


def _errors(estimate: Estimate, backup: Backup, noise: float) -> np.ndarray:
    """Return the free states' residuals without their noise, which a closed class would multiply by the horizon."""
    residuals = backup.residuals
    # A floor is an earlier solve's answer, and carries that solve's error.
    matters = np.where(estimate.values > estimate.floor, abs(residuals) > noise / 4, residuals > 4 * noise)
    return np.where(matters, residuals, 0)[estimate.free]


def _under_policy(held: Backup, backup: Backup) -> Backup:
    """Return ``backup`` as it would be with the policy of ``held``, and so with the same KL cost."""
    change = np.subtract(backup.advantages, held.advantages, out=np.zeros_like(held.policy), where=held.policy > 0)
    return backup._replace(residuals=held.residuals + (held.policy * change).sum(axis=1), policy=held.policy)


def _newton_step(bellman: Bellman, estimate: Estimate, backup: Backup, leak: float, noise: float) -> Estimate:
    """Evaluate the policy and the driven dynamics of ``backup``."""
    mdp, free = bellman.mdp, estimate.free
    flows = backup.flows(mdp)
    chain, durations = mdp.state_matrix(flows), mdp.state_sums(flows * mdp.durations)[free]
    if not free.all():
        chain = chain[free][:, free]
    blocks = None if estimate.blocks is None else estimate.blocks[free]
    step = LinearSystem(chain, leak * durations, blocks, durations).solve(_errors(estimate, backup, noise))
    values, rates = estimate.values.copy(), estimate.rates.copy()
    if blocks is not None:
        shift = block_means(step, blocks)
        rates[free] += (1 + leak) * shift
        step -= shift
    values[free] += step
    if not np.isfinite(values).all():
        raise not_converged(bellman, estimate)
    return replace(estimate, values=np.maximum(values, estimate.floor), rates=rates)
