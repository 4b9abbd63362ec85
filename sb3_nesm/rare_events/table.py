"""
Both eigenvectors of the tilted matrix as tables, for steps whose observations repeat.

On the logged steps, the fixed point of EVAL's equation at ``risk=1`` is the leading eigenvector of the empirical tilted
matrix. That fits the noise too, and so its eigenvalue is too high. Perturbation theory gives the bias, once the
eigenvalues that the noise cannot tell apart are pooled.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import linalg, sparse, stats

from sb3_nesm.exact.graphs import strong_components
from sb3_nesm.rare_events.quotient import quotient
from sb3_nesm.rare_events.run import Run
from sb3_nesm.rare_events.support import HOPELESS, MIN_EFFECTIVE_STEPS, Verdict, judge

# A table needs this many steps per observation. Its matrices are dense, which limits their size.
MIN_REPEATS, MAX_OBSERVATIONS = 20, 1000
# This share of the steps must be among observations that all lead to one another.
MIN_RECURRENT = 0.99
MAX_NEWTON_STEPS, TOLERANCE = 100, 1e-12
# One of Newton's steps moves log χ(x') − log χ(x) by at most this. A longer one can cut the driven process in two.
MAX_SHIFT = 2.0
# Eigenvalues within this many standard errors of the leading one may be tied with it...
TIE_WIDTH = 8.0
# ...unless noise would scatter them so far less often than this.
TIE_LEVEL = 0.01
# The driven process may step to unexplored observations at this rate, over the root of its effective steps.
MAX_LEAK = 0.25


def capacity(n_steps: int) -> int:
    """The most observations that a table of so many steps may hold."""
    return min(n_steps // MIN_REPEATS, MAX_OBSERVATIONS)


def tables_of(run: Run) -> list[Table]:
    """
    Return a table for each class of observations that all lead to one another, or none if tables do not suit the run.

    An ordinary run can vouch for one class at most, since it passes through any other only once.
    """
    n = len(run.observations)
    if not run.steered and n > capacity(len(run)):
        return []
    moves = sparse.csr_array((np.ones(len(run)), (run.sources, run.targets)), (n, n))
    labels = strong_components(moves)
    left, inner = labels[run.sources], (labels[run.sources] == labels[run.targets])
    if not run.steered:
        kept = inner & (left == np.bincount(left).argmax())
        return [Table(run, kept, ~inner)] if kept.mean() >= MIN_RECURRENT else []
    cyclic = np.unique(left[inner & (run.durations > 0)])
    # A way out of a class is known if it leads on to a class that has been explored.
    known = np.isin(labels, cyclic[np.bincount(left)[cyclic] >= MIN_REPEATS])
    while (more := (moves @ known > 0) & ~known).any():
        known |= more
    return [Table(run, left == label, ~inner & ~known[run.targets]) for label in cyclic]


@np.errstate(all="ignore")  # a hopeless tilt may overflow, and is then refused
def tabulate(tables: list[Table], tilts: Iterable[float]) -> list[Verdict]:
    """
    Estimate λ at every tilt: the largest of the tables'.

    :param tables: The classes of a run, with rewards of mean 0 and of a spread near 1
    :param tilts: The tilts, none of them 0
    """
    verdicts = []
    for tilt in tilts:
        try:
            solutions = [table.solve(tilt) for table in tables]
            best = int(np.argmax([solution.value for solution in solutions]))
            verdicts.append(tables[best].verdict(tilt, solutions[best]))
        except np.linalg.LinAlgError:
            verdicts.append(HOPELESS)
    return verdicts


@dataclass(frozen=True)
class Solution:
    """
    The leading eigenvector of an empirical tilted matrix.

    :param value: The log of its eigenvalue, per unit of time
    :param log_chi: log χ
    :param gains: exp δ, for each distinct step
    :param occupancy: The share of the driven process's steps that leave each observation
    """

    value: float
    log_chi: np.ndarray
    gains: np.ndarray
    occupancy: np.ndarray


@dataclass(frozen=True)
class _Modes:
    """
    The leading mode of the driven matrix, or several pooled.

    :param count: How many
    :param chi: A right vector
    :param left: A left vector, whose product with ``chi`` is 1
    :param eigenvalue: The mean of the modes' eigenvalues, as those vectors weigh them
    :param noise: Its standard error
    :param bias: Its bias, to second order in the noise
    :param scatter: The variance of the eigenvalues
    :param expected_scatter: What noise alone would make that
    """

    count: int
    chi: np.ndarray
    left: np.ndarray
    eigenvalue: float
    noise: float
    bias: float
    scatter: float
    expected_scatter: float


class Table:
    """
    The distinct steps from a class of observations, with their frequencies.

    :param run: A run
    :param kept: Which of its steps to count. One that leaves the class is lost to it: its gain is 0.
    :param blind: Steps that went where the run knows no way on. They say nothing of λ, but that it may be incomplete.
    """

    def __init__(self, run: Run, kept: np.ndarray, blind: np.ndarray):
        inside = np.bincount(run.sources[kept], minlength=len(run.observations)) > 0
        numbers, openings = inside.cumsum() - 1, run.sources[kept & blind]
        run = run.take(np.flatnonzero(kept & ~blind))
        #: The class's observations, as rows of the run's.
        self.rows, self.lost = np.flatnonzero(inside), ~inside[run.targets]
        sources, targets = numbers[run.sources], numbers[np.where(self.lost, run.sources, run.targets)]
        self.visits = np.bincount(sources)
        self.openings = np.bincount(numbers[openings], minlength=len(self.rows)) / self.visits
        self.run = replace(run, sources=sources, targets=targets, cuts=run.cuts | self.lost)

        columns = np.array([self.lost, run.durations, run.rewards, targets, sources])
        columns = columns[:, np.lexsort(columns)]
        firsts = np.flatnonzero(np.diff(columns, prepend=np.nan).any(0))
        self.penalties = np.where(columns[0, firsts], -np.inf, 0.0)
        self.durations, self.rewards = columns[1:3, firsts]
        self.targets, self.sources = columns[3:, firsts].astype(int)
        self.n, self.starts = len(self.visits), np.flatnonzero(np.diff(self.sources, prepend=-1))
        self.probabilities = np.diff(firsts, append=len(run)) / self.visits[self.sources]

    def solve(self, tilt: float, log_chi: np.ndarray | None = None) -> Solution:
        """Newton's method on E[exp δ | x] = 1, from a guess of log χ if there is one."""
        value, log_chi = 0.0, np.zeros(self.n) if log_chi is None else log_chi
        for _ in range(MAX_NEWTON_STEPS):
            delta = tilt * self.rewards - value * self.durations + log_chi[self.targets] - log_chi[self.sources]
            delta += self.penalties
            errors = np.maximum.reduceat(delta, self.starts)
            errors += np.log(self._mean(np.exp(delta - errors[self.sources])))
            gains = np.exp(delta - errors[self.sources])
            # log χ of the first observation stays put, and λ takes its column.
            jacobian = np.eye(self.n) - self._matrix(gains)
            jacobian[:, 0] = self._mean(gains * self.durations)
            if abs(errors).max() <= TOLERANCE * (1 + abs(tilt) + abs(log_chi).max()):
                occupancy = np.linalg.solve(jacobian.T, np.eye(1, self.n)[0]).clip(min=np.finfo(float).tiny)
                return Solution(value, log_chi, gains, occupancy / occupancy.sum())
            step = np.linalg.solve(jacobian, errors)
            shift = np.append(0, step[1:])
            share = MAX_SHIFT / max(abs(shift[self.targets] - shift[self.sources]).max(), MAX_SHIFT)
            value, log_chi = value + share * step[0], log_chi + share * shift
        raise np.linalg.LinAlgError(f"The eigenvector at tilt {tilt} did not converge.")

    def verdict(self, tilt: float, solution: Solution) -> Verdict:
        """Take the bias off a solution's λ, and find its error."""
        if len(self.run) < MIN_EFFECTIVE_STEPS:
            return HOPELESS
        # In units of that χ, the tilted matrix is the driven process's, with an eigenvalue of 1. The modes are its.
        ones, gains, occupancy = np.ones(self.n), solution.gains, solution.occupancy
        leading = self._measure(gains, np.outer(ones, occupancy), ones, occupancy, self._revisits)
        modes = self._pool(gains, solution.log_chi, TIE_WIDTH * leading.noise) or leading
        elapsed = (modes.chi * modes.left) @ self._mean(gains * self.durations)
        correction = (np.log(modes.eigenvalue) - modes.bias) / elapsed
        # One of the pooled modes may lead after all: by anything up to the luckiest, and by a single mode's noise.
        lone_noise = modes.noise * np.sqrt(modes.count - 1) / elapsed
        doubt = 0.0 if modes is leading else np.hypot(correction / np.sqrt(3), lone_noise)

        # The order of the steps shows what their counts cannot: autocorrelation, and signs of a hidden state.
        log_chi, log_w = solution.log_chi + np.log(modes.chi), np.log(modes.left / self.visits) - solution.log_chi
        measured = quotient(self.run, tilt, [(slice(0, len(self.run)), log_chi, log_w)], self.lost)
        measured = replace(measured, value=solution.value + correction)
        if self.run.steered:  # its steps come sorted by observation, so only the counts can show the noise
            measured = replace(measured, noise=modes.noise / elapsed, bias=0.0)
        verdict = judge([measured], measured.bias, tilt)
        verdict = replace(verdict, fit_error=np.hypot(verdict.fit_error, doubt))
        return verdict.refused() if self.leaks(solution) else verdict

    def leaks(self, solution: Solution) -> bool:
        """Whether the driven process meets unexplored observations often enough for them to matter."""
        effective_steps = 1 / (solution.occupancy**2 / self.visits).sum()
        return bool(solution.occupancy @ self.openings > MAX_LEAK / np.sqrt(effective_steps))

    def scatter(self, solution: Solution) -> np.ndarray:
        """The standard deviation of exp δ at each observation."""
        return np.sqrt(self._mean((solution.gains - 1) ** 2))

    def contention(self, solution: Solution, margin: float) -> np.ndarray:
        """Sum the occupancies of the driven matrix's modes, each times (margin / (margin + its gap))²."""
        returns = margin * np.linalg.inv((1 + margin) * np.eye(self.n) - self._matrix(solution.gains))
        return (returns * returns.T).sum(1).clip(min=0)

    @cached_property
    def _revisits(self) -> np.ndarray:
        """The extra visits to each column's observation that follow one to each row's. Quotas allow none."""
        if self.run.steered:
            return np.zeros((self.n, self.n))
        return _green(self._matrix(1.0), np.outer(np.ones(self.n), self.visits / self.visits.sum()))

    def _pool(self, gains: np.ndarray, log_chi: np.ndarray, width: float) -> _Modes | None:
        """
        Pool the modes that are tied with the leading one, if there are any.

        Among tied states the leading eigenvector sits on the luckiest, and no smooth correction undoes a maximum. But
        the space that the tied modes span owes little to luck, and in it is a mixture that weighs their steps evenly.
        """
        driven = self._matrix(gains)
        cut = _widest_gap(driven, width)
        if cut is None:
            return None
        eigenvalues, left, right = linalg.eig(driven, left=True)
        tied = abs(1 - eigenvalues) < cut
        left, right = left[:, tied].conj(), right[:, tied]
        projector = (right @ np.linalg.solve(left.T @ right, left.T)).real
        chi, shares = np.exp(log_chi - log_chi.max()), abs(projector.diagonal())
        even = _flattest(right, chi, shares), _flattest(left, 1 / (self.visits * chi), shares)
        # These weights grow with the visits, so revisits dilute nothing.
        modes, freedom = self._measure(gains, projector, *even, np.zeros_like(driven)), tied.sum() - 1
        limit = modes.expected_scatter * stats.chi2.isf(TIE_LEVEL, freedom) / freedom
        return modes if abs(modes.scatter) <= limit else None

    def _measure(
        self, gains: np.ndarray, projector: np.ndarray, chi: np.ndarray, left: np.ndarray, revisits: np.ndarray
    ) -> _Modes:
        """Measure some modes, given the projector onto them and a right and a left vector among them."""
        driven, back = self._matrix(gains), (self.targets, self.sources)
        left, image = left / (left @ chi), driven @ chi
        eigenvalue = left @ image
        surprises = gains * chi[self.targets] - image[self.sources]

        def covariance(other: np.ndarray) -> float:
            """Of the eigenvalue with each observation's mean of a number per step, summed over the observations."""
            return (left / self.visits) @ self._mean(surprises * other)

        noise = np.sqrt(abs(covariance(surprises * left[self.sources])))
        # Luck in an observation's steps counts again each time that the driven process returns there, up to the horizon
        # of 1 / noise where the expansion ends. The ordinary process's revisits add steps, and so dilute it.
        returns = _green(driven / (eigenvalue + noise), projector) / eigenvalue
        bias = covariance(gains * returns[back] - revisits[back]) / eigenvalue
        scatter, expected_scatter = (
            left @ driven @ image - eigenvalue**2,
            covariance(gains * projector[back]) - noise**2,
        )
        return _Modes(round(projector.trace()), chi, left, eigenvalue, noise, bias, scatter, expected_scatter)

    def _mean(self, values: np.ndarray) -> np.ndarray:
        """Average a number per step over the steps from each observation."""
        return np.add.reduceat(self.probabilities * values, self.starts)

    def _matrix(self, gains: np.ndarray | float) -> np.ndarray:
        cells = self.sources * self.n + self.targets
        return np.bincount(cells, self.probabilities * gains, self.n**2).reshape(self.n, self.n)


def _widest_gap(matrix: np.ndarray, width: float) -> float | None:
    """The distance from 1 of the widest gap in the spectrum that starts within ``width``, unless that is the first."""
    distances = np.append(np.sort(abs(1 - np.linalg.eigvals(matrix))), 2.0)
    last = np.diff(distances)[distances[:-1] <= np.fmax(width, distances[0])].argmax()
    return distances[last : last + 2].mean() if last else None


def _flattest(vectors: np.ndarray, scale: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """The mixture of the columns that, times ``scale``, is nearest to a constant where ``shares`` are large."""
    roots = np.sqrt(shares)
    return abs(vectors @ np.linalg.lstsq((roots * scale)[:, None] * vectors, roots, rcond=None)[0])


def _green(matrix: np.ndarray, projector: np.ndarray) -> np.ndarray:
    """Sum the powers of a matrix, without the modes that ``projector`` keeps."""
    rest = np.eye(len(matrix)) - projector
    return np.linalg.solve(np.eye(len(matrix)) - matrix @ rest, rest)
