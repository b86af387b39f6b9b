"""What a reader should know about the trials before trusting a verdict on them."""

import itertools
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
    learners = [each for each in entries if not each.learning.nothing]
    trials = [{(trial.seed, trial.fold): trial for trial in each.sound} for each in learners]
    for (one, ours), (other, theirs) in itertools.combinations(zip(learners, trials, strict=True), 2):
        common = ours.keys() & theirs.keys()
        same = sum(_coincide(ours[key], theirs[key]) for key in common)
        if 2 * same > len(common):
            note = f"{one.operator.label} and {other.operator.label} give the same results in {same} of {len(common)}"
            note += " trials, so here they are in effect one operator"
            if {one.operator.operator, other.operator.operator} == {"t-max-avg", "avg-topk"}:
                note += ": T-Max-Avg's threshold is seldom or never met"
            yield note


def _coincide(one: TrialRecord, other: TrialRecord) -> bool:
    """The loss tells apart networks that merely get an easy test set equally right."""
    if "loss" in one.metrics and "loss" in other.metrics:
        same_loss = math.isclose(one.metrics["loss"], other.metrics["loss"], rel_tol=_SAME_LOSS)
        return same_loss and one.confusion == other.confusion
    return one.metrics == other.metrics
