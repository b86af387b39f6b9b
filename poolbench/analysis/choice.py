"""Chooses among an operator's variants, on validation data alone."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import TypeVar

from poolbench.analysis.statistics import ALPHA, estimate
from poolbench.results.metrics import METRICS, MetricName
from poolbench.results.outcome import Result
from poolbench.results.report import TrialRecord

Variant = TypeVar("Variant")

_NEAR_CHANCE = 1.25
"""A mean recall on validation data below this multiple of guessing's is taken for a network that learned nothing."""


def has_learned(trials: Sequence[Result]) -> bool:
    """Whether every trial is clearly better than guessing on its validation data."""
    return all(
        not trial.classes or trial.validation.get("recall", 1) > _NEAR_CHANCE / len(trial.classes) for trial in trials
    )


def choose(variants: Mapping[Variant, Sequence[Result]], metric: MetricName) -> Variant:
    """The variant with the best mean validation metric. Equal ones are decided by loss, and then by their order.

    A variant with a failed trial comes after those that have none. So does one that learned nothing, if the metric
    would reward that.
    """

    def merit(variant: Variant) -> tuple[bool, bool, float, float]:
        trials = variants[variant]
        scores = [trial.validation for trial in trials if metric in trial.validation]
        if not scores:
            return False, False, -math.inf, -math.inf
        return (
            len(scores) == len(trials),
            not METRICS[metric].flatters_failure or has_learned(trials),
            round(METRICS[metric].sign * fmean(each[metric] for each in scores), 12),
            -fmean(each.get("loss", 0) for each in scores),
        )

    return max(variants, key=merit)


def is_contender(trials: Sequence[TrialRecord], chosen: Sequence[TrialRecord], metric: MetricName) -> bool:
    """Whether other seeds might well have chosen this variant: a one-sided test cannot put it behind the chosen one."""
    samples = [
        {(trial.seed, trial.fold): trial.validation[metric] for trial in each if metric in trial.validation}
        for each in (chosen, trials)
    ]
    lead = estimate(samples[0], samples[1])
    return lead is not None and lead.error > 0 and lead.p >= 2 * ALPHA
