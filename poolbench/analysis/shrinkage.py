"""With few seeds, a comparison borrows part of its variance from the other comparisons of its two operators.

This is Smyth's moderated t test. The variance that is lent is that of the less steady of the two operators, so an
erratic one gains little from the steadiness of the rest. benchmarks/simulations.py tests the limits set here.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from statistics import fmean

from poolbench.analysis.statistics import Estimate

Labels = tuple[str, str]
"""A candidate's and a baseline's."""

_BORROWED_FREEDOM = {3: 4, 4: 8, 5: 12, 6: 12}
"""By the number of seeds. With more seeds, a comparison's own variance is known well enough."""
_FEWEST_OPERATORS = 4
"""Candidates, and baselines too. With fewer, one unsteady operator is in too many of the comparisons."""


def can_borrow(seeds: int, candidates: int, baselines: int) -> bool:
    return seeds in _BORROWED_FREEDOM and min(candidates, baselines) >= _FEWEST_OPERATORS


def moderate(estimates: Mapping[Labels, Estimate]) -> dict[Labels, Estimate]:
    """The moderated estimates of those of one setting's comparisons that can borrow."""
    variances = {pair: each.spread**2 for pair, each in estimates.items() if each.test == "paired" and each.spread}
    by_candidate, by_baseline = defaultdict(list), defaultdict(list)
    for (candidate, baseline), variance in variances.items():
        by_candidate[candidate].append(variance)
        by_baseline[baseline].append(variance)
    moderated = {}
    for (candidate, baseline), variance in variances.items():
        own, lenders = estimates[candidate, baseline], (by_candidate[candidate], by_baseline[baseline])
        if can_borrow(int(own.count), len(by_baseline[baseline]), len(by_candidate[candidate])):
            borrowed = _BORROWED_FREEDOM[int(own.count)]
            freedom = own.freedom + borrowed
            spread = math.sqrt((own.freedom * variance + borrowed * max(map(fmean, lenders))) / freedom)
            moderated[candidate, baseline] = replace(own, spread=spread, freedom=freedom)
    return moderated
