"""How a trial's metrics depend on which test images were drawn.

Each test image has an influence on each metric: the metric's first-order change when the image is added. Sums of
these over a few random blocks of images keep what a variance needs, in a size that fits into `report.json`. All
trials with one test set have the same blocks, so two operators' errors on the same images cancel.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolbench.results.outcome import BLOCKS, Sampling

Array = NDArray[Any]


def summarise(influences: Mapping[str, Array], units: Array) -> Sampling:
    """`units` names each test image's group, or the image itself where it stands alone."""
    names, unit = np.unique(units, return_inverse=True)
    block = np.random.RandomState(0).permutation(len(names))[unit] % BLOCKS  # NumPy never changes this generator
    return Sampling.of(len(names), {metric: np.bincount(block, own, BLOCKS) for metric, own in influences.items()})


def of_mean(terms: Array) -> Array:
    """For a metric that is the mean of a term for each image, as accuracy and loss are."""
    influence: Array = (terms - terms.mean(dtype=np.float64)) / len(terms)
    return influence


def of_class_rates(labels: Array, predicted: Array, classes: int, positive: int | None) -> dict[str, Array]:
    """For precision, recall and F1: their macro averages, and the positive class's."""
    right = labels == predicted
    hits, support, guesses = (np.bincount(each, minlength=classes) for each in (labels[right], labels, predicted))
    occurs = support + guesses > 0
    class_weights = {"": occurs / occurs.sum()}
    if positive is not None:
        class_weights["positive_"] = np.arange(classes) == positive
    found = {}
    # A class's rate is hits / (a·support + b·guesses), and these are the derivatives of that ratio.
    for name, a, b in (("precision", 0, 1), ("recall", 1, 0), ("f1", 0.5, 0.5)):
        total = np.maximum(a * support + b * guesses, 0.5)
        for prefix, weights in class_weights.items():
            gain, loss = weights / total, weights * hits / total**2
            found[prefix + name] = right * gain[labels] - a * loss[labels] - b * loss[predicted]
    return found


def of_auc(truth: Array, confidence: Array) -> Array:
    """For one class's area under the ROC curve, by DeLong's placement values. Both kinds of image must occur."""
    influence = np.empty(len(truth))
    for side, sign in ((truth, 1), (~truth, -1)):
        others = np.sort(confidence[~side])
        below = sum(np.searchsorted(others, confidence[side], end) for end in ("left", "right")) / (2 * len(others))
        influence[side] = sign * of_mean(np.asarray(below))
    return influence
