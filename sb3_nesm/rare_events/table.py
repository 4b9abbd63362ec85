"""
Both eigenvectors of the tilted matrix as tables, for a run whose observations repeat.

On the logged steps, the fixed point of EVAL's equation at ``risk=1`` is the leading eigenvector of the empirical tilted
matrix. That fits the noise too, and so its eigenvalue is too high. Perturbation theory gives the bias, once the
eigenvalues that the noise cannot tell apart are pooled.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import linalg, sparse, stats

from sb3_nesm.exact.graphs import strong_components
from sb3_nesm.rare_events.quotient import quotient
from sb3_nesm.rare_events.simulation import Run
from sb3_nesm.rare_events.support import Verdict, judge, refuse_outwards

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


def recurrent_part(run: Run) -> Run | None:
    """Return the steps among the observations that keep recurring, or ``None`` if a table does not suit the run."""
    n = len(run.observations)
    if n * MIN_REPEATS > len(run.sources) or n > MAX_OBSERVATIONS:
        return None
    labels = strong_components(sparse.csr_array((np.ones(len(run.sources)), (run.sources, run.targets)), (n, n)))
    inside = labels == np.bincount(labels[run.sources]).argmax()
    kept = inside[run.sources] & inside[run.targets]
    if kept.mean() < MIN_RECURRENT:
        return None
    rows, cuts = inside.cumsum() - 1, run.cuts | ~np.roll(kept, -1)
    steps = rows[run.sources], rows[run.targets], run.rewards, run.durations, cuts
    return Run(run.observations[inside], run.n_indices, *(column[kept] for column in steps))


@np.errstate(all="ignore")  # a hopeless tilt may overflow, and is then refused
def tabulate(run: Run, tilts: np.ndarray) -> list[Verdict]:
    """
    Estimate λ at every tilt.

    :param run: What ``recurrent_part`` returned, with rewards of mean 0 and of a spread near 1
    :param tilts: The tilts, none of them 0
    """
    table, verdicts = _Table(run), []
    for tilt in tilts:
        try:
            value, spread, log_chi, log_w = table.fit(tilt)
        except np.linalg.LinAlgError:
            value = spread = np.nan
            log_chi = log_w = np.full(table.n, np.nan)
        # The order of the steps shows what their counts cannot: autocorrelation, and signs of a hidden state.
        measured = quotient(run, tilt, [(slice(0, len(run.rewards)), log_chi, log_w)])
        verdict = judge([replace(measured, value=value)], measured.window_bias, tilt)
        verdicts.append(replace(verdict, fit_error=np.hypot(verdict.fit_error, spread)))
    return refuse_outwards(verdicts, tilts)


@dataclass(frozen=True)
class _Modes:
    """
    The leading mode of the driven matrix, or several pooled.

    :param chi: A right vector
    :param left: A left vector, whose product with ``chi`` is 1
    :param eigenvalue: The mean of the modes' eigenvalues, as those vectors weigh them
    :param noise: Its standard error
    :param bias: Its bias, to second order in the noise
    :param scatter: The variance of the eigenvalues
    :param expected_scatter: What noise alone would make that
    """

    chi: np.ndarray
    left: np.ndarray
    eigenvalue: float
    noise: float
    bias: float
    scatter: float
    expected_scatter: float


class _Table:
    """The distinct steps of a run, with their frequencies."""

    def __init__(self, run: Run):
        columns = np.array([run.durations, run.rewards, run.targets, run.sources])
        columns = columns[:, np.lexsort(columns)]
        firsts = np.flatnonzero(np.diff(columns, prepend=np.nan).any(0))
        self.durations, self.rewards = columns[:2, firsts]
        self.targets, self.sources = columns[2:, firsts].astype(int)
        self.visits = np.bincount(run.sources)
        self.n, self.starts = len(self.visits), np.flatnonzero(np.diff(self.sources, prepend=-1))
        self.probabilities = np.diff(firsts, append=len(run.sources)) / self.visits[self.sources]
        #: The extra visits to each column's observation that follow one to each row's, in the ordinary process.
        self.revisits = _green(self._matrix(1.0), np.outer(np.ones(self.n), self.visits / self.visits.sum()))

    def fit(self, tilt: float) -> tuple[float, float, np.ndarray, np.ndarray]:
        """Return λ less its bias, the true spread of the eigenvalues that it pools, log χ and log w."""
        value, log_chi, gains, occupancy = self._solve(tilt)
        # In units of that χ, the tilted matrix is the driven process's, with an eigenvalue of 1. The modes are its.
        ones = np.ones(self.n)
        leading = self._measure(gains, np.outer(ones, occupancy), ones, occupancy, self.revisits)
        modes = self._pool(gains, log_chi, TIE_WIDTH * leading.noise) or leading
        elapsed = (modes.chi * modes.left) @ self._mean(gains * self.durations)
        value += (np.log(modes.eigenvalue) - modes.bias) / elapsed
        spread = 0.0 if modes is leading else np.sqrt(max(modes.scatter - modes.expected_scatter, 0)) / elapsed
        return value, spread, log_chi + np.log(modes.chi), np.log(modes.left / self.visits) - log_chi

    def _solve(self, tilt: float) -> tuple[float, np.ndarray, np.ndarray, np.ndarray]:
        """Newton's method on E[exp δ | x] = 1. Return λ, log χ, each step's exp δ, and the driven occupancy."""
        value, log_chi = 0.0, np.zeros(self.n)
        for _ in range(MAX_NEWTON_STEPS):
            delta = tilt * self.rewards - value * self.durations + log_chi[self.targets] - log_chi[self.sources]
            errors = np.maximum.reduceat(delta, self.starts)
            errors += np.log(self._mean(np.exp(delta - errors[self.sources])))
            gains = np.exp(delta - errors[self.sources])
            # log χ of the first observation stays 0, and λ takes its column.
            jacobian = np.eye(self.n) - self._matrix(gains)
            jacobian[:, 0] = self._mean(gains * self.durations)
            if abs(errors).max() <= TOLERANCE * (1 + abs(tilt) + abs(log_chi).max()):
                occupancy = np.linalg.solve(jacobian.T, np.eye(1, self.n)[0]).clip(min=np.finfo(float).tiny)
                return value, log_chi, gains, occupancy / occupancy.sum()
            step = np.linalg.solve(jacobian, errors)
            shift = np.append(0, step[1:])
            share = MAX_SHIFT / max(abs(shift[self.targets] - shift[self.sources]).max(), MAX_SHIFT)
            value, log_chi = value + share * step[0], log_chi + share * shift
        raise np.linalg.LinAlgError(f"The eigenvector at tilt {tilt} did not converge.")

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
        return _Modes(chi, left, eigenvalue, noise, bias, scatter, expected_scatter)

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
