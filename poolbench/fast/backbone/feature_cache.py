"""Images' features in one file of the cache, which all workers map.

The file has a row for every image of the dataset, and is sparse: only the rows that a study has needed take space.
"""

import mmap
import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock, Timeout
from numpy.typing import NDArray
from rich.filesize import decimal
from torch import Tensor

from poolbench.datasets.splits import Indices, draw
from poolbench.errors import StorageError
from poolbench.fast.backbone.front import front_for
from poolbench.files import cache_home, writing
from poolbench.recipe.sections import Augment
from poolbench.training.batches import Batches
from poolbench.training.cohort import Cohort, WorkerContext
from poolbench.training.trial_state import TrialState, training_dtype

BLOCK = 16
"""Images that are computed together."""
_MOST_PIXELS_MAPPED = 2**28
_MOST_BYTES_MAPPED = 2**29
"""Pages that were read count as a process's memory until it hands them back to the system's file cache."""


@dataclass(frozen=True)
class FeatureCache:
    """What a cohort with a shared backbone needs of its cache, together with `others` that have the same one."""

    cohort: Cohort
    others: tuple[Cohort, ...] = ()

    @property
    def folder(self) -> Path:
        assert self.cohort.backbone
        return cache_home() / "features" / self.cohort.backbone.key

    @cached_property
    def needed(self) -> Indices:
        """The images that are used as they are: of an augmented training, only those that are evaluated."""
        is_needed = np.zeros(self._rows, bool)
        for cohort in (self.cohort, *self.others):
            setting, trial = cohort.setting, cohort.first
            parts = draw(cohort.data, setting.split, setting.validation, trial.seed, trial.fold)
            for part in parts if setting.augment == Augment() else (parts.validation, parts.test):
                is_needed[part] = True
        return np.flatnonzero(is_needed)

    @property
    def images(self) -> int:
        return len(self.needed)

    @property
    def row_bytes(self) -> int:
        assert self.cohort.backbone
        return self.cohort.backbone.values * training_dtype(self.cohort.setting.training).itemsize

    @property
    def size(self) -> int:
        return self.images * self.row_bytes

    def missing(self) -> Indices:
        """The images that are still to be computed. Work that was interrupted goes on from here."""
        return self.needed[~self._is_done()[self.needed]]

    def pieces(self, most_images: int) -> list[list[int]]:
        """The missing images, divided into work for `fill`."""
        fitting = _MOST_PIXELS_MAPPED // int(np.prod(self.cohort.data.shape))
        missing, length = self.missing().tolist(), max(min(most_images, fitting) // BLOCK, 1) * BLOCK
        return [missing[start : start + length] for start in range(0, len(missing), length)]

    def check_room(self) -> None:
        """Find a disk that is too small before the work, and not in it."""
        with writing(self.folder):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            needed, free = len(self.missing()) * self.row_bytes, shutil.disk_usage(self.folder).free
        if needed > free:
            raise StorageError(
                f"the frozen backbone's features need {decimal(needed)}, and {self.folder.parent} has {decimal(free)}"
                " free: make room, set POOLBENCH_CACHE to a larger disk, or use a smaller input_size or split.subset"
            )

    def fill(self, images: list[int], context: WorkerContext) -> None:
        """Compute these images' features, and mark them as done once they are on the disk."""
        is_done = self._is_done()
        if not (images := [number for number in images if not is_done[number]]):
            return
        torch.set_num_threads(1)
        cohort, (key, trial) = self.cohort, next(iter(self.cohort.trials.items()))
        front = front_for(TrialState.start(key, trial, cohort.data, context.device))
        batches = Batches(cohort.setting, cohort.data, trial.seed, trial.fold, context.device)
        self._create()
        with writing(self.folder), (self.folder / "rows").open("r+b") as rows:
            for start in range(0, len(images), BLOCK):
                block = images[start : start + BLOCK]
                features = front(batches.normalize(batches.pixels(torch.tensor(block)))).cpu().numpy()
                for number, row in zip(block, features, strict=True):
                    rows.seek(number * self.row_bytes)
                    rows.write(row.data)
                context.tick((start + len(block)) / len(images))
            rows.flush()
            os.fsync(rows.fileno())
            with (self.folder / "done").open("r+b", buffering=0) as done:
                for number in images:
                    done.seek(number)
                    done.write(b"\1")

    def open(self, context: WorkerContext) -> Callable[[Tensor], Tensor]:
        """A function from images' numbers to their rows. What this machine lacks is computed first, by one worker."""
        waiting = WorkerContext(context.device, lambda done: context.tick(0))
        while len(self.missing()):
            self.check_room()
            with suppress(Timeout), FileLock(self.folder / "filling.lock", timeout=1):
                for images in self.pieces(most_images=32 * BLOCK):
                    self.fill(images, waiting)
            waiting.tick(0)
        return MappedRows(self.folder / "rows", self._rows, training_dtype(self.cohort.setting.training))

    @property
    def _rows(self) -> int:
        return sum(self.cohort.data.counts)

    def _has_files(self) -> bool:
        sizes = {self.folder / "rows": self._rows * self.row_bytes, self.folder / "done": self._rows}
        return all(path.is_file() and path.stat().st_size == size for path, size in sizes.items())

    def _is_done(self) -> NDArray[np.bool_]:
        return np.fromfile(self.folder / "done", np.bool_) if self._has_files() else np.zeros(self._rows, np.bool_)

    def _create(self) -> None:
        with writing(self.folder):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(self.folder / "creating.lock"):
                if not self._has_files():
                    (self.folder / "done").unlink(missing_ok=True)
                    with (self.folder / "rows").open("wb") as rows:
                        rows.truncate(self._rows * self.row_bytes)
                    (self.folder / "done").write_bytes(bytes(self._rows))


class MappedRows:
    def __init__(self, path: Path, images: int, dtype: torch.dtype) -> None:
        self.path = path
        with path.open("rb") as file:
            self._mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._rows = np.frombuffer(self._mapping, f"f{dtype.itemsize}").reshape(images, -1)
        self._touched = 0

    def __call__(self, numbers: Tensor) -> Tensor:
        rows = self._rows[numbers.numpy()]
        self._touched += rows.nbytes
        if min(self._touched, self._rows.nbytes) > _MOST_BYTES_MAPPED and hasattr(mmap, "MADV_DONTNEED"):
            self._mapping.madvise(mmap.MADV_DONTNEED)
            self._touched = 0
        return torch.from_numpy(rows)
