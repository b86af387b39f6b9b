"""Checks a dataset's content, and writes its pixels into one file."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from poolbench.datasets.groups import GIVEN, Metadata, Numbers
from poolbench.datasets.pixels import Array, PixelRange, find_range, to_unit
from poolbench.datasets.spelling import some
from poolbench.errors import InputError, Problems
from poolbench.files import writing
from poolbench.plugin import Data, Part


@dataclass(frozen=True)
class Contents:
    """All but the pixels, in the order train, validation, test."""

    digest: str
    shape: tuple[int, int, int]
    counts: tuple[int, int, int]
    deep: bool
    pixel_range: PixelRange | None
    labels: Numbers
    twins: Numbers
    metadata: Metadata
    notes: list[str]


def write_images(data: Data, path: Path) -> Contents:
    """Write every image to `path`: uint8 as it is, and any other type as float32 in 0…1."""
    parts = {"train": data.train, "validation": data.validation, "test": data.test}
    problems, labels = Problems(), []
    with path.open("wb", buffering=0) as file:
        writer = _Writer(file, path.parents[1], data.pixel_range)
        for name, part in parts.items():
            count = writer.append(part) if part else 0
            with problems.at(name if data.test or data.validation else ""):
                labels.append(_labels(part.labels if part else [], count, len(data.classes)))
    problems.stop_if_any()
    _check_classes(data, labels)
    train, validation, test = map(len, labels)
    every_label, marks, notes = np.concatenate(labels), writer.marks, list(data.notes)
    [(shape, deep)], pixel_range = writer.kinds, data.pixel_range
    if deep and not pixel_range:
        stored = np.memmap(path, np.float32, "r+", shape=(len(marks), *shape))
        pixel_range, outliers = find_range(stored)
        notes += outliers
        for index, image in enumerate(stored):
            image[:] = to_unit(image, pixel_range)
            marks[index] = hashlib.sha256(image.tobytes()).digest()
    first: dict[bytes, int] = {}
    twins = np.array([first.setdefault(mark, index) for index, mark in enumerate(marks)])
    metadata = _metadata(data, list(parts.values()), (train, validation, test))
    names = metadata.names or [f"image {index}" for index in range(len(twins))]
    notes += _copies_across_parts(names, twins, train, validation)
    notes += _copies_across_classes(names, twins, every_label, data.classes)
    # Reports are matched by this digest, so what it covers must not change between releases.
    layout = json.dumps([shape, list(data.classes), train, validation, test]).encode()
    digest = hashlib.sha256(layout + b"".join(marks) + every_label.tobytes()).hexdigest()[:32]
    return Contents(digest, shape, (train, validation, test), deep, pixel_range, every_label, twins, metadata, notes)


class _Writer:
    def __init__(self, file: IO[bytes], cache: Path, pixel_range: PixelRange | None) -> None:
        self._file, self._cache, self._range = file, cache, pixel_range
        self.marks: list[bytes] = []
        """A digest of each image."""
        self.kinds: set[tuple[tuple[int, int, int], bool]] = set()
        """The shape of the images, and whether they are deep."""

    def append(self, part: Part) -> int:
        """Write a part's images, and return their number."""
        before = len(self.marks)
        for image in self._checked(part):
            pixels = memoryview(image.tobytes())
            self.marks.append(hashlib.sha256(pixels).digest())
            with writing(self._cache):
                while pixels:
                    pixels = pixels[self._file.write(pixels) :]
        return len(self.marks) - before

    def _checked(self, part: Part) -> Iterator[Array]:
        for image in map(np.asarray, part.images):
            if image.dtype.kind not in "biuf" or image.ndim not in (2, 3):
                raise InputError(f"images must be numbers shaped H×W or H×W×C, not {image.dtype} {image.shape}")
            deep = image.dtype != np.uint8
            self.kinds.add(((image.shape[0], image.shape[1], image.shape[2] if image.ndim == 3 else 1), deep))
            if len(self.kinds) > 1:
                (one, _), (other, _) = sorted(self.kinds)
                if one == other:
                    raise InputError("some images are uint8 and others are not: give them all one type and range")
                raise InputError(f"images must all have one shape, not {one} and {other}")
            if not deep:
                yield image
            elif not np.isfinite(image).all():
                raise InputError(f"image {len(self.marks)} has NaN or infinite pixels: repair or remove it")
            else:
                yield to_unit(image, self._range) if self._range else image.astype(np.float32)


def _labels(given: Any, images: int, classes: int) -> Numbers:
    labels = np.asarray(given)
    if labels.shape != (images,):
        raise InputError(f"there are {images} images but {'×'.join(map(str, labels.shape))} labels")
    if (bad := ~np.isin(labels, np.arange(classes))).any():
        raise InputError(f"image {bad.argmax()} has the label {labels[bad][0]}, out of the range 0…{classes - 1}")
    return labels.astype(np.int64)


def _check_classes(data: Data, labels: list[Numbers]) -> None:
    trained = np.unique(labels[0])
    if len(unseen := np.setdiff1d(np.concatenate(labels), trained)):
        names = some([data.classes[label] for label in unseen], 5)
        raise InputError(f"labels out of range: the training images have no class {names}; check the spelling")
    if len(trained) < 2:
        raise InputError("the training images must cover at least 2 classes")


def _metadata(data: Data, parts: list[Part | None], counts: Sequence[int]) -> Metadata:
    columns = {name: list(map(str, cells)) for name, cells in data.columns.items()}
    if any(part and part.groups is not None for part in parts):
        columns[GIVEN] = []
        for part, count in zip(parts, counts, strict=True):
            groups = np.asarray(part.groups if part and part.groups is not None else [""] * count)
            if groups.shape != (count,):
                raise InputError(f"there are {count} images but {'×'.join(map(str, groups.shape))} groups")
            columns[GIVEN] += groups.astype(str).tolist()
    for name, cells in (columns | ({"names": list(data.names)} if len(data.names) else {})).items():
        if len(cells) != sum(counts):
            raise InputError(f"there are {sum(counts)} images, but {name} has {len(cells)} values")
    # A file's name need not be valid Unicode, and JSON must be.
    names = [str(name).encode(errors="replace").decode() for name in data.names]
    return Metadata(names=names, columns=columns)


def _copies_across_parts(names: Sequence[str], twins: Numbers, train: int, validation: int) -> list[str]:
    notes = []
    for part, start, stop in (("validation", train, train + validation), ("test", train + validation, len(twins))):
        if len(leaked := start + np.flatnonzero(twins[start:stop] < start)):
            pairs = "; ".join(f"{names[index]} = {names[twins[index]]}" for index in leaked[:3])
            notes.append(
                f"in the dataset's own split, {len(leaked)} of the {part} images are exact duplicates of images"
                f" in an earlier part ({pairs})"
            )
    return notes


def _copies_across_classes(names: Sequence[str], twins: Numbers, labels: Numbers, classes: Sequence[str]) -> list[str]:
    copies = np.flatnonzero(labels != labels[twins])
    if not len(copies):
        return []
    count = len(np.unique(twins[copies]))
    pair = " = ".join(f"{names[index]} ({classes[labels[index]]})" for index in (twins[copies[0]], copies[0]))
    return [
        f"{count:,} {'image appears' if count == 1 else 'images appear'} under more than one label, such as {pair}:"
        " no network can get both right, so remove one of each pair"
    ]
