"""Finds networks that learned nothing: those that do no better than giving every image the commonest class.

Either of two things shows learning: accuracy above the commonest class's share, or a mean recall above one in the
number of classes. The second matters for a network trained with class weights, which gives up plain accuracy.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolbench.results.metrics import METRICS, MetricName
from poolbench.results.report import TrialRecord

_STANDARD_ERRORS = 2
"""How far above chance an operator's mean must be."""


@dataclass(frozen=True)
class Learning:
    trials: int = 0
    collapsed: int = 0
    """Trials that are no better than chance."""
    nothing: bool = False
    """The trials taken together are not shown to be better than chance."""
    cause: str | None = None
    """In words, if either is the case."""

    def bars_verdict(self, metric: MetricName) -> bool:
        """A few collapses are results like any other, unless the metric would reward them."""
        if self.nothing or not self.collapsed:
            return self.nothing
        return 2 * self.collapsed >= self.trials or METRICS[metric].flatters_failure


def assess(label: str, trials: Sequence[TrialRecord]) -> Learning:
    if not trials or not all(trial.confusion for trial in trials):
        return Learning()
    # Each of these is trials × classes.
    support = np.array([[sum(row) for row in trial.confusion] for trial in trials])
    hits = np.array([[row[index] for index, row in enumerate(trial.confusion)] for trial in trials])
    collapsed = ~_beats_chance(hits, support, 0)
    seeds = len({trial.seed for trial in trials})  # another seed tests the same images again, and adds none
    nothing = not _beats_chance(hits.sum(0) / seeds, support.sum(0) / seeds, _STANDARD_ERRORS)
    if not nothing and not collapsed.any():
        return Learning(len(trials))
    culprits = [trial for trial, own in zip(trials, collapsed, strict=True) if own or nothing]
    if all(np.count_nonzero(np.sum(trial.confusion, 0)) == 1 for trial in culprits):
        symptom = "it predicts one class for every image"
    elif nothing:
        images = round(support.sum() / seeds)
        symptom = f"on {images:,} test images, it is not shown to beat always predicting the commonest class"
    else:
        symptom = "it does no better than always predicting the commonest class"
    where = "" if nothing else f" in {collapsed.sum()} of {len(trials)} trials"
    return Learning(len(trials), int(collapsed.sum()), nothing, f"{label} learned nothing{where} ({symptom})")


def _beats_chance(hits: NDArray[Any], support: NDArray[Any], standard_errors: float) -> Any:
    """The last axis is over classes."""
    images, classes = support.sum(-1), np.count_nonzero(support, axis=-1)
    commonest, guess = support.max(-1) / images, 1 / classes
    per_image = np.divide(1, support, out=np.zeros(support.shape), where=support > 0)
    accuracy_error = np.sqrt(commonest * (1 - commonest) / images)
    recall_error = np.sqrt(guess * (1 - guess) * per_image.sum(-1)) / classes
    accuracy_lead = hits.sum(-1) / images - commonest - standard_errors * accuracy_error
    recall_lead = (hits * per_image).sum(-1) / classes - guess - standard_errors * recall_error
    return np.maximum(accuracy_lead, recall_lead) > 1e-9
