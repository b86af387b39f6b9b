"""What a reader should know about the trials before trusting a verdict on them."""

import math
from collections.abc import Iterator, Sequence

from poolbench.analysis.samples import Results
from poolbench.results.report import TrialRecord

_SAME_LOSS = 1e-4
"""Relative. Two trainings of one function can round differently."""


def findings(results: Sequence[Results]) -> Iterator[str]:
    """For one setting."""
    entries = [each for each in results if each.entry]
    yield from (cause for each in entries if (cause := each.learning.cause))
    left = [each for each in entries if not each.learning.nothing]
    while left:
        first, *others = left
        shares = [(other, *_agreement(first, other)) for other in others]
        alike = [(other, same, common) for other, same, common in shares if 2 * same > common]
        left = [other for other, same, common in shares if 2 * same <= common]
        if alike:
            yield _coincidence(first, alike)


def _agreement(one: Results, other: Results) -> tuple[int, int]:
    """In how many trials their results coincide, and how many they have in common."""
    theirs = {(trial.seed, trial.fold): trial for trial in other.sound}
    common = [_coincide(trial, theirs[key]) for trial in one.sound if (key := (trial.seed, trial.fold)) in theirs]
    return sum(common), len(common)


def _coincidence(first: Results, alike: Sequence[tuple[Results, int, int]]) -> str:
    others = [other.operator for other, _, _ in alike]
    labels = f"{', '.join(each.label for each in [first.operator, *others[:-1]])} and {others[-1].label}"
    trials = f"{alike[0][1]} of {alike[0][2]}" if len(alike) == 1 else "most"
    note = f"{labels} give the same results in {trials} trials, so here they are in effect one operator"
    if {each.operator for each in (first.operator, *others)} == {"t-max-avg", "avg-topk"}:
        note += ": T-Max-Avg's threshold is seldom or never met"
    return note


def _coincide(one: TrialRecord, other: TrialRecord) -> bool:
    """The loss tells apart networks that merely get an easy test set equally right."""
    if "loss" in one.metrics and "loss" in other.metrics:
        same_loss = math.isclose(one.metrics["loss"], other.metrics["loss"], rel_tol=_SAME_LOSS)
        return same_loss and one.confusion == other.confusion
    return one.metrics == other.metrics
