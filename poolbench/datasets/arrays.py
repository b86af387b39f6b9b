"""Makes a dataset's content from arrays of images and labels, in any of their usual shapes and types."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from pydantic import Field

from poolbench.datasets.pixels import Array, PixelRange, StatedRange, find_range, from_unit, range_text, to_unit
from poolbench.datasets.resizing import Resize, resize_array
from poolbench.datasets.spelling import PARTS, PartName, part_named, words
from poolbench.errors import Problems
from poolbench.plugin import Data, Dataset, InputError, Part

_SPELLINGS: dict[PartName, list[str]] = {
    "train": ["train"],
    "validation": ["val", "valid", "validation"],
    "test": ["test"],
}
_CHANNELS = (1, 2, 3, 4)
_GROUPS = ("group", "groups", "g")
_OTHER_SCALE = 16
"""Parts whose typical images differ this many times in contrast were saved on different scales."""


class ArrayDataset(Dataset):
    """A dataset of named arrays."""

    size: int | None = Field(default=None, ge=1, le=4096)
    """Resize the images to this height and width."""
    resize: Resize = "stretch"
    """`crop` and `pad` keep the aspect ratio: by taking the central square, or by adding black."""
    range: StatedRange | None = None
    """The values that are black and white, as in `[0, 4095]`. By default it is found from all images."""

    def from_arrays(self, arrays: Mapping[str, Array], where: str = "") -> Data:
        problems, keys = Problems(), _keys(arrays)
        images: dict[PartName, Array] = {}
        labels: dict[PartName, Array] = {}
        for part, (x, y) in keys.items():
            with problems.at(where + x):
                images[part] = channels_last(arrays[x])
            with problems.at(where + y):
                labels[part] = _one_label_each(arrays[y])
        problems.stop_if_any()
        if "classes" in arrays and labels["train"].dtype.kind != "U":
            classes = arrays["classes"].astype(str).ravel().tolist()
        else:
            found = np.unique(np.concatenate(list(labels.values())))
            if found.dtype.kind != "U" and found.min(initial=0) < 0:
                raise InputError(f"{where}the label {found.min()} is out of range: labels start at 0")
            classes = found.astype(str).tolist()
            labels = {part: np.searchsorted(found, values) for part, values in labels.items()}

        whites = {part: None if self.range else _white_of_8_bits(each) for part, each in images.items()}
        ends: PixelRange | None = self.range
        notes: list[str] = []
        if len(set(whites.values())) == 1 and (white := whites["train"]):
            ends = None if white == 255 else (0, white)
            prepared = {part: self._as_8_bits(each, white) for part, each in images.items()}
        else:
            if not ends:
                _check_one_scale(list(images.values()))
                ends, notes = find_range(image for each in images.values() for image in each)
            prepared = {part: self._as_deep(each, ends) for part, each in images.items()}
        parts = {part: Part(prepared[part], labels[part]) for part in images}
        used = {"classes", *(key for pair in keys.values() for key in pair)}
        others = {key: values for key, values in arrays.items() if key not in used}
        columns = _columns(others, {part: len(each) for part, each in images.items()}, where)
        return Data(classes, parts["train"], parts.get("test"), parts.get("validation"), (), notes, columns, ends)

    def _resized(self, image: Array) -> Array:
        if self.size is None and self.resize == "stretch":
            return image
        size = self.size or (min if self.resize == "crop" else max)(image.shape[:2])
        return resize_array(np.atleast_3d(image), (size, size), self.resize)

    def _as_8_bits(self, images: Array, white: int) -> Iterator[Array]:
        for image in images:
            yield self._resized(image if image.dtype == np.uint8 else np.rint(image * (255 / white)).astype(np.uint8))

    def _as_deep(self, images: Array, ends: PixelRange) -> Iterator[Array]:
        return (from_unit(self._resized(to_unit(image, ends)), ends) for image in images)


def _white_of_8_bits(images: Array) -> int | None:
    """The value of white, if these are 8-bit pixels: as they are, divided by 255, or widened to 16 bits."""
    if images.dtype == np.uint8:
        return 255
    low, high = float(images.min()), float(images.max())
    white = next((white for white in (1, 255, 65535) if white / 2 < high <= white), None)
    if white is None or low < 0:
        return None
    tolerance = 0.07 if images.dtype == np.float16 else 1e-3
    levels = (image.astype(np.float64) * (255 / white) for image in images)
    return white if all(np.abs(each - np.rint(each)).max() < tolerance for each in levels) else None


def _check_one_scale(parts: Sequence[Array]) -> None:
    samples = [images[:: len(images) // 256 + 1].astype(np.float64) for images in parts]
    spans = [np.median(np.ptp(sample.reshape(len(sample), -1), axis=1)) for sample in samples]
    greatest = max(sample.max() for sample in samples)
    if 0 < min(spans) < max(spans) / _OTHER_SCALE or (greatest > 255 and any(each.dtype == np.uint8 for each in parts)):
        ranges = " and ".join(range_text((sample.min(), sample.max())) for sample in samples)
        raise InputError(
            f"the parts' pixels have different ranges ({ranges}): save them all on one scale, or set range"
        )


def _columns(arrays: Mapping[str, Array], counts: Mapping[PartName, int], where: str) -> dict[str, list[str]]:
    """The arrays with a value for each image: of one part, as in `patient_train`, or of all, as in `patient`."""
    total = sum(counts.values())
    columns: dict[str, list[str]] = {}
    for key, values in arrays.items():
        part = part_named(key) or (None if values.size == total else "train")
        name = "_".join(word for word in words(key) if not part_named(word)) if part_named(key) else key
        name = "groups" if name in _GROUPS else name
        count = counts.get(part, 0) if part else total
        if values.shape in ((count,), (count, 1)):
            start = sum(counts.get(each, 0) for each in PARTS[: PARTS.index(part)]) if part else 0
            columns.setdefault(name, [""] * total)[start : start + count] = values.ravel().astype(str).tolist()
        elif name == "groups":
            raise InputError(f"{where}{key} has the shape {values.shape}: give one group for each of {count} images")
    return columns


def _keys(arrays: Mapping[str, Array]) -> dict[PartName, tuple[str, str]]:
    """The names of each part's images and labels."""
    keys = {}
    for part, spellings in _SPELLINGS.items():
        pairs = [
            pair for word in spellings for pair in ((f"x_{word}", f"y_{word}"), (f"{word}_images", f"{word}_labels"))
        ]
        pairs += [(f"{word}_x", f"{word}_y") for word in spellings]
        for x, y in pairs + ([("x", "y"), ("images", "labels")] if part == "train" else []):
            if x in arrays and y in arrays:
                keys[part] = x, y
                break
            if x in arrays or y in arrays:
                raise InputError(f"both {x} and {y} are needed, and there is only one")
    if "train" not in keys:
        raise InputError(f"expected x_train and y_train, or train_images and train_labels; found {', '.join(arrays)}")
    return keys


def channels_last(images: Array) -> Array:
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
