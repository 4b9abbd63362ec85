"""Fit a network on each half of a run, measure on the other, and decide when to stop."""

from dataclasses import replace

import numpy as np

from sb3_nesm.rare_events.fitting import EigenvectorFit
from sb3_nesm.rare_events.progress import Progress
from sb3_nesm.rare_events.quotient import Quotient, quotient
from sb3_nesm.rare_events.run import Run
from sb3_nesm.rare_events.support import Verdict, judge, refuse_outwards
from sb3_nesm.rare_events.units import SMALLEST_TILT

# λ is measured after this many gradient steps, and then each time that they have doubled.
FIRST_UPDATES = 128
MIN_UPDATES = 512
# The shares of the gap between two weightings that correct λ, and that are added to its noise.
GAP_TAKEN, GAP_DOUBTED = 0.25, 0.4
# A bias of about this many times the noise escapes every check, so it is always counted.
UNSEEN_BIAS = 1.5


class CrossFit:
    """
    Two networks, each of which learns from one part of a run and is measured on the other.

    :param run: The run, with rewards of mean 0 and of a spread near 1
    :param middle: The step at which its second part begins
    :param tilts: The tilts, none of them 0
    :param rng: Seeds the fits
    """

    def __init__(self, run: Run, middle: int, tilts: np.ndarray, rng: np.random.Generator):
        self.run, self.parts, self.tilts = run, (slice(0, middle), slice(middle, len(run))), tilts
        self.fits = [EigenvectorFit(run, part, tilts, rng) for part in reversed(self.parts)]

    def use(self, run: Run, middle: int) -> None:
        """Go on with a longer run."""
        self.run, self.parts = run, (slice(0, middle), slice(middle, len(run)))
        for fit, part in zip(self.fits, reversed(self.parts), strict=True):
            fit.use(run, part)

    def train(self, updates: int, progress: Progress | None = None) -> None:
        """Take so many gradient steps with each network."""
        for fit in self.fits:
            fit.train(updates, progress or Progress())

    def guide(self, observations: np.ndarray) -> np.ndarray:
        """Return the networks' mean log χ of flattened observations, with a column for each tilt."""
        return (self.fits[0].guide(observations) + self.fits[1].guide(observations)) / 2

    @property
    def values(self) -> np.ndarray:
        """The networks' running guess of λ at each tilt."""
        return np.nan_to_num(np.mean([fit.theta[: len(self.tilts)].numpy() for fit in self.fits], axis=0))

    @np.errstate(all="ignore")  # a hopeless tilt may overflow, and is then refused
    def settle(self, max_updates: int, progress: Progress, rivals: np.ndarray | float = np.inf) -> list[Verdict]:
        """
        Train until λ has settled at every tilt that has enough data, or for ``max_updates`` more steps.

        :param rivals: The error of another estimate at each tilt. A fit that cannot halve it is not waited for.
        """
        histories: list[list[Quotient]] = [[] for _ in self.tilts]
        updates = 0
        progress.begin("Fitting", len(self.fits) * int(max_updates))
        while True:
            self.train(updates or FIRST_UPDATES, progress)
            updates += updates or FIRST_UPDATES
            for i, history in enumerate(histories):
                history.append(self._measure(i))
            if updates >= MIN_UPDATES:
                verdicts = list(map(_best_stage, histories, self.tilts, strict=True))
                verdicts = verdicts if self.run.steered else refuse_outwards(verdicts, self.tilts)
                done = np.array([verdict.settled or not verdict.enough_data for verdict in verdicts])
                done |= rivals <= 2 * np.array([verdict.noise for verdict in verdicts])
                if done.all() or 2 * updates > max_updates:
                    return verdicts

    def _measure(self, i: int) -> Quotient:
        """
        Estimate λ at a tilt, each part with the χ that the other taught.

        The fits' noise biases λ, and shows as a gap when the weights w·χ are those of both networks. A part of the gap
        counts as noise. On an ordinary run w errs as χ does, which makes λ too low, and a part corrects that.
        """
        shared = np.mean([fit.log_chi[i] + fit.log_w[i] for fit in self.fits], axis=0)
        pairs = list(zip(self.parts, self.fits, strict=True))
        apart = quotient(self.run, self.tilts[i], [(part, fit.log_chi[i], fit.log_w[i]) for part, fit in pairs])
        mixed = quotient(
            self.run, self.tilts[i], [(part, fit.log_chi[i], shared - fit.log_chi[i]) for part, fit in pairs]
        )
        gap, taken = mixed.value - apart.value, GAP_TAKEN if self.run.homes is None else 0.0
        return replace(apart, value=apart.value + taken * gap, noise=np.hypot(apart.noise, GAP_DOUBTED * gap))


def _best_stage(history: list[Quotient], tilt: float) -> Verdict:
    """
    Pick the stage of training with the least total error.

    An early fit is biased, which shows as a distance from the later ones. A late one has learned its half's noise,
    which shows as a larger sampling error.
    """
    fit_errors = [
        np.hypot(stage.bias, max(map(stage.distance, history[i + 1 :] or history[-2:])))
        for i, stage in enumerate(history)
    ]
    i = int(np.argmin(np.hypot(fit_errors, [stage.noise for stage in history])))
    verdict = judge(history[i:], fit_errors[i], tilt)
    # If two doublings have brought nothing better, a third will not.
    settled = verdict.settled or i < len(history) - 2
    # λ is the surer of the two, and where it is a straight line it gives the slope.
    slope = verdict.value / tilt if tilt == SMALLEST_TILT else verdict.slope
    fit_error = np.hypot(verdict.fit_error, UNSEEN_BIAS * verdict.noise)
    return replace(verdict, slope=slope, fit_error=fit_error, settled=settled)
