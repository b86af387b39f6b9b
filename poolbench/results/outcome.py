"""What training one trial yields."""

import base64
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, Field

ROC_POINTS = 51
"""A ROC curve is stored as its true-positive rates at this many false-positive rates, evenly spaced in 0…1."""
BLOCKS = 60
"""The number of random blocks into which a test set is divided, to see how much a result depends on it."""
_BLOCK_TYPE = np.dtype("<f2")
_Blocks = Annotated[str, Field(pattern=f"^[A-Za-z0-9+/]{{{BLOCKS * _BLOCK_TYPE.itemsize * 4 // 3}}}$")]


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


class Sampling(Record):
    """How a trial's metrics depend on which test images were drawn. Its size does not grow with the test set."""

    units: int = Field(ge=1)
    """The test images or, where images come in groups, the groups."""
    blocks: dict[str, _Blocks] = {}
    """By metric: what each of 60 random blocks of units adds to it, as little-endian float16 in base64."""

    @classmethod
    def of(cls, units: int, sums: Mapping[str, NDArray[Any]]) -> Self:
        largest = np.finfo(_BLOCK_TYPE).max
        packed = {metric: own.clip(-largest, largest).astype(_BLOCK_TYPE).tobytes() for metric, own in sums.items()}
        return cls(units=units, blocks={metric: base64.b64encode(own).decode() for metric, own in packed.items()})

    def sums(self, metric: str) -> NDArray[Any]:
        return np.frombuffer(base64.b64decode(self.blocks[metric]), _BLOCK_TYPE)


class Result(Record):
    """The part of an outcome that goes into `report.json`."""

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
    sampling: Sampling | None = None
    """Null in reports of format 1, whose intervals therefore count seeds alone."""


class Outcome(Result):
    predictions: str | None = None
    """What the network made of each test image, as `Predictions.packed` gives it."""
    validation_rates: dict[str, list[float]] = {}
    """Each class's precision, recall and F1 on the validation set."""
