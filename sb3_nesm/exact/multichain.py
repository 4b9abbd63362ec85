"""
Solve the Bellman equation at a risk of 0 or above, when the rate may depend on the state.

Each end component has a rate of its own. A state's rate is that of the best way to end up in one. Only the moves that
preserve the rate then compete on differential value.
"""

from dataclasses import replace

import numpy as np

from sb3_nesm.exact.bellman import Bellman
from sb3_nesm.exact.chains import LongRun
from sb3_nesm.exact.graphs import end_components
from sb3_nesm.exact.linear import block_means
from sb3_nesm.exact.newton import Estimate, fixed_point, tolerance

#: Rates that differ by less than this share of their size are equal.
RATE_TIE = 1e-10


def solve_multichain(bellman: Bellman) -> tuple[Bellman, Estimate]:
    """Return the operator without the moves that lose rate, and its fixed point."""
    inside, guess, labels = components(bellman)
    own = fixed_point(inside, guess)
    own = replace(own, values=centred_values(inside, own))
    if not labels.any():
        return bellman, own
    tie = RATE_TIE * abs(own.rates).max() + 10 * tolerance(inside, own, inside(own.values, own.rates))
    rates = _best_reachable_rates(bellman, own, tie)
    stays = own.free & ~np.isin(labels, labels[rates > own.rates + tie])
    bellman = bellman.keeping(_preserves_rate(bellman, rates, tie))
    estimate = Estimate(np.where(stays, own.values, 0), np.where(stays, own.rates, rates), free=~stays)
    if np.isinf(bellman.beta):
        # A component may have a way out at the same rate, to be taken if it has the higher value.
        estimate = replace(estimate, free=np.ones_like(stays), floor=np.where(stays, own.values, -np.inf))
    else:
        bellman = bellman.keeping(inside.kept | ~stays[bellman.mdp.states])
    return bellman, fixed_point(bellman, estimate) if estimate.free.any() else estimate


def components(bellman: Bellman) -> tuple[Bellman, Estimate, np.ndarray]:
    """Return the operator that stays inside the end components, a first guess at its fixed point, and their labels."""
    mdp = bellman.mdp
    labels, kept = end_components(mdp, bellman.kept, lucky=bellman.tilt > 0)
    zeros = np.zeros(mdp.n_states)
    return bellman.keeping(kept), Estimate(zeros, zeros, mdp.state_sums(kept) > 0, labels), labels


def centred_values(bellman: Bellman, estimate: Estimate) -> np.ndarray:
    """Shift each block's values to a long-run mean of zero, which makes those of different blocks comparable."""
    assert estimate.blocks is not None
    mdp, free = bellman.mdp, estimate.free
    chain = mdp.state_matrix(bellman(estimate.values, estimate.rates).flows(mdp))[free][:, free]
    values = estimate.values.copy()
    values[free] -= block_means(LongRun(chain).mean(values[free]), estimate.blocks[free])
    return values


def _best_reachable_rates(bellman: Bellman, own: Estimate, tie: float) -> np.ndarray:
    """Solve the stopping problem in which staying in a component pays its rate, and nothing else pays."""
    rates = np.where(own.free, own.rates, own.rates[own.free].min())
    if np.ptp(rates) <= tie:
        return rates
    unpaid = replace(bellman.mdp, rewards=np.zeros_like(bellman.mdp.rewards))
    stopping = replace(_sharp(bellman), mdp=unpaid)
    return fixed_point(stopping, Estimate(rates, np.zeros_like(rates), np.ones_like(own.free), floor=rates)).values


def _preserves_rate(bellman: Bellman, rates: np.ndarray, tie: float) -> np.ndarray:
    """Flag the outcomes of the actions with the best rate. A risk seeker also counts on their best outcomes."""
    mdp = bellman.mdp
    after = rates[mdp.next_states]
    action_rates, _ = _sharp(bellman).over_outcomes(after)
    reached = after if bellman.tilt > 0 else action_rates.ravel()[mdp.rows]
    return reached >= action_rates.max(axis=1)[mdp.states] - tie


def _sharp(bellman: Bellman) -> Bellman:
    """Return the operator as it acts on rates: over an endless run, they outweigh any finite KL cost."""
    return replace(bellman, beta=np.inf, tilt=np.inf if bellman.tilt > 0 else 0.0)
