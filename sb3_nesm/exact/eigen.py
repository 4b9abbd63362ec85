"""The leading eigenvalue of the tilted matrix, and both of its eigenvectors."""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import logsumexp

from sb3_nesm.exact.bellman import Bellman
from sb3_nesm.exact.multichain import RATE_TIE
from sb3_nesm.exact.solver import Solution, solve
from sb3_nesm.exact.tasks import as_mdp, as_policy
from sb3_nesm.tabular import MDP


class Eigenvectors(NamedTuple):
    """
    The eigenvalue exp(βθ), and the logarithms of the eigenvectors, each of shape (S, A).

    :param theta: θ
    :param log_u: The left eigenvector: how much future a state and action has. Σ u v = 1.
    :param log_v: The right eigenvector: where the tilted process is at the end of a long run. Σ v = 1.
    """

    theta: float
    log_u: np.ndarray
    log_v: np.ndarray


def eigenvectors(P: Any, R: Any = None, beta: float = 1.0, prior: Any = None, durations: Any = None) -> Eigenvectors:
    """
    Diagonalise P̃[(s', a'), (s, a)] = p(s'|s, a) π0(a'|s') exp(β r), in log space. The arguments are :func:`solve`'s.

    The product u v is the occupancy of ``solve(P, R, beta, risk=1)``.
    """
    if beta == np.inf:
        raise ValueError("The tilted matrix needs a finite beta")
    mdp = as_mdp(P, R, durations=durations)
    prior = as_policy(mdp, prior, "prior")
    forward = solve(mdp, beta=beta, prior=prior, risk=1)
    theta = float(forward.rates.max())
    rewards = mdp.rewards - theta * mdp.durations
    after = _leading_values(forward)[mdp.next_states]
    q, _ = Bellman(mdp, prior, beta, beta, after > -np.inf).over_outcomes(rewards + after)
    log_u = beta * q
    with np.errstate(divide="ignore"):
        log_prior = np.log(prior)
    log_weights = log_prior.ravel()[mdp.rows] + np.log(mdp.probabilities) + beta * rewards
    backward = solve(_reversed(mdp, log_weights), beta=1, risk=1)
    log_v = _leading_values(backward, scale=1 + abs(beta * theta))[:, None] + log_prior
    log_v -= logsumexp(log_v)
    overlap = logsumexp(log_u + log_v)  # −∞ if the eigenvalue is defective, when no scale gives Σ u v = 1.
    return Eigenvectors(theta, log_u - (overlap if np.isfinite(overlap) else 0), log_v)


def _leading_values(solution: Solution, scale: float = 0.0) -> np.ndarray:
    """Return the values, with −∞ (a zero of the eigenvector) wherever the best rate is out of reach."""
    rates = solution.rates
    return np.where(rates >= rates.max() - RATE_TIE * (scale + abs(rates).max()), solution.values, -np.inf)


def _reversed(mdp: MDP, log_weights: np.ndarray) -> MDP:
    """Return a chain whose tilted matrix at β = 1 is the transpose of the one with these entries and eigenvalue 1."""
    possible = log_weights > -np.inf
    # A state that nothing leads to gets a loop with an eigenvalue below 1, which makes its entry zero.
    orphans = np.setdiff1d(np.arange(mdp.n_states), mdp.next_states[possible])
    sources = np.concatenate([mdp.next_states[possible], orphans])
    order = np.argsort(sources, kind="stable")
    targets = np.concatenate([mdp.states[possible], orphans])[order]
    log_weights = np.concatenate([log_weights[possible], np.full(len(orphans), -1.0)])[order]
    counts = np.bincount(sources)
    sizes, offsets = np.repeat(counts, counts), np.append(0, np.cumsum(counts))
    return MDP(1, offsets, targets, 1 / sizes, log_weights + np.log(sizes), np.ones(len(sizes)), mdp.start)
