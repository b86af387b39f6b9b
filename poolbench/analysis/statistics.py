"""t tests on the difference between two operators' results.

They use `scipy.special`, since importing `scipy.stats` takes longer than all the rest of `compare`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import stdtr, stdtrit

ALPHA = 0.05
FEWEST = 3

Sample = Mapping[tuple[int, int | None], float]
"""Results by seed and fold."""
Test = Literal["paired", "welch", "nadeau-bengio"]


@dataclass(frozen=True)
class Estimate:
    difference: float
    spread: float
    """The standard deviation of one trial's difference."""
    count: float
    """The number of trials on each side."""
    freedom: float
    overlap: float
    """Nadeau and Bengio's term for training sets that overlap: test size over training size, or 0."""
    effect_size: float | None
    test: Test
    image_variance: float = 0
    """What the sampling of test images adds to the variance of `difference`."""

    @property
    def seed_variance(self) -> float:
        """The part of the difference's variance that more seeds would remove."""
        return self.spread**2 / self.count

    @property
    def lasting_variance(self) -> float:
        """The part that only more test data would remove."""
        return self.spread**2 * self.overlap + self.image_variance

    @property
    def error(self) -> float:
        return math.sqrt(self.seed_variance + self.lasting_variance)

    @property
    def p(self) -> float:
        """Two-sided."""
        if not self.error:
            return float(self.difference == 0)
        return 2 * float(stdtr(self.freedom, -abs(self.difference) / self.error))

    def half_width(self, level: float) -> float:
        """Of the interval that misses the true difference with probability `level`."""
        return -float(stdtrit(self.freedom, level / 2)) * self.error


def estimate(ours: Sample, theirs: Sample, folds: int | None = None, resolution: float = 0) -> Estimate | None:
    """`ours` less `theirs`: paired if their seeds and folds match, else by Welch. None with too few results.

    `resolution` is the metric's smallest step, such as one test image.
    """
    if min(len(ours), len(theirs)) < FEWEST:
        return None
    overlap = 1 / (folds - 1) if folds else 0
    a, b = np.array(list(ours.values())), np.array(list(theirs.values()))
    noise = 1e-12 * max(np.abs(a).max(), np.abs(b).max())
    difference = float(a.mean() - b.mean())
    if abs(difference) <= noise:
        difference = 0.0
    test: Test
    if ours.keys() == theirs.keys():
        test = "nadeau-bengio" if folds else "paired"
        spread = unit = float((a - [theirs[key] for key in ours]).std(ddof=1))
        count, freedom = float(len(a)), len(a) - 1.0
    else:
        test = "welch"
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
    return Estimate(difference, spread, count, freedom, overlap, effect_size, test)
