"""What training one trial yields."""

from typing import Literal

from pydantic import BaseModel, ConfigDict

ROC_POINTS = 51
"""A ROC curve is stored as its true-positive rates at this many false-positive rates, evenly spaced in 0…1."""


class Record(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, use_attribute_docstrings=True, defer_build=True)


class Epoch(Record):
    epoch: int
    """From 1."""
    learning_rate: float
    train_loss: float
    train_accuracy: float
    validation_loss: float | None = None
    validation_accuracy: float | None = None


class ClassScores(Record):
    precision: float
    recall: float
    f1: float
    support: int
    auc: float | None
    """Null, with an empty curve, for a class that has no test images."""
    roc: list[float]
    """True-positive rates at evenly spaced false-positive rates from 0 to 1."""


class Preview(Record):
    """Grey pictures as base64 PNG: an image and a trained feature map, each before and after the operator."""

    image: str
    pooled_image: str
    features: str
    pooled_features: str


class Outcome(Record):
    status: Literal["ok", "failed", "diverged"]
    error: str | None = None
    metrics: dict[str, float] = {}
    """On the test set. Shares are fractions."""
    validation: dict[str, float] = {}
    """The same metrics on the validation set."""
    history: list[Epoch] = []
    tested_epoch: int | None = None
    classes: list[ClassScores] = []
    """In the order of the setting's classes."""
    confusion: list[list[int]] = []
    """A row for each true class, a column for each predicted one."""
    learned: dict[str, list[float]] = {}
    """The operator's trained values, by site and name."""
    preview: Preview | None = None
    """A report keeps one for each operator in a setting."""
    fast_paths: dict[str, str | None] = {}
    """For each fast path: null if it served, or else why it did not. A report keeps these with the operator."""
    paths_given_up: dict[str, str] = {}
    """The fast paths that failed during training, after which the trial started again, each with the reason."""
