"""The uncertainty that comes from the test set being a sample."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolbench.analysis.samples import Results
from poolbench.results.metrics import METRICS, MetricName
from poolbench.results.outcome import BLOCKS
from poolbench.results.report import TrialRecord

_UNSEEN_DISAGREEMENTS = 2
"""Bonett and Price's adjustment for paired proportions: one imagined image in each operator's favour."""


def image_variance(
    ours: Sequence[TrialRecord], theirs: Sequence[TrialRecord], metric: MetricName, paired: bool
) -> float:
    """What drawing other test images would add to the variance of the difference between two operators' means.

    This is the images' component in a model with seeds and images as crossed random effects. It is the part that
    all seeds share: the rest already shows in the spread between seeds.
    """
    a, b = _blocks(ours, metric), _blocks(theirs, metric)
    if a is None or b is None:
        return 0.0
    whole = np.square(a.mean(0) - b.mean(0)).sum()
    of_seeds = sum(each.var(0, ddof=1).sum() / len(each) for each in ([a - b] if paired else [a, b]))
    blocks = max(min(BLOCKS, _units(ours[0]), _units(theirs[0])), 2)
    return max(float(whole - of_seeds), 0.0) * blocks / (blocks - 1)


def unseen_variance(results: Results, metric: MetricName) -> float:
    """Allows for disagreements too rare to be in the test set. Without it, 20 easy images would prove equivalence."""
    units = count_units(results)
    if not units or not METRICS[metric].fraction:
        return 0.0
    return _UNSEEN_DISAGREEMENTS * _leverage(results, metric) / units**2


def count_units(results: Results) -> int:
    """The test images or groups that one seed is judged on, over all its folds; 0 if the report does not say."""
    return sum(_units(trial) for trial in results.sound if trial.seed == results.sound[0].seed)


def _units(trial: TrialRecord) -> int:
    return trial.sampling.units if trial.sampling else 0


def _leverage(results: Results, metric: MetricName) -> float:
    """The mean squared effect of one image on the metric, relative to its effect on accuracy."""
    support = np.array([each.support for each in results.sound[0].classes])
    if not support.any():
        return 1.0
    shares = support / support.sum()
    if metric in ("precision", "recall", "f1"):
        return float(np.mean(1 / shares[shares > 0]) / np.count_nonzero(shares))
    if METRICS[metric].needs == "positive_class":
        positive = results.setting.classes.index(results.setting.config["evaluation"]["positive_class"])
        return float(max(shares[positive], 1 / support.sum()) ** -2)
    return 1.0


def _blocks(trials: Sequence[TrialRecord], metric: MetricName) -> NDArray[Any] | None:
    """Trials × blocks."""
    sums = [trial.sampling.sums(metric) for trial in trials if trial.sampling and metric in trial.sampling.blocks]
    return np.array(sums, np.float64) if len(sums) == len(trials) else None
