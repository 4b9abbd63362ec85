"""What a tilt needs of the data, and of the fit, for its estimate to be reported."""

import math
from dataclasses import dataclass, replace

import numpy as np

from sb3_nesm.rare_events.quotient import Quotient

# A heavier tail means that the events which matter most have not been seen yet.
MIN_EFFECTIVE_STEPS, MIN_EFFECTIVE_VISITS, MAX_TAIL = 200, 20, 0.4
# A tilt may weigh the edge of what an ordinary run saw this many times as much as the rest.
MAX_EDGE = 2.5
# Training stops once the fit's error is this share of the sampling error. A tilt is refused above the second share.
SETTLED, UNSETTLED = 1.0, 3.0
# Errors in λ(s) / s below this share of the reward's spread count as none, for tasks that have no sampling error.
RESOLUTION = 1e-4


@dataclass(frozen=True)
class Verdict:
    """
    The best estimate at a tilt, and how far to trust it.

    :param value: λ
    :param slope: λ'
    :param noise: The sampling error of λ
    :param fit_error: Its other error
    :param effective_steps: The least that the run was worth, in that stage of training or a later one
    :param enough_data: Whether that is enough
    :param settled: Whether more training is needless
    :param supported: Whether to report the estimate
    """

    value: float
    slope: float
    noise: float
    fit_error: float
    effective_steps: float
    enough_data: bool
    settled: bool
    supported: bool

    @property
    def stderr(self) -> float:
        """Both errors, in quadrature."""
        return math.hypot(self.noise, self.fit_error)

    def refused(self) -> Verdict:
        """The same, refused for lack of data."""
        return replace(self, enough_data=False, supported=False)


HOPELESS = Verdict(math.nan, math.nan, math.nan, math.nan, 0.0, False, False, False)


def judge(stages: list[Quotient], fit_error: float, tilt: float) -> Verdict:
    """Judge the first of ``stages``. Any others come from more training, and must have enough data too."""
    best, steps = stages[0], float(np.nan_to_num(np.min([stage.effective_steps for stage in stages])))
    enough = steps >= MIN_EFFECTIVE_STEPS and all(
        stage.effective_visits >= MIN_EFFECTIVE_VISITS and stage.tail <= MAX_TAIL and stage.edge <= MAX_EDGE
        for stage in stages
    )
    noise = max(best.noise, RESOLUTION * abs(tilt))
    supported = enough and fit_error <= UNSETTLED * noise
    return Verdict(
        best.value, best.slope, best.noise, fit_error, steps, enough, fit_error <= SETTLED * noise, supported
    )


def refuse_outwards(verdicts: list[Verdict], tilts: np.ndarray) -> list[Verdict]:
    """A stronger tilt selects rarer runs, so past one that an ordinary run lacks data for, nothing is trusted."""
    scarce = tilts[[not verdict.enough_data for verdict in verdicts]]
    return [
        verdict.refused() if (tilt / scarce >= 1).any() else verdict
        for verdict, tilt in zip(verdicts, tilts, strict=True)
    ]
