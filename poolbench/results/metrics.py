"""The metrics that can rank a leaderboard."""

from dataclasses import dataclass
from typing import Literal

MetricName = Literal[
    "accuracy",
    "top5",
    "loss",
    "precision",
    "recall",
    "f1",
    "auc",
    "positive_precision",
    "positive_recall",
    "positive_f1",
    "noisy_accuracy",
    "shift_consistency",
    "parameters",
    "seconds",
]


@dataclass(frozen=True)
class Metric:
    title: str
    fraction: bool = True
    """Stored in 0…1, shown as a percentage, and better when higher. The others are better when lower."""
    digits: int = 2
    needs: str | None = None
    """The key under `evaluation` that switches it on."""
    flatters_failure: bool = False
    """A network that learned nothing can score well on it, as one that always gives the same class never shifts."""

    @property
    def sign(self) -> int:
        return 1 if self.fraction else -1

    @property
    def scale(self) -> int:
        return 100 if self.fraction else 1

    @property
    def heading(self) -> str:
        return f"{self.title} %" if self.fraction else self.title

    def show(self, value: float | None, sign: str = "") -> str:
        return "–" if value is None else f"{value * self.scale:{sign}z.{self.digits}f}"

    def show_margin(self, margin: float) -> str:
        return f"{margin * self.scale:g}{' points' * self.fraction}"


METRICS: dict[MetricName, Metric] = {
    "accuracy": Metric("accuracy"),
    "top5": Metric("top-5 accuracy"),
    "loss": Metric("loss", fraction=False, digits=4),
    "precision": Metric("macro precision"),
    "recall": Metric("macro recall"),
    "f1": Metric("macro F1"),
    "auc": Metric("ROC AUC"),
    "positive_precision": Metric("precision", needs="positive_class"),
    "positive_recall": Metric("recall", needs="positive_class", flatters_failure=True),
    "positive_f1": Metric("F1", needs="positive_class", flatters_failure=True),
    "noisy_accuracy": Metric("accuracy under noise", needs="noise"),
    "shift_consistency": Metric("shift consistency", needs="shift", flatters_failure=True),
    "parameters": Metric("parameters", fraction=False, digits=0, flatters_failure=True),
    "seconds": Metric("training seconds", fraction=False, flatters_failure=True),
}
