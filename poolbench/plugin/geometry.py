"""Where the windows lie. Padding is never a value: a border window just holds fewer values."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from poolbench.errors import InputError


class WindowRun(NamedTuple):
    """Evenly spaced windows of one length along one axis."""

    start: int
    step: int
    windows: int
    length: int
    skipped: int
    """Positions at the start of each window that lie in the padding."""


@dataclass(frozen=True)
class Geometry:
    """Windows as torch's pooling lays them, or with `output_size` as its adaptive pooling does.

    `size` and `output_size` are 0 where unused; a `stride` of 0 becomes `size`. An operator's `build` may get both, as
    `on` describes.
    """

    size: int = 0
    stride: int = 0
    padding: int = 0
    ceil_mode: bool = False
    output_size: int = 0

    def __post_init__(self) -> None:
        numbers = (self.size, self.stride, self.padding, self.output_size)
        if any(not isinstance(number, int) or number < 0 for number in numbers):
            raise InputError("size, stride, padding and output_size must be whole numbers, and not negative")
        if bool(self.size) == bool(self.output_size):
            raise InputError("give either size or output_size")
        if self.output_size and (self.stride or self.padding):
            raise InputError("output_size places the windows itself: leave out stride and padding")
        if 2 * self.padding > self.size:
            raise InputError(
                f"padding = {self.padding} is over half of size = {self.size}: use {self.size // 2} at most"
            )
        object.__setattr__(self, "stride", self.stride or self.size)

    def on(self, height: int, width: int) -> "Geometry":
        """With `size` and `stride` filled in, where they lay the same windows on this map as `output_size` does.

        So global pooling of a 7×7 map has a size and a stride of 7.
        """
        if not self.output_size or height != width or len(runs := self.runs(height)) > 1:
            return self
        both = copy.copy(self)
        vars(both).update(size=runs[0].length, stride=runs[0].step)
        return both

    def output(self, extent: int) -> int:
        """The number of windows along an axis of `extent` values."""
        if self.output_size:
            return self.output_size
        span = extent + 2 * self.padding - self.size
        count = (span + (self.stride - 1) * self.ceil_mode) // self.stride + 1
        if (count - 1) * self.stride >= extent + self.padding:
            count -= 1
        if count < 1:
            raise InputError(f"a map {extent} wide shrinks to nothing under a {self.size}×{self.size} window")
        return count

    def bounds(self, extent: int) -> list[tuple[int, int]]:
        """Each window's start and stop along an axis."""
        count = self.output(extent)
        if self.output_size:
            return [(i * extent // count, -(-(i + 1) * extent // count)) for i in range(count)]
        starts = [i * self.stride - self.padding for i in range(count)]
        return [(max(start, 0), min(start + self.size, extent)) for start in starts]

    def side(self, extent: int) -> int:
        """The length of a full window along an axis."""
        return max([stop - start for start, stop in self.bounds(extent)]) if self.output_size else self.size

    def step(self, extent: int) -> int:
        """The distance between windows along an axis. Adaptive windows must divide the map."""
        return self.side(extent) if self.output_size else self.stride

    def runs(self, extent: int) -> list[WindowRun]:
        runs: list[WindowRun] = []
        for index, (start, stop) in enumerate(self.bounds(extent)):
            length, skipped = stop - start, max(self.padding - index * self.stride, 0)
            if runs and (last := runs[-1]).length == length and last.skipped == skipped:
                step = start - last.start if last.windows == 1 else last.step
                if step > 0 and start == last.start + last.windows * step:
                    runs[-1] = WindowRun(last.start, step, last.windows + 1, length, skipped)
                    continue
            runs.append(WindowRun(start, length, 1, length, skipped))
        return runs

    def reduce(self, x: Tensor, reduction: Callable[[Tensor], Tensor]) -> Tensor:
        """Pool an N×C×H×W map with `reduction`, which takes N×C×h×w×n windows to N×C×h×w values."""
        return self.reduce_regions(x, lambda window, rows, columns: reduction(window))

    def reduce_regions(self, x: Tensor, reduction: Callable[[Tensor, WindowRun, WindowRun], Tensor]) -> Tensor:
        """As `reduce`, for a reduction that needs to know which positions its windows cover.

        The reduction is called once for each region whose windows are alike, so it needs no mask.
        """
        across = self.runs(x.shape[3])
        bands = [
            _join([reduction(_windows(x, rows, columns), rows, columns) for columns in across], 3)
            for rows in self.runs(x.shape[2])
        ]
        return _join(bands, 2)


def _join(pieces: list[Tensor], dim: int) -> Tensor:
    return torch.cat(pieces, dim) if len(pieces) > 1 else pieces[0]


def _windows(x: Tensor, rows: WindowRun, columns: WindowRun) -> Tensor:
    """N×C×h×w×n, each window in reading order."""
    channels_last = x.stride(1) == 1
    for dim, run in ((2, rows), (3, columns)):
        span = (run.windows - 1) * run.step + run.length
        if span < x.shape[dim]:
            x = x.narrow(dim, run.start, span)
        if run.step == run.length:  # a reshape has a far cheaper backward than `unfold`
            x = x.unflatten(dim, (run.windows, run.length)).movedim(dim + 1, -1)
        else:
            x = x.unfold(dim, run.length, run.step)
    if rows.windows == columns.windows == 1:
        return x.flatten(4)
    # With the short window axis outermost in memory, reductions over it run along whole vectors.
    if channels_last:
        return x.permute(4, 5, 0, 2, 3, 1).contiguous().flatten(0, 1).permute(1, 4, 2, 3, 0)
    return x.permute(4, 5, 0, 1, 2, 3).contiguous().flatten(0, 1).movedim(0, -1)
