"""What more seeds could do for a comparison that is not decided. None of this can cause a verdict."""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri, stdtr, stdtrit

from poolbench.analysis.looks import LOOKS, share_at
from poolbench.analysis.statistics import ALPHA, Estimate

_POWER = 0.8
_WORTH_TRYING = 0.25
"""The least chance of a verdict for which more seeds are trained."""


def needs_test_data(found: Estimate, sign: int, margin: float, level: float, no_loss: bool) -> bool:
    """Whether a verdict is unlikely even with endless seeds, which would leave only the test set's uncertainty.

    The difference would then settle somewhere within the seeds' present error. It gives a verdict if it lies beyond
    the interval's remaining half-width, or so near zero that the interval fits into the margin. Seeds are also worth
    training to rule out a loss beyond the margin, which a gate may ask for, unless `no_loss` says that this is done.
    """
    half_width = -float(ndtri(level / 2)) * math.sqrt(found.lasting_variance)
    if 2 * half_width <= margin:
        return False
    near = max(margin - half_width, 0)
    undecided = [(-half_width, -near), (near, half_width)] if no_loss else [(-half_width, half_width - margin)]
    lead = sign * found.difference
    if not found.seed_variance:
        return any(low <= lead <= high for low, high in undecided)
    below = stdtr(found.freedom, (np.array(undecided) - lead) / math.sqrt(found.seed_variance))
    return bool(np.diff(below).sum() > 1 - _WORTH_TRYING)


def is_outmatched(found: Estimate, sign: int, margin: float) -> bool:
    """Whether a one-sided test at 2.5%, unadjusted, rules out that the candidate leads by the margin."""
    return sign * found.difference + found.half_width(ALPHA) < margin


def seeds_needed(found: Estimate, margin: float, family: int, folds: int) -> int | None:
    """About how many seeds give an 80% chance of a verdict, if the difference and spread are as seen."""
    seeds, critical = _critical_values(family, folds)
    errors = np.sqrt(found.spread**2 / (seeds * folds) + found.lasting_variance)
    size = abs(found.difference)
    enough = (critical * errors < max(size, margin - size)) & (seeds * folds > found.count)
    return int(seeds[enough][0]) if enough.any() else None


@cache
def _critical_values(family: int, folds: int) -> tuple[NDArray[Any], NDArray[Any]]:
    seeds, levels = np.array(LOOKS), np.array([ALPHA * share_at(look) / family for look in LOOKS])
    return seeds, stdtrit(seeds * folds - 1, _POWER) - stdtrit(seeds * folds - 1, levels / 2)
