"""Fit a network on each half of a run, measure on the other, and decide when to stop."""

import numpy as np

from sb3_nesm.rare_events.fitting import EigenvectorFit
from sb3_nesm.rare_events.quotient import Quotient, quotient
from sb3_nesm.rare_events.simulation import Run
from sb3_nesm.rare_events.support import Verdict, judge, refuse_outwards

# λ is measured after this many gradient steps, and then each time that they have doubled.
FIRST_UPDATES = 128
MIN_UPDATES = 512


@np.errstate(all="ignore")  # a hopeless tilt may overflow, and is then refused
def cross_fit(run: Run, tilts: np.ndarray, max_updates: int, rng: np.random.Generator) -> list[Verdict]:
    """
    Train until λ has settled at every tilt that has enough data.

    :param run: The run, with rewards of mean 0 and of a spread near 1
    :param tilts: The tilts, none of them 0
    :param max_updates: The gradient steps after which to give up
    :param rng: Seeds the fits
    """
    n, updates = len(run.rewards), FIRST_UPDATES
    halves = slice(0, n // 2), slice(n // 2, n)
    fits = [EigenvectorFit(run, half, tilts, rng) for half in reversed(halves)]
    histories: list[list[Quotient]] = [[] for _ in tilts]
    while True:
        for fit in fits:
            fit.train_until(updates)
        for i, history in enumerate(histories):
            folds = [(half, fit.log_chi[i], fit.log_w[i]) for half, fit in zip(halves, fits, strict=True)]
            history.append(quotient(run, tilts[i], folds))
        if updates >= MIN_UPDATES:
            verdicts = refuse_outwards(list(map(_best_stage, histories, tilts)), tilts)
            if 2 * updates > max_updates or all(verdict.settled or not verdict.enough_data for verdict in verdicts):
                return verdicts
        updates *= 2


def _best_stage(history: list[Quotient], tilt: float) -> Verdict:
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
    return judge(history[i:], fit_errors[i], tilt)
