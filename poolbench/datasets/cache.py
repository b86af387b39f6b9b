"""Every dataset is decoded once into a uint8 file that all workers map, so they share one copy in memory."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray
from platformdirs import user_cache_path
from pydantic import BaseModel, ValidationError

from poolbench.datasets.listing import visible_files
from poolbench.errors import InputError, Problems, StorageError, describe
from poolbench.files import digest, remove_stale_drafts, write_text, writing
from poolbench.plugin import Data, Dataset, Part


class Decoded(BaseModel, frozen=True):
    """A decoded dataset. Its images lie in the order train, validation, test."""

    digest: str
    """Of the pixels, labels, class names and parts."""
    shape: tuple[int, int, int]
    """H×W×C."""
    classes: tuple[str, ...]
    counts: tuple[int, int, int]
    notes: tuple[str, ...]

    @property
    def folder(self) -> Path:
        return _home() / self.digest

    def is_present(self) -> bool:
        images = self.folder / "images"
        whole = images.is_file() and images.stat().st_size == sum(self.counts) * np.prod(self.shape)
        return bool(whole) and (self.folder / "labels.npy").is_file()

    def images(self) -> NDArray[np.uint8]:
        """Read-only: Linux refuses a writable private mapping that is larger than memory."""
        return np.memmap(self.folder / "images", np.uint8, "r", shape=(sum(self.counts), *self.shape))

    def labels(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Each image's class, and the position of the first image with the same pixels."""
        labels, twins = np.load(self.folder / "labels.npy")
        return labels, twins


class _Slot(BaseModel):
    """What a dataset with certain parameters decoded to while its files looked a certain way."""

    stamp: str
    decoded: Decoded


def _home() -> Path:
    return Path(os.environ.get("POOLBENCH_CACHE") or user_cache_path("poolbench")).expanduser() / "decoded"


def prepare(dataset: Dataset, source: str, say: Callable[[str], None] = lambda message: None) -> Decoded:
    """Decode a dataset, unless that was done since its files and its code (`source`) last changed."""
    path, old = _home() / f"{digest([dataset.entry(), dataset.sources()])}.json", None
    with suppress(OSError, ValidationError):
        old = _Slot.model_validate_json(path.read_bytes())
    stamp = _stamp(dataset, source)
    if old and old.stamp == stamp and old.decoded.is_present():
        return old.decoded
    say(f"Reading {dataset.name}")
    try:
        decoded = decode(dataset.load())
    except (InputError, StorageError):
        raise
    except Exception as error:
        raise InputError(f"loading failed with {describe(error)}") from error
    write_text(path, _Slot(stamp=stamp or "", decoded=decoded).model_dump_json())
    if old and not any(old.decoded.digest in slot.read_text() for slot in _home().glob("*.json")):
        shutil.rmtree(old.decoded.folder, ignore_errors=True)
    return decoded


def _stamp(dataset: Dataset, source: str) -> str | None:
    roots = dataset.sources()
    if roots is None:
        return None
    states = [(file, file.stat()) for root in roots for file in visible_files(root) if file.exists()]
    return digest([source, [(file, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in states]])


def decode(data: Data) -> Decoded:
    """Check a dataset's content and write it to the cache."""
    parts = {"train": data.train, "validation": data.validation, "test": data.test}
    problems, labels, marks = Problems(), [], list[bytes]()
    shapes: set[tuple[int, int, int]] = set()
    with writing(_home()):
        _home().mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(prefix=".", suffix=".tmp", dir=_home()))
    remove_stale_drafts(_home())
    try:
        with (draft / "images").open("wb", buffering=0) as file:
            for name, part in parts.items():
                with problems.at(name if data.test or data.validation else ""):
                    added = _append(part, file, shapes) if part else []
                    marks += added
                    labels.append(_labels(part.labels if part else [], len(added), len(data.classes)))
        problems.stop_if_any()
        _check_classes(data, labels)
        first: dict[bytes, int] = {}
        twins = np.array([first.setdefault(mark, index) for index, mark in enumerate(marks)])
        train, validation, test = map(len, labels)
        shape, every_label = shapes.pop(), np.concatenate(labels)
        layout = json.dumps([shape, list(data.classes), train, validation, test]).encode()
        decoded = Decoded(
            digest=hashlib.sha256(layout + b"".join(marks) + every_label.tobytes()).hexdigest()[:32],
            shape=shape,
            classes=tuple(data.classes),
            counts=(train, validation, test),
            notes=(*data.notes, *_duplicates(data, twins, train, validation)),
        )
        with writing(decoded.folder):
            np.save(draft / "labels.npy", np.stack([every_label, twins]))
            decoded.folder.mkdir(mode=0o700, exist_ok=True)
            for name in ("labels.npy", "images"):
                (draft / name).replace(decoded.folder / name)
        return decoded
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _append(part: Part, file: IO[bytes], shapes: set[tuple[int, int, int]]) -> list[bytes]:
    """Write a part's images, and return a digest of each."""
    marks = []
    for image in map(np.asarray, part.images):
        if image.dtype != np.uint8 or image.ndim not in (2, 3):
            raise InputError(f"images must be uint8, H×W or H×W×C, not {image.dtype} {image.shape}")
        shapes.add((image.shape[0], image.shape[1], image.shape[2] if image.ndim == 3 else 1))
        if len(shapes) > 1:
            raise InputError(f"images must all have one shape, not {' and '.join(map(str, sorted(shapes)))}")
        pixels = memoryview(image.tobytes())
        marks.append(hashlib.sha256(pixels).digest())
        with writing(_home()):
            while pixels:
                pixels = pixels[file.write(pixels) :]
    return marks


def _labels(given: Any, images: int, classes: int) -> NDArray[np.int64]:
    labels = np.asarray(given)
    if labels.shape != (images,):
        raise InputError(f"there are {images} images but {'×'.join(map(str, labels.shape))} labels")
    if (bad := ~np.isin(labels, np.arange(classes))).any():
        raise InputError(f"image {bad.argmax()} has the label {labels[bad][0]}, out of the range 0…{classes - 1}")
    return labels.astype(np.int64)


def _check_classes(data: Data, labels: list[NDArray[np.int64]]) -> None:
    trained = np.unique(labels[0])
    if len(unseen := np.setdiff1d(np.concatenate(labels), trained)):
        names = ", ".join(data.classes[label] for label in unseen[:5])
        raise InputError(f"labels out of range: the training images have no class {names}; check the spelling")
    if len(trained) < 2:
        raise InputError("the training images must cover at least 2 classes")


def _duplicates(data: Data, twins: NDArray[np.int64], train: int, validation: int) -> list[str]:
    """Notes on copies that straddle the dataset's own parts."""
    notes = []
    for part, start, stop in (("validation", train, train + validation), ("test", train + validation, len(twins))):
        if len(leaked := start + np.flatnonzero(twins[start:stop] < start)):
            names = data.names or [f"image {index}" for index in range(len(twins))]
            pairs = "; ".join(f"{names[index]} = {names[twins[index]]}" for index in leaked[:3])
            notes.append(
                f"in the dataset's own split, {len(leaked)} of the {part} images are exact duplicates of images"
                f" in an earlier part ({pairs})"
            )
    return notes
