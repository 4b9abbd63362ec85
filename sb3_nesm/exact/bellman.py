"""The soft, risk-sensitive Bellman operator, in log space."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from sb3_nesm.exact.graphs import check_time_passes
from sb3_nesm.tabular import MDP


def soft_mean(
    values: np.ndarray, weights: np.ndarray, offsets: np.ndarray, tilt: float, kept: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """
    Return (1/t) log Σ w exp(t x) over each segment, and the tilted weights, which are its gradient.

    That is the mean at t = 0, and the maximum or minimum at t = ±∞. A segment with nothing kept gives −∞.

    :param values: x, finite where it is kept
    :param weights: w, which sums to 1 over each segment and is positive where it is kept
    :param offsets: Segment i is ``offsets[i]:offsets[i + 1]``, never empty
    :param tilt: t
    :param kept: The terms of the sum. The others' weight is lost, not shared out.
    """
    starts, sizes = offsets[:-1], np.diff(offsets)
    if tilt == 0:
        tilted = weights * kept
        alive = np.logical_or.reduceat(kept, starts)
        return np.where(alive, np.add.reduceat(tilted * values, starts), -np.inf), tilted
    sign = np.sign(tilt)
    signed = np.where(kept, sign * values, -np.inf)
    peak = np.maximum.reduceat(signed, starts)
    alive = peak > -np.inf
    below = signed - np.repeat(np.where(alive, peak, 0), sizes)
    tilted = weights * (below == 0 if np.isinf(tilt) else np.exp(abs(tilt) * below))
    total = np.where(alive, np.add.reduceat(tilted, starts), 1)
    if np.isfinite(tilt):
        # Near a total of 1, as at a small tilt, only its shortfall from 1 holds enough digits.
        shortfall = np.add.reduceat(weights * np.expm1(abs(tilt) * below), starts)
        peak += np.where(total > 0.5, np.log1p(np.maximum(shortfall, -0.75)), np.log(total)) / abs(tilt)
    return np.where(alive, sign * peak, -np.inf), tilted / np.repeat(total, sizes)


class Backup(NamedTuple):
    """
    One application of the Bellman operator.

    :param advantages: Q(s, a) − V(s), of shape (S, A)
    :param residuals: The new V less the old, per state
    :param policy: The posterior policy, of shape (S, A)
    :param probabilities: The driven probability of each outcome, given its state and action
    """

    advantages: np.ndarray
    residuals: np.ndarray
    policy: np.ndarray
    probabilities: np.ndarray

    def flows(self, mdp: MDP) -> np.ndarray:
        """Return the probability of each outcome, given its state."""
        return self.policy.ravel()[mdp.rows] * self.probabilities


@dataclass(frozen=True, eq=False)
class Bellman:
    """
    Q(s, a) = (1/t) log E exp(t (r − θ·duration + V(s'))), and V(s) = (1/β) log Σ π0(a|s) exp(β Q(s, a)).

    :param mdp: The MDP
    :param prior: π0, of shape (S, A)
    :param beta: β
    :param tilt: t, which is κβ
    :param kept: The outcomes that count. An action with none, as with a zero in the prior, is forbidden.
    """

    mdp: MDP
    prior: np.ndarray
    beta: float
    tilt: float
    kept: np.ndarray

    @classmethod
    def of(cls, mdp: MDP, prior: np.ndarray, beta: float, tilt: float) -> Bellman:
        """Return the operator that keeps every outcome that the prior allows."""
        if tilt:
            check_time_passes(mdp, prior, lucky=True)
        return cls(mdp, prior, beta, tilt, prior.ravel()[mdp.rows] > 0)

    def keeping(self, kept: np.ndarray) -> Bellman:
        """Return the operator that also drops the outcomes outside ``kept``."""
        return replace(self, kept=self.kept & kept)

    def relative_to(self, values: np.ndarray) -> Bellman:
        """Return the operator on corrections to ``values``, whose differences it adds to the rewards."""
        return replace(self, mdp=replace(self.mdp, rewards=self.surprises(values, np.zeros_like(values))))

    def surprises(self, values: np.ndarray, rates: np.ndarray) -> np.ndarray:
        """Return r − θ(s)·duration + V(s') − V(s) for each outcome."""
        mdp = self.mdp
        return (mdp.rewards - rates[mdp.states] * mdp.durations) + (values[mdp.next_states] - values[mdp.states])

    def over_outcomes(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the risk-sensitive mean of a value per outcome, of shape (S, A), and the driven probabilities."""
        means, probabilities = soft_mean(values, self.mdp.probabilities, self.mdp.offsets, self.tilt, self.kept)
        return means.reshape(self.prior.shape), probabilities

    def __call__(self, values: np.ndarray, rates: np.ndarray) -> Backup:
        return self.backup(self.surprises(values, rates))

    def backup(self, surprises: np.ndarray) -> Backup:
        """Apply the operator, given the surprise of each outcome."""
        advantages, probabilities = self.over_outcomes(surprises)
        flat = advantages.ravel()
        offsets = np.arange(0, flat.size + 1, self.mdp.n_actions)
        residuals, policy = soft_mean(flat, self.prior.ravel(), offsets, self.beta, flat > -np.inf)
        return Backup(advantages, residuals, policy.reshape(self.prior.shape), probabilities)


def greedy(q: np.ndarray, prior: np.ndarray, tolerance: float | np.ndarray) -> np.ndarray:
    """Return the prior, restricted to the actions within ``tolerance`` of the best."""
    policy = prior * (q >= q.max(axis=1, keepdims=True) - tolerance)
    return policy / policy.sum(axis=1, keepdims=True)
