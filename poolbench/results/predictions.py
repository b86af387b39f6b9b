"""What a trained network made of each test image, and the file that keeps this beside a report."""

import base64
import io
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray

from poolbench.errors import InputError
from poolbench.files import replacing

Array = NDArray[Any]

FILE_NAME = "predictions.npz"


@dataclass(frozen=True)
class Predictions:
    """One trial's. Every array has a value for each test image."""

    image: Array
    """The image's place in the dataset, counting its training, validation and test parts in that order."""
    label: Array
    """The true class, as its place in the setting's classes."""
    predicted: Array
    confidence: Array
    """The probability that the network gave to the class that it predicted, in float16."""

    def packed(self) -> str:
        """As text for the store."""
        file, steps = io.BytesIO(), np.diff(self.image, prepend=0)  # the steps compress, and the places do not
        np.savez_compressed(file, steps=steps, label=self.label, predicted=self.predicted, confidence=self.confidence)
        return base64.b64encode(file.getvalue()).decode()

    @classmethod
    def unpack(cls, text: str) -> Self:
        with np.load(io.BytesIO(base64.b64decode(text))) as arrays:
            return cls(arrays["steps"].cumsum(), arrays["label"], arrays["predicted"], arrays["confidence"])


def unpack_all(packed: Mapping[int, str]) -> dict[int, Predictions]:
    return {trial: Predictions.unpack(text) for trial, text in packed.items()}


def write_predictions(path: Path, predictions: Mapping[int, Predictions], trials_digest: str) -> None:
    """`predictions` is keyed by each trial's place in the report. Trials with the same test set share its arrays."""
    test_sets = defaultdict(list)
    for trial, own in predictions.items():
        test_sets[own.image.tobytes(), own.label.tobytes()].append(trial)
    arrays: dict[str, Any] = {"report": np.array(trials_digest)}
    for number, trials in enumerate(test_sets.values()):
        arrays |= {
            f"{number}/trial": np.array(trials),
            f"{number}/image": predictions[trials[0]].image,
            f"{number}/label": predictions[trials[0]].label,
            f"{number}/predicted": np.stack([predictions[trial].predicted for trial in trials]),
            f"{number}/confidence": np.stack([predictions[trial].confidence for trial in trials]),
        }
    with replacing(path) as file:
        np.savez(file, **arrays)


def read_predictions(path: Path, trials_digest: Callable[[], str]) -> dict[int, Predictions]:
    """The contents of a `predictions.npz`, by each trial's place in the report beside it."""
    try:
        with path.open("rb") as file, np.load(file) as archive:
            arrays = dict(archive)
    except (OSError, ValueError, EOFError, BadZipFile) as error:
        raise InputError(f"cannot read the predictions in {path}: run the recipe again to write them") from error
    if str(arrays.pop("report", "")) != trials_digest():
        raise InputError(f"{path} belongs to another report: run the recipe again to write this one's predictions")
    test_sets: dict[str, dict[str, Array]] = defaultdict(dict)
    for key, array in arrays.items():
        number, _, name = key.partition("/")
        test_sets[number][name] = array
    return {
        int(trial): Predictions(own["image"], own["label"], predicted, confidence)
        for own in test_sets.values()
        for trial, predicted, confidence in zip(own["trial"], own["predicted"], own["confidence"], strict=True)
    }
