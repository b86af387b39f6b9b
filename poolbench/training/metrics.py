"""A trial's metrics, from its predictions."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from sklearn import config_context
from sklearn.metrics import auc, confusion_matrix, roc_curve

from poolbench.results.outcome import ROC_POINTS, ClassScores

Array = NDArray[Any]


class Measured(NamedTuple):
    metrics: dict[str, float]
    classes: list[ClassScores]
    confusion: list[list[int]]


def measure(scores: Array, labels: Array, positive: int | None = None) -> Measured:
    """`scores` are N×K log-probabilities. Macro averages cover the classes that occur or are predicted."""
    own = scores[np.arange(len(labels)), labels]
    with config_context(assume_finite=True, skip_parameter_validation=True):
        confusion = confusion_matrix(labels, scores.argmax(1), labels=np.arange(scores.shape[1]))
        curves = [_roc(labels == label, _log_odds(scores, label)) for label in range(scores.shape[1])]
    right, support, predicted = confusion.diagonal(), confusion.sum(1), confusion.sum(0)
    rates = {
        "precision": right / np.maximum(predicted, 1),
        "recall": right / np.maximum(support, 1),
        "f1": 2 * right / np.maximum(support + predicted, 1),
    }
    metrics = {
        "accuracy": right.sum() / len(labels),
        "top5": (np.argsort(-scores, kind="stable")[:, :5] == labels[:, None]).any(1).mean(),
        "loss": -own.mean(dtype=np.float64),
        "auc": np.mean([area for area, _ in curves if area is not None] or [0.5]),
        **{name: values[support + predicted > 0].mean() for name, values in rates.items()},
        **{f"positive_{name}": values[positive] for name, values in rates.items() if positive is not None},
    }
    classes = [
        ClassScores(support=support[label], auc=area, roc=curve, **{name: rates[name][label] for name in rates})
        for label, (area, curve) in enumerate(curves)
    ]
    return Measured({name: float(value) for name, value in metrics.items()}, classes, confusion.tolist())


def _log_odds(scores: Array, label: int) -> Array:
    """Orders images as the probability does. With two classes it also keeps apart those that round to 1."""
    odds: Array = scores[:, label] - scores[:, 1 - label] if scores.shape[1] == 2 else scores[:, label]
    return odds


def _roc(truth: Array, confidence: Array) -> tuple[float | None, list[float]]:
    if truth.all() or not truth.any():
        return None, []
    false, true, _ = roc_curve(truth, confidence)
    return float(auc(false, true)), np.interp(np.linspace(0, 1, ROC_POINTS), false, true).round(4).tolist()
