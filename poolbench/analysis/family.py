"""Keeps false verdicts to 5% of families, and gives each comparison the interval that its verdict is read from."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from poolbench.analysis.statistics import ALPHA, Estimate

# A moderated test is only approximate, so three limits hold it back. Each is a divisor of the level of a test.
_LEAST_MODERATED_DIVISOR = 10
"""Holm's method steps down no further than this for a moderated test."""
_CONFIRMING_DIVISOR = 1.25
"""The comparison's own test must agree at 4%, however much steadier the lenders are."""
_UNAIDED_DIVISOR = 10
"""Its own test is enough at a tenth of Holm's level, however much less steady the lenders are."""


@dataclass(frozen=True)
class Evidence:
    """What one comparison brings to its family."""

    own: Estimate
    moderated: Estimate | None = None
    """With borrowed variance."""
    share: float = 1
    """Of the error rate: what is left after allowing for repeated looks, and for a variant chosen on these seeds."""

    def half_width(self, level: float, divisor: int) -> float:
        """Of the interval that excludes zero exactly when the test rejects, with `divisor` comparisons left."""
        level *= self.share
        if not self.moderated:
            return self.own.half_width(level / divisor)
        aided = self.moderated.half_width(level / max(divisor, _LEAST_MODERATED_DIVISOR))
        unaided = self.own.half_width(level / divisor / _UNAIDED_DIVISOR)
        return max(min(aided, unaided), self.own.half_width(level / _CONFIRMING_DIVISOR))


class Adjusted(NamedTuple):
    p: float
    half_width: float


def adjust(family: Sequence[Evidence]) -> list[Adjusted]:
    """Holm's method. An interval excludes zero exactly when its adjusted p is below 5%.

    A difference that is shown gets the interval of the step that showed it. The others get Bonferroni's, which is
    what a claim of equivalence needs.
    """
    # Results that are the same to the last digit risk no false verdict, so they take no share of the error rate.
    left = np.array([bool(each.own.error) for each in family], dtype=bool)
    own = np.array([each.own.p / each.share for each in family])
    moderated = np.array([each.moderated.p / each.share if each.moderated else np.nan for each in family])
    adjusted, divisors = np.where(left, 1, own.clip(max=1)), np.full(len(family), max(left.sum(), 1))
    highest = 0.0
    while (count := left.sum()) and highest < 1:
        aided, unaided = moderated * max(count, _LEAST_MODERATED_DIVISOR), own * count * _UNAIDED_DIVISOR
        held_back = np.maximum(np.minimum(aided, unaided), own * _CONFIRMING_DIVISOR)
        step = np.where(left, np.where(np.isnan(moderated), own * count, held_back), np.inf)
        index = step.argmin()
        adjusted[index] = highest = min(max(highest, step[index]), 1)
        left[index] = False
        if highest < ALPHA:
            divisors[index] = count
    return [
        Adjusted(p, each.half_width(ALPHA, divisor))
        for each, p, divisor in zip(family, adjusted.tolist(), divisors.tolist(), strict=True)
    ]
