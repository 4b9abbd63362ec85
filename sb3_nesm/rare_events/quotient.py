"""
The eigenvalue that a pair of approximate eigenvectors implies on a run.

λ solves  Σ w(x) χ(x) (exp δ − 1) = 0.  That holds if either eigenvector is right, so the fit's errors enter only as a
product. w·χ is the driven occupancy over the data's, and so the weight of a step's noise in λ.
"""

import math
from dataclasses import dataclass

import numpy as np

from sb3_nesm.rare_events.run import Run

# Errors come from the spread between this many stretches of the run, which allows for autocorrelation.
N_STRETCHES = 100
# δ is summed over windows, which corrects what the fit missed. They grow until exp(Σδ) has this variance...
WINDOW_VARIANCE = 0.25
# ...or they fill this share of a stretch, or of an episode that a time limit cuts.
WINDOW_SHARE = 0.05
MAX_NEWTON_STEPS = 50
# Noise explains a difference between two estimates of up to this many standard deviations.
DEVIATIONS = 1.5
# The tail of the weights is judged from this many of the largest.
TAIL_STEPS, TOP_STEPS = 100, 25
TAIL_SHARE = 0.25
# They are at the edge of what the run saw if they come in fewer stretches than this.
EDGE_VISITS = 20
# The δ of a lost step. Running sums need it finite.
LOST = -1e5


@dataclass(frozen=True)
class Estimate:
    """
    An estimate of λ at one tilt.

    :param value: λ
    :param influence: What each stretch of the run adds to its sampling error
    """

    value: float
    influence: np.ndarray

    def distance(self, other: Estimate) -> float:
        """The part of the difference from another estimate that noise does not explain."""
        explained = DEVIATIONS * _spread(self.influence - other.influence)
        return float(np.sqrt(np.maximum(np.square(self.value - other.value) - np.square(explained), 0)))


@dataclass(frozen=True)
class Quotient(Estimate):
    """
    An estimate, with what else its weighted steps show.

    :param noise: The standard deviation of the sampling error
    :param slope: λ', the driven process's reward rate
    :param effective_steps: How many equally weighted steps they are worth
    :param effective_visits: How many independent visits those steps come in
    :param tail: Hill's index of the largest weights. From ½ up, a tail like theirs has no variance.
    :param edge: The mean weight of the heaviest steps, over that of all, if they come in few visits. Otherwise 0.
    :param bias: The bias that shows, as when the windows' length is changed
    """

    noise: float
    slope: float
    effective_steps: float
    effective_visits: float
    tail: float
    edge: float
    bias: float


def quotient(
    run: Run, tilt: float, folds: list[tuple[slice, np.ndarray, np.ndarray]], lost: np.ndarray | bool = False
) -> Quotient:
    """
    Estimate λ at a tilt.

    :param run: The run
    :param tilt: s
    :param folds: Consecutive parts of the run, each with a log χ and a log w. Fitted on that same part, they bias λ.
    :param lost: Steps that count for nothing. Each must end its path.
    """
    n, ends = len(run.rewards), run.cuts.copy()
    log_weights, gains = np.empty(n), np.where(lost, LOST, tilt * run.rewards)
    for steps, log_chi, log_w in folds:
        here = log_chi[run.sources[steps]].astype(float)
        gains[steps] += log_chi[run.targets[steps]] - here
        log_weights[steps] = here + log_w[run.sources[steps]]
        log_weights[steps] -= normalize(log_weights[steps])[1] + math.log(n / len(here))
        ends[steps.stop - 1] = True
    weights, stretches = np.exp(log_weights), np.arange(N_STRETCHES) * n // N_STRETCHES

    def solve(gains: np.ndarray, durations: np.ndarray, value: float) -> tuple[Estimate, np.ndarray]:
        """Newton's method. It also returns each term's share of the sum."""
        equal = np.ptp(durations) == 0
        for _ in range(MAX_NEWTON_STEPS):
            shares, log_total = normalize(log_weights + gains - value * durations)
            elapsed = shares @ durations
            value += log_total / elapsed
            if equal or abs(log_total) <= 1e-6 * abs(value) * elapsed:
                break
        return Estimate(value, np.add.reduceat(shares - weights, stretches) / elapsed), shares

    single, shares = solve(gains, run.durations, 0.0)
    variance = weights @ np.expm1((gains - single.value * run.durations).clip(max=30)) ** 2
    longest = WINDOW_SHARE * n / max(N_STRETCHES, run.cuts.sum())
    length = max(int(np.nan_to_num(min(WINDOW_VARIANCE / (variance + 1e-300), longest))), 1)

    positions = np.arange(n)
    stops = np.minimum.accumulate(np.where(ends, positions, n)[::-1])[::-1] + 1
    totals = [np.concatenate([[0], np.cumsum(x)]) for x in (gains, run.durations)]

    def over_windows(length: int) -> Estimate:
        last = np.minimum(positions + length, stops)
        window_gains, window_durations = (total[last] - total[:-1] for total in totals)
        return solve(window_gains, window_durations, single.value)[0]

    short = single if length == 1 else over_windows(length)
    # What the eigenvectors miss falls as one over the length, so doubling the length shows half of it.
    bias = 2 * short.distance(over_windows(2 * length))
    return Quotient(
        short.value,
        short.influence,
        noise=_spread(short.influence),
        slope=(shares @ run.rewards) / (shares @ run.durations),
        effective_steps=1 / (shares @ shares),
        effective_visits=n if run.steered else 1 / (_spread(np.add.reduceat(shares, stretches)) ** 2 + 1 / n),
        tail=tail_index(shares),
        edge=0.0 if run.steered else _edge(weights),
        bias=bias,
    )


def _edge(weights: np.ndarray) -> float:
    """A run that seldom came to its heaviest states, but lingered there, has not shown what lies beyond them."""
    heaviest = np.flatnonzero(weights >= np.partition(weights, -TAIL_STEPS)[-TAIL_STEPS])
    visits = len(np.unique(heaviest * N_STRETCHES // len(weights)))
    return weights[heaviest].mean() / weights.mean() if 0 < visits < EDGE_VISITS else 0.0


def tail_index(shares: np.ndarray) -> float:
    """Hill's index, or 0 if the largest weights add too little to the variance for their shape to matter."""
    largest = np.sort(np.partition(shares, -TAIL_STEPS)[-TAIL_STEPS:])
    if largest @ largest < TAIL_SHARE * (shares @ shares):
        return 0.0
    logs = np.log(largest)
    # A few equal weights on top, as from one rare reward, are a step and no tail.
    return min(logs.mean() - logs[0], 2 * (logs[-TOP_STEPS:].mean() - logs[-TOP_STEPS]))


def normalize(logs: np.ndarray) -> tuple[np.ndarray, float]:
    """Return exp(logs) scaled to sum to 1, and the log of their sum."""
    largest = logs.max()
    terms = np.exp(logs - largest)
    total = terms.sum()
    return terms / total, largest + math.log(total)


def _spread(influence: np.ndarray) -> float:
    return math.sqrt(len(influence) * influence.var(ddof=1))
