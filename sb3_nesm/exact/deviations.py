"""Large deviations of the reward under a fixed policy: how unlikely is a long run that averages x?"""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy import optimize

from sb3_nesm.exact.bellman import Bellman
from sb3_nesm.exact.dynamics import Dynamics
from sb3_nesm.exact.graphs import distances
from sb3_nesm.exact.multichain import components
from sb3_nesm.exact.newton import Estimate, fixed_point
from sb3_nesm.exact.solver import solve
from sb3_nesm.exact.tasks import as_mdp, as_policy
from sb3_nesm.tabular import MDP

#: Rates that are this close to an end of the attainable range, as a share of the ends' size, are at that end.
END_TOLERANCE = 1e-11


def scgf(
    P: Any, R: Any = None, tilts: Any = None, policy: Any = None, start: Any = None, durations: Any = None
) -> np.ndarray:
    """
    Return the scaled cumulant generating function, λ(s) = lim (1/T) log E exp(s Σ r), in the shape of ``tilts``.

    The other arguments are those of :func:`solve`. A Markov chain is given as ``P[s, s']``.

    :param tilts: The values of s, of either sign
    :param policy: In any form that :func:`policy_rate` takes. Uniform by default.
    """
    tilts = _numbers(tilts, "tilts")
    if np.isinf(tilts).any():
        raise ValueError("tilts must be finite")
    process = _Process(as_mdp(P, R, start, durations), policy)
    return np.array([process.scgf(tilt) for tilt in tilts.flat]).reshape(tilts.shape)[()]


def rate_function(
    P: Any, R: Any = None, rates: Any = None, policy: Any = None, start: Any = None, durations: Any = None
) -> np.ndarray:
    """
    Return I(x) = sup over s of (s x − λ(s)). A run of length T averages x with a probability near exp(−T I(x)).

    It is infinite outside the attainable range. The other arguments are those of :func:`scgf`.

    :param rates: The values of x, a reward per unit of time
    """
    rates = _numbers(rates, "rates")
    process = _Process(as_mdp(P, R, start, durations), policy)
    (lowest, cost_of_lowest), (highest, cost_of_highest) = process.extreme(-1), process.extreme(1)
    margin = END_TOLERANCE * max(abs(lowest), abs(highest))

    def cost(rate: float) -> float:
        if not lowest - margin <= rate <= highest + margin:
            return np.inf
        if rate <= lowest + margin or rate >= highest - margin:
            return cost_of_lowest if rate <= lowest + margin else cost_of_highest
        tilt = process.tilt_for(rate, unit=1 / (highest - lowest))
        return tilt * rate - process.scgf(tilt)

    return np.maximum([cost(rate) for rate in rates.flat], 0).reshape(rates.shape)[()]


def driven(
    P: Any, R: Any = None, tilt: float = 0.0, policy: Any = None, start: Any = None, durations: Any = None
) -> Dynamics:
    """
    Return the driven (Doob-transformed) process, whose typical runs are the policy's rare runs that average λ'(s).

    The other arguments are those of :func:`scgf`.

    :param tilt: s. At 0 the result is the policy's own process.
    """
    if not np.isfinite(tilt):
        raise ValueError(f"tilt must be finite, not {tilt}")
    mdp = as_mdp(P, R, start, durations)
    policy = as_policy(mdp, policy)
    if tilt == 0:
        return Dynamics(mdp, policy, mdp.probabilities, mdp.start)
    solution = solve(replace(mdp, rewards=tilt * mdp.rewards), beta=1, prior=policy, risk=1)
    return Dynamics(mdp, solution.policy, solution.probabilities, solution.start)


class _Process:
    """The part of a policy's chain that the start can reach. It remembers each tilt that it has solved."""

    def __init__(self, mdp: MDP, policy: Any) -> None:
        bellman = Bellman.of(mdp, as_policy(mdp, policy), beta=1, tilt=1)
        reachable = np.isfinite(distances(mdp.state_matrix(bellman.kept), np.flatnonzero(mdp.start)))
        self._bellman, self._guess, _ = components(bellman.keeping(reachable[mdp.states]))
        self._last = self._guess
        self._scgf: dict[float, float] = {}
        self._slopes: dict[float, float] = {}

    def scgf(self, tilt: float) -> float:
        """Return λ(s), the logarithm of the tilted matrix's leading eigenvalue."""
        if tilt != 0 and tilt not in self._scgf:
            self._solve(tilt)
        return self._scgf[tilt] if tilt else 0.0

    def slope(self, tilt: float) -> float:
        """Return λ'(s), the rate of the driven process in the leading component."""
        if tilt not in self._slopes:
            bellman, estimate, leader = self._solve(tilt)
            backup, mdp = bellman(estimate.values, estimate.rates), self._bellman.mdp
            start = (np.arange(mdp.n_states) == leader).astype(float)
            # The states outside every component are never reached from the leader, but need some dynamics.
            policy = np.where(estimate.free[:, None], backup.policy, bellman.prior)
            probabilities = np.where(estimate.free[mdp.states], backup.probabilities, mdp.probabilities)
            self._slopes[tilt] = Dynamics(mdp, policy, probabilities, start).reward_rate
        return self._slopes[tilt]

    def tilt_for(self, rate: float, unit: float) -> float:
        """Solve λ'(s) = rate, for a rate inside the attainable range. ``unit`` is a typical tilt."""
        self.slope(0.0)
        while min(self._slopes.values()) > rate:
            self.slope(2 * min(self._slopes) - unit)
        while max(self._slopes.values()) < rate:
            self.slope(2 * max(self._slopes) + unit)
        below = max(tilt for tilt, slope in self._slopes.items() if slope <= rate)
        above = min(tilt for tilt, slope in self._slopes.items() if slope >= rate)
        return optimize.brentq(lambda tilt: self.slope(tilt) - rate, below, above, xtol=1e-10 * unit, maxiter=500)

    def extreme(self, sign: int) -> tuple[float, float]:
        """Return the highest attainable rate (or the lowest, with ``sign`` −1), and the rate function there."""
        sharp = replace(self._tilted(sign), beta=np.inf, tilt=np.inf)
        best = fixed_point(sharp, self._guess)
        rate = best.rates[best.free].max()
        # To earn that rate, a run must keep to the moves that lose nothing against it. I is the cost of doing so.
        losses = -sharp.surprises(best.values, np.full_like(best.rates, rate))
        lossless = losses <= END_TOLERANCE * (abs(rate) * sharp.mdp.durations.max() + abs(best.values).max())
        staying, guess, _ = components(self._tilted(0).keeping(lossless))
        survival = fixed_point(staying, guess)
        return sign * rate, -survival.rates[survival.free].max()

    def _tilted(self, tilt: float) -> Bellman:
        mdp = self._bellman.mdp
        return replace(self._bellman, mdp=replace(mdp, rewards=tilt * mdp.rewards))

    def _solve(self, tilt: float) -> tuple[Bellman, Estimate, int]:
        """Solve at a tilt, from the last solution. Also return a state of the leading component."""
        bellman = self._tilted(tilt)
        self._last = estimate = fixed_point(bellman, self._last if tilt else self._guess)
        leader = int(np.argmax(np.where(estimate.free, estimate.rates, -np.inf)))
        self._scgf[tilt] = estimate.rates[leader]
        return bellman, estimate, leader


def _numbers(values: Any, name: str) -> np.ndarray:
    array = np.asarray(values, dtype=float)  # None becomes NaN.
    if np.isnan(array).any():
        raise ValueError(f"{name} must be given, and hold no NaN")
    return array
