"""t tests on the difference between two operators' results.

They use `scipy.special`, since importing `scipy.stats` takes longer than all the rest of `compare`.
"""

import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtr, stdtrit

ALPHA = 0.05
POWER = 0.8
FEWEST = 3
MOST_SEEDS = 1000

Sample = Mapping[Hashable, float]
"""Results by seed and fold."""


@dataclass(frozen=True)
class Estimate:
    difference: float
    spread: float
    """The standard deviation of one seed's difference."""
    count: float
    freedom: float
    overlap: float
    """Nadeau and Bengio's term for training sets that overlap: test size over training size, or 0."""
    effect_size: float | None
    test: Literal["paired", "welch", "nadeau-bengio"]

    @property
    def error(self) -> float:
        return self.spread * math.sqrt(1 / self.count + self.overlap)

    @property
    def interval(self) -> tuple[float, float]:
        reach = float(stdtrit(self.freedom, 1 - ALPHA / 2)) * self.error
        return self.difference - reach, self.difference + reach

    @property
    def p(self) -> float:
        return min(2 * self.p_above(0), 2 * self.p_below(0), 1)

    def p_above(self, bound: float) -> float:
        """Small if the difference is above `bound`."""
        return self._tail(self.difference - bound)

    def p_below(self, bound: float) -> float:
        return self._tail(bound - self.difference)

    def p_within(self, margin: float) -> float:
        """Two one-sided tests."""
        return max(self.p_above(-margin), self.p_below(margin))

    def seeds_needed(self, margin: float, family: int, folds: int) -> int | None:
        """About how many seeds give an 80% chance of a verdict, if the difference and spread are as seen."""
        seeds, to_differ, to_match = _critical_values(family, folds)
        errors = self.spread * np.sqrt(1 / (seeds * folds) + self.overlap)
        size = abs(self.difference)
        enough = ((to_differ * errors < size) | (to_match * errors < margin - size)) & (seeds * folds > self.count)
        return int(seeds[enough][0]) if enough.any() else None

    def _tail(self, excess: float) -> float:
        return float(stdtr(self.freedom, -excess / self.error)) if self.error else float(excess <= 0)


@cache
def _critical_values(family: int, folds: int) -> tuple[NDArray[Any], NDArray[Any], NDArray[Any]]:
    seeds = np.arange(2, MOST_SEEDS + 1)
    freedom, level = seeds * folds - 1, ALPHA / family
    power = stdtrit(freedom, POWER)
    return seeds, stdtrit(freedom, 1 - level / 2) + power, stdtrit(freedom, 1 - level) + power


def estimate(ours: Sample, theirs: Sample, folds: int | None = None, resolution: float = 0) -> Estimate | None:
    """`ours` less `theirs`: paired if their seeds and folds match, else by Welch. None with too few results.

    `resolution` is the metric's smallest step, such as one test image.
    """
    if min(len(ours), len(theirs)) < FEWEST:
        return None
    overlap = 1 / (folds - 1) if folds else 0
    a, b = np.array(list(ours.values())), np.array(list(theirs.values()))
    noise = 1e-12 * max(np.abs(a).max(), np.abs(b).max())
    difference = float(a.mean() - b.mean()) if abs(a.mean() - b.mean()) > noise else 0.0
    if paired := ours.keys() == theirs.keys():
        spread = unit = float((a - [theirs[key] for key in ours]).std(ddof=1))
        count, freedom = float(len(a)), len(a) - 1.0
    else:
        sizes, variances = np.array([len(a), len(b)]), np.array([a.var(ddof=1), b.var(ddof=1)])
        squares = variances * (1 / sizes + overlap)
        count = float(sizes.min())
        spread = math.sqrt(squares.sum() / (1 / count + overlap))
        freedom = float(squares.sum() ** 2 / (squares**2 / (sizes - 1)).sum()) if spread > noise else count - 1
        unit = math.sqrt(np.average(variances, weights=sizes - 1))
    effect_size = difference / unit if spread > noise else None
    if spread <= noise:
        # Counts on a small test set can agree by chance. Their rounding alone has this much spread.
        spread = resolution / math.sqrt(6) if difference else 0
    test: Any = "welch" if not paired else "nadeau-bengio" if folds else "paired"
    return Estimate(difference, spread, count, freedom, overlap, effect_size, test)


def holm(ps: Sequence[float]) -> list[float]:
    order = np.argsort(ps)
    adjusted = np.empty(len(ps))
    adjusted[order] = np.maximum.accumulate(np.sort(ps) * np.arange(len(ps), 0, -1)).clip(max=1)
    return [float(p) for p in adjusted]
