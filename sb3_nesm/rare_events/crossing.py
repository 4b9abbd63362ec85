"""Fit on each half of a run, measure on the other, and decide when to stop and what to trust."""

from dataclasses import dataclass, replace

import numpy as np

from sb3_nesm.rare_events.fitting import EigenvectorFit
from sb3_nesm.rare_events.quotient import Quotient, overlap, quotient
from sb3_nesm.rare_events.simulation import Run

# What a tilt needs of the data. A heavier tail means that the events which matter most have not been seen yet.
MIN_EFFECTIVE_STEPS, MIN_EFFECTIVE_VISITS, MAX_TAIL = 200, 20, 0.4
# λ is measured after this many gradient steps, and then each time that they have doubled.
FIRST_UPDATES = 128
MIN_UPDATES = 512
# Training stops once the fit's error is this share of the sampling error. A tilt is refused above the second share.
SETTLED, UNSETTLED = 0.5, 3.0
# Errors in λ(s) / s below this share of the reward's spread count as none, for tasks that have no sampling error.
RESOLUTION = 1e-4
# Where the halves' occupancies overlap less than this, they are fitted on with caution, for twice so many steps.
MIN_OVERLAP, CAUTIOUS_UPDATES = 0.7, 256
# The cautious estimate is dropped if it is this many standard deviations from the plain one.
CONTRADICTION = 3.0


@dataclass(frozen=True)
class Verdict:
    """
    The best estimate at a tilt, and how far to trust it.

    :param best: The estimate
    :param fit_error: Its error, besides that of sampling
    :param effective_steps: The least that the run was worth, in that stage of training or a later one
    :param enough_data: Whether that is enough
    :param settled: Whether more training is needless
    :param supported: Whether to report the estimate
    """

    best: Quotient
    fit_error: float
    effective_steps: float
    enough_data: bool
    settled: bool
    supported: bool


@np.errstate(all="ignore")  # a hopeless tilt may overflow, and is then refused
def cross_fit(run: Run, tilts: np.ndarray, max_updates: int, rng: np.random.Generator) -> list[Verdict]:
    """
    Train until λ has settled at every tilt that has enough data.

    :param run: The run, with rewards of mean 0 and of a spread near 1
    :param tilts: The tilts, none of them 0
    :param max_updates: The gradient steps after which to give up
    :param rng: Seeds the fits
    """
    pair, updates = _Pair(run, tilts, rng), FIRST_UPDATES
    histories: list[list[Quotient]] = [[] for _ in tilts]
    while True:
        pair.train_until(updates)
        for i, history in enumerate(histories):
            history.append(pair.measure(i))
        if updates >= MIN_UPDATES:
            verdicts = _refuse_outwards(list(map(_judge, histories, tilts)), tilts)
            if 2 * updates > max_updates or all(verdict.settled or not verdict.enough_data for verdict in verdicts):
                break
        updates *= 2

    tied = [i for i, verdict in enumerate(verdicts) if verdict.supported and pair.overlap(i) < MIN_OVERLAP]
    if tied:
        for fit in pair.fits:
            fit.cautious[tied] = True
        pair.train_until(updates + CAUTIOUS_UPDATES)  # to move, before the weights are averaged anew
        pair.train_until(updates + 2 * CAUTIOUS_UPDATES)
    for i in tied:
        cautious, plain = pair.measure(i), verdicts[i].best
        if cautious.noise < plain.noise and not cautious.distance(plain, CONTRADICTION):
            fit_error = float(np.hypot(cautious.window_bias, cautious.distance(plain)))
            verdicts[i] = replace(verdicts[i], best=cautious, fit_error=fit_error)
    return verdicts


class _Pair:
    """Two fits. Each is measured on the half of the run that the other learns from."""

    def __init__(self, run: Run, tilts: np.ndarray, rng: np.random.Generator):
        n = len(run.rewards)
        self.run, self.tilts, self.halves = run, tilts, [slice(0, n // 2), slice(n // 2, n)]
        self.fits = [EigenvectorFit(run, half, tilts, rng) for half in reversed(self.halves)]

    def train_until(self, updates: int) -> None:
        for fit in self.fits:
            fit.train_until(updates)

    def measure(self, i: int) -> Quotient:
        folds = [(half, fit.log_chi[i], fit.log_w[i]) for half, fit in zip(self.halves, self.fits, strict=True)]
        return quotient(self.run, self.tilts[i], folds)

    def overlap(self, i: int) -> float:
        return overlap(self.run, *(fit.log_chi[i] + fit.log_w[i] for fit in self.fits))


def _judge(history: list[Quotient], tilt: float) -> Verdict:
    """
    Pick the stage of training with the least total error.

    An early fit is biased, which shows as a distance from the later ones. A late one has learned its half's noise,
    which shows as a larger sampling error.
    """
    fit_errors = [
        np.hypot(stage.window_bias, max(map(stage.distance, history[i + 1 :] or history[-2:])))
        for i, stage in enumerate(history)
    ]
    i = int(np.argmin(np.hypot(fit_errors, [stage.noise for stage in history])))
    best, fit_error = history[i], fit_errors[i]
    steps = float(np.nan_to_num(np.min([stage.effective_steps for stage in history[i:]])))
    enough = steps >= MIN_EFFECTIVE_STEPS and all(
        stage.effective_visits >= MIN_EFFECTIVE_VISITS and stage.tail <= MAX_TAIL for stage in history[i:]
    )
    noise = max(best.noise, RESOLUTION * abs(tilt))
    supported = enough and fit_error <= UNSETTLED * noise
    return Verdict(best, fit_error, steps, enough, fit_error <= SETTLED * noise, supported)


def _refuse_outwards(verdicts: list[Verdict], tilts: np.ndarray) -> list[Verdict]:
    """A stronger tilt selects rarer runs, so past one that lacks data nothing is trusted."""
    scarce = tilts[[not verdict.enough_data for verdict in verdicts]]
    return [
        replace(verdict, enough_data=False, supported=False) if (tilt / scarce >= 1).any() else verdict
        for verdict, tilt in zip(verdicts, tilts, strict=True)
    ]
