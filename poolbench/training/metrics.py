"""A trial's metrics, from its predictions. They match scikit-learn's, whose import would cost a worker a second."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from poolbench.results.outcome import ROC_POINTS, ClassScores
from poolbench.training import influence

Array = NDArray[Any]


class Measured(NamedTuple):
    metrics: dict[str, float]
    classes: list[ClassScores]
    confusion: list[list[int]]
    influences: dict[str, Array]
    """By metric: what each image adds to it."""
    predicted: Array
    confidence: Array
    """The probability of the predicted class."""


def measure(scores: Array, labels: Array) -> Measured:
    """`scores` are N×K log-probabilities. Macro averages cover the classes that occur or are predicted."""
    guesses, class_count = scores.argmax(1), scores.shape[1]
    terms = {
        "accuracy": guesses == labels,
        "top5": (np.argsort(-scores, kind="stable")[:, :5] == labels[:, None]).any(1),
        "loss": -scores[np.arange(len(labels)), labels],
    }
    confusion = np.bincount(labels.astype(np.int64) * class_count + guesses, minlength=class_count**2).reshape(
        class_count, -1
    )
    curves = [_roc(labels == label, _log_odds(scores, label)) for label in range(class_count)]
    right, support, predicted = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
    rates = {
        "precision": right / np.maximum(predicted, 1),
        "recall": right / np.maximum(support, 1),
        "f1": 2 * right / np.maximum(support + predicted, 1),
    }
    metrics = {
        **{name: values.mean(dtype=np.float64) for name, values in terms.items()},
        "auc": np.mean([area for area, _ in curves if area is not None] or [0.5]),
        **{name: values[support + predicted > 0].mean() for name, values in rates.items()},
    }
    classes = [
        ClassScores(support=support[label], auc=area, roc=curve, **{name: rates[name][label] for name in rates})
        for label, (area, curve) in enumerate(curves)
    ]
    ranked = [label for label, (area, _) in enumerate(curves) if area is not None]
    of_areas = (influence.of_auc(labels == label, _log_odds(scores, label)) / len(ranked) for label in ranked)
    influences = {
        **{name: influence.of_mean(values) for name, values in terms.items()},
        **influence.of_class_rates(labels, guesses, class_count, None),
        "auc": sum(of_areas, np.zeros(len(labels))),
    }
    figures = {name: float(value) for name, value in metrics.items()}
    return Measured(figures, classes, confusion.tolist(), influences, guesses, np.exp(scores.max(1)))


def _log_odds(scores: Array, label: int) -> Array:
    """Orders images as the probability does. With two classes it also keeps apart those that round to 1."""
    odds: Array = scores[:, label] - scores[:, 1 - label] if scores.shape[1] == 2 else scores[:, label]
    return odds


def _roc(truth: Array, confidence: Array) -> tuple[float | None, list[float]]:
    if truth.all() or not truth.any():
        return None, []
    # A point for each distinct confidence, from the highest down: the shares of both kinds of image that reach it.
    levels = np.unique(-confidence, return_inverse=True)[1]
    false, true = (np.bincount(levels + 1, own).cumsum() / own.sum() for own in (~truth, truth))
    area = np.diff(false) @ (true[1:] + true[:-1]) / 2
    return float(area), np.interp(np.linspace(0, 1, ROC_POINTS), false, true).round(4).tolist()
