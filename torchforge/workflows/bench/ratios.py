"""Compute a speed ratio and its confidence interval from paired timings.

One pair of processes is one observation, however often it ran the code. Each process has its own speed, which depends
on its memory layout, and repetitions within the process do not average that out.
"""

import math
from collections.abc import Sequence
from statistics import fmean, median, stdev
from typing import NamedTuple

CONFIDENCE = 0.99
# Moving a loop to another address changes its speed by this fraction, and any edit may move it.
_MIN_SIGNIFICANT_DIFFERENCE = 0.02
# The verdict "no difference" requires an interval that excludes a difference of this fraction.
_EQUIVALENCE_MARGIN = 0.1
# Keeps the exponential of a very wide interval finite.
_MAX_LOG_MARGIN = 20
_INTEGRATION_STEP_COUNT = 20_000

PairedTimings = Sequence[tuple[float, float]]
"""The `(before, after)` timings of one pair of processes, in seconds. The two were measured consecutively."""


class TimingComparison(NamedTuple):
    """The result for one benchmark case. The field names are keys of the `--json` output."""

    before: float
    after: float
    ratio: float
    """`after` divided by `before`."""
    low: float
    """The lower bound of the confidence interval of `ratio`."""
    high: float
    """The upper bound of the confidence interval of `ratio`."""

    @property
    def verdict(self) -> str:
        if self.low > 1 and self.ratio >= 1 + _MIN_SIGNIFICANT_DIFFERENCE:
            return "slower"
        if self.high < 1 and 1 / self.ratio >= 1 + _MIN_SIGNIFICANT_DIFFERENCE:
            return "faster"
        if max(self.high, 1 / self.low) < 1 + _EQUIVALENCE_MARGIN:
            return "no difference"
        return "inconclusive"

    @property
    def is_precise(self) -> bool:
        """Whether the interval is narrow enough to stop measuring."""
        return self.high / self.low < 1 + _EQUIVALENCE_MARGIN


def compare_timings(rounds: Sequence[PairedTimings]) -> TimingComparison:
    """Compare the timings of one case. `rounds` has one item for each pair of processes, and at least two items."""
    log_ratios = []
    geometric_means = []
    for timings in rounds:
        log_ratios.append(median(math.log(after / before) for before, after in timings))
        geometric_means.append(median(math.sqrt(before * after) for before, after in timings))
    ratio = math.exp(fmean(log_ratios))
    standard_error = stdev(log_ratios) / math.sqrt(len(rounds))
    log_margin = compute_t_quantile(CONFIDENCE, len(rounds) - 1) * standard_error
    margin_factor = math.exp(min(log_margin, _MAX_LOG_MARGIN))
    # Both times are derived from their geometric mean, so that their quotient equals the ratio of the pairs.
    mean_seconds = median(geometric_means)
    return TimingComparison(
        before=mean_seconds / math.sqrt(ratio),
        after=mean_seconds * math.sqrt(ratio),
        ratio=ratio,
        low=ratio / margin_factor,
        high=ratio * margin_factor,
    )


def compute_t_quantile(confidence: float, degrees_of_freedom: int) -> float:
    """Return the t for which Student's distribution has probability `confidence` between -t and t."""
    # With t = sqrt(degrees_of_freedom) * tan(angle), the density is proportional to a power of cos(angle).
    # Integrate it over angles from 0 to pi/2 by the midpoint rule.
    step_angle = math.pi / 2 / _INTEGRATION_STEP_COUNT
    densities = [
        math.cos((step + 0.5) * step_angle) ** (degrees_of_freedom - 1) for step in range(_INTEGRATION_STEP_COUNT)
    ]
    remaining_mass = confidence * sum(densities)
    step = 0
    while remaining_mass > densities[step]:
        remaining_mass -= densities[step]
        step += 1
    angle = (step + remaining_mass / densities[step]) * step_angle
    return math.sqrt(degrees_of_freedom) * math.tan(angle)
