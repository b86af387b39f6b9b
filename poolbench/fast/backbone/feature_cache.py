"""Every image's features in one file in the cache, which all workers map."""

import mmap
import os
import shutil
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock, Timeout
from rich.filesize import decimal
from torch import Tensor

from poolbench.errors import StorageError
from poolbench.fast.backbone.front import front_for
from poolbench.files import cache_home, writing
from poolbench.training.batches import Batches
from poolbench.training.cohort import Cohort, WorkerContext
from poolbench.training.trial_state import TrialState, training_dtype

BLOCK = 32
"""Images that are computed together, and marked as done together."""
_MOST_PIXELS_MAPPED = 2**28
_MOST_BYTES_MAPPED = 2**29
"""Pages that were read count as a process's memory until it hands them back to the system's file cache."""


@dataclass(frozen=True)
class FeatureCache:
    """Of a cohort with a shared backbone. Work that is interrupted goes on from the blocks that are done."""

    cohort: Cohort

    @property
    def folder(self) -> Path:
        assert self.cohort.backbone
        return cache_home() / "features" / self.cohort.backbone.key

    @property
    def images(self) -> int:
        return sum(self.cohort.data.counts)

    @property
    def row_bytes(self) -> int:
        assert self.cohort.backbone
        return self.cohort.backbone.values * training_dtype(self.cohort.setting.training).itemsize

    @property
    def size(self) -> int:
        return self.images * self.row_bytes

    def missing(self) -> list[int]:
        """The blocks that are still to be computed."""
        blocks = range(-(-self.images // BLOCK))
        with suppress(OSError):
            done = (self.folder / "done").read_bytes()
            if len(done) == len(blocks) and (self.folder / "rows").stat().st_size == self.size:
                return [block for block in blocks if not done[block]]
        return list(blocks)

    def pieces(self, most_blocks: int) -> list[list[int]]:
        """The missing blocks, divided into work for `fill`."""
        fitting = _MOST_PIXELS_MAPPED // (BLOCK * int(np.prod(self.cohort.data.shape)))
        missing, length = self.missing(), max(min(most_blocks, fitting), 1)
        return [missing[start : start + length] for start in range(0, len(missing), length)]

    def reserve(self) -> None:
        """Take the disk space, so that a full disk is found before the work and not in it."""
        rows, done, blocks = self.folder / "rows", self.folder / "done", -(-self.images // BLOCK)
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            with FileLock(self.folder / "reserving.lock"):
                if all(
                    path.is_file() and path.stat().st_size == size for path, size in ((rows, self.size), (done, blocks))
                ):
                    return
                done.unlink(missing_ok=True)
                rows.unlink(missing_ok=True)
                if (free := shutil.disk_usage(self.folder).free) < self.size:
                    raise StorageError(
                        f"the frozen backbone's features need {decimal(self.size)}, and {self.folder.parent} has"
                        f" {decimal(free)} free: make room, set POOLBENCH_CACHE to a larger disk, or use a smaller"
                        " input_size"
                    )
                with rows.open("wb") as file:
                    if hasattr(os, "posix_fallocate"):
                        os.posix_fallocate(file.fileno(), 0, self.size)
                    file.truncate(self.size)
                done.write_bytes(bytes(blocks))

    def fill(self, blocks: Sequence[int], context: WorkerContext) -> None:
        """Compute these blocks. Two processes that compute the same one write the same bytes."""
        if not (blocks := sorted(set(blocks) & set(self.missing()))):
            return
        torch.set_num_threads(1)
        self.reserve()
        cohort, (key, trial) = self.cohort, next(iter(self.cohort.trials.items()))
        front = front_for(TrialState.start(key, trial, cohort.data, context.device))
        batches = Batches(cohort.setting, cohort.data, trial.seed, trial.fold, context.device)
        with writing(self.folder), (self.folder / "rows").open("r+b") as rows:
            for count, block in enumerate(blocks, 1):
                numbers = torch.arange(block * BLOCK, min((block + 1) * BLOCK, self.images))
                rows.seek(block * BLOCK * self.row_bytes)
                rows.write(front(batches.normalize(batches.pixels(numbers))).cpu().numpy().data)
                context.tick(count / len(blocks))
            rows.flush()
            os.fsync(rows.fileno())
            with (self.folder / "done").open("r+b", buffering=0) as done:
                for block in blocks:
                    done.seek(block)
                    done.write(b"\1")

    def open(self, context: WorkerContext) -> Callable[[Tensor], Tensor]:
        """A function from images' numbers to their rows. What this machine lacks is computed first."""
        waiting = WorkerContext(context.device, lambda done: context.tick(0))
        while self.missing():
            self.reserve()
            with suppress(Timeout), FileLock(self.folder / "filling.lock", timeout=1):
                for blocks in self.pieces(most_blocks=16):
                    self.fill(blocks, waiting)
            waiting.tick(0)
        with suppress(OSError):
            os.utime(self.folder)
        return _MappedRows(self.folder / "rows", self.images, training_dtype(self.cohort.setting.training))


class _MappedRows:
    def __init__(self, path: Path, images: int, dtype: torch.dtype) -> None:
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
