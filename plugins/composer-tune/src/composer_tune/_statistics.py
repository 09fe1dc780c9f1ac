"""Decide whether two sets of paired runs differ by enough to matter."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

TIME_THRESHOLD = 0.05
QUALITY_THRESHOLD = 0.005
_ONE_SIDED_LEVEL = 0.99


@dataclass(frozen=True)
class Spread:
    """The mean of ``count`` runs and their standard deviation, which is None for a single run."""

    mean: float
    deviation: float | None
    count: int

    def __format__(self, spec: str) -> str:
        return format(self.mean, spec) + ("" if self.deviation is None else f" ± {self.deviation:{spec}}")


def spread(values: Sequence[float]) -> Spread | None:
    """Sum values up, if there are any."""
    if not values:
        return None
    return Spread(statistics.fmean(values), statistics.stdev(values) if len(values) > 1 else None, len(values))


def clear_sign(differences: Sequence[float], threshold: float) -> int:
    """Return 1 or -1 if a t-test puts the mean difference beyond the threshold on that side, and else 0."""
    if len(differences) < 2:
        return 0
    from scipy import special  # slow to import, and `composer --help` loads this module

    mean = statistics.fmean(differences)
    error = statistics.stdev(differences) / math.sqrt(len(differences))
    is_clear = abs(mean) - special.stdtrit(len(differences) - 1, _ONE_SIDED_LEVEL) * error > threshold
    return int(math.copysign(1, mean)) if is_clear else 0


def time_difference(pairs: Sequence[tuple[float, float]]) -> tuple[int, float]:
    """Return whether the second of each pair is clearly faster (1) or slower (-1), and how many times faster."""
    logs = [math.log(reference / other) for reference, other in pairs]  # a busy machine multiplies times
    return clear_sign(logs, math.log1p(TIME_THRESHOLD)), math.exp(statistics.fmean(logs))


def quality_difference(pairs: Sequence[tuple[float, float]], sign: int) -> tuple[int, float]:
    """Return whether the second of each pair is clearly better (1) or worse (-1), and its mean difference."""
    differences = [other - reference for reference, other in pairs]
    threshold = QUALITY_THRESHOLD * abs(statistics.fmean(reference for reference, _ in pairs))
    return sign * clear_sign(differences, threshold), statistics.fmean(differences)
