"""Arrays in a NumPy archive, as Keras and MedMNIST lay them out."""

import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolbench.errors import Problems
from poolbench.plugin import Data, Dataset, InputError, Part

Array = NDArray[Any]

_SPELLINGS = {"train": ["train"], "validation": ["val", "valid", "validation"], "test": ["test"]}
_CHANNELS = (1, 2, 3, 4)


class Npz(Dataset):
    """`x_train`, `y_train`, `x_test`, … or `train_images`, `train_labels`, … in one .npz file."""

    name = "npz"

    path: Path
    """The .npz file."""

    def sources(self) -> Sequence[Path]:
        return [self.path]

    def load(self) -> Data:
        arrays, problems = self._arrays(), Problems()
        images: dict[str, Array] = {}
        labels: dict[str, Array] = {}
        for part, (x, y) in _keys(arrays).items():
            with problems.at(f"{self.path.name}: {x}"):
                images[part] = _channels_last(arrays[x])
            with problems.at(f"{self.path.name}: {y}"):
                labels[part] = _one_label_each(arrays[y])
        problems.stop_if_any()
        scale = _scale(list(images.values()))
        if "classes" in arrays and labels["train"].dtype.kind != "U":
            classes = arrays["classes"].astype(str).ravel().tolist()
        else:
            found = np.unique(np.concatenate(list(labels.values())))
            if found.dtype.kind != "U" and found.min(initial=0) < 0:
                raise InputError(f"{self.path.name}: the label {found.min()} is out of range: labels start at 0")
            classes = found.astype(str).tolist()
            labels = {part: np.searchsorted(found, values) for part, values in labels.items()}
        parts = {part: Part(_bytes(images[part], scale), labels[part]) for part in images}
        return Data(classes, parts["train"], parts.get("test"), parts.get("validation"))

    def _arrays(self) -> dict[str, Array]:
        if not self.path.is_file():
            raise InputError(f"no file at {self.path}")
        try:
            with self.path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                return {key.lower(): np.asarray(archive[key]) for key in archive}
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"{self.path} is not an .npz of plain arrays ({error}): write it with np.savez") from error


def _keys(arrays: dict[str, Array]) -> dict[str, tuple[str, str]]:
    """The names of each part's images and labels."""
    keys = {}
    for part, words in _SPELLINGS.items():
        pairs = [pair for word in words for pair in ((f"x_{word}", f"y_{word}"), (f"{word}_images", f"{word}_labels"))]
        pairs += [(f"{word}_x", f"{word}_y") for word in words]
        for x, y in pairs + ([("x", "y"), ("images", "labels")] if part == "train" else []):
            if x in arrays and y in arrays:
                keys[part] = x, y
                break
            if x in arrays or y in arrays:
                raise InputError(f"the archive needs both {x} and {y}, and has only one")
    if "train" not in keys:
        raise InputError(f"expected x_train and y_train, or train_images and train_labels; found {', '.join(arrays)}")
    return keys


def _channels_last(images: Array) -> Array:
    if images.dtype.kind not in "biuf" or images.ndim not in (3, 4) or not images.size:
        raise InputError(f"expected numbers shaped N×H×W, N×H×W×C or N×C×H×W, not {images.dtype} {images.shape}")
    if images.dtype.kind == "f" and not (finite := np.isfinite(images)).all():
        first = int(finite.reshape(len(images), -1).all(1).argmin())
        raise InputError(f"image {first} has NaN or infinite pixels: repair or remove it")
    if images.ndim == 4 and images.shape[3] not in _CHANNELS:
        if images.shape[1] in _CHANNELS or images.shape[1] != images.shape[2] == images.shape[3]:
            return images.transpose(0, 2, 3, 1)
        if images.shape[1] != images.shape[2] or images.shape[2] == images.shape[3]:
            raise InputError(f"cannot tell which axis of {images.shape} holds the channels: volumes are not supported")
    return images


def _one_label_each(labels: Array) -> Array:
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.ndim != 1:
        raise InputError(f"expected one label an image, or one-hot rows, not the shape {labels.shape}")
    if labels.dtype.kind in "US":
        return labels.astype(str)
    if not (np.isfinite(labels) & (labels == np.round(labels))).all():
        raise InputError("labels must be whole numbers or names")
    return labels.astype(np.int64)


def _scale(parts: list[Array]) -> float:
    """What takes the pixels to 0…255."""
    scales = set()
    for images in parts:
        low, high = images.min(), images.max()
        if low >= 0 and high <= 255:
            scales.add(255.0 if high <= 1 and images.dtype != np.uint8 else 1.0)
        elif images.dtype == np.uint16:
            scales.add(255 / 65535)
        else:
            raise InputError(
                f"pixels run from {low:g} to {high:g}: save them in 0…1 or 0…255, and let the recipe normalize them"
            )
    if len(scales) > 1:
        raise InputError("the parts' pixels have different ranges: save them all in 0…1 or all in 0…255")
    return scales.pop()


def _bytes(images: Array, scale: float) -> Iterator[Array]:
    for image in images:
        yield image if image.dtype == np.uint8 else np.rint(image.astype(np.float64) * scale).astype(np.uint8)
