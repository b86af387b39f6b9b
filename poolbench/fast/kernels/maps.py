"""Tensors as a kernel sees them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from poolbench.fast.kernels.values import Listing, Value

Limits = tuple[tuple[int, str, int], ...]
"""Conditions on a point of the grid: an axis, `>=` or `<`, and a number."""


class Layout(NamedTuple):
    shape: tuple[int, ...]
    """Without the images."""
    strides: tuple[int, ...]
    dtype: torch.dtype


class Address(NamedTuple):
    """`row`·strides[0] + `column`·strides[1] + `offset` values into one image of a tensor."""

    tensor: int
    strides: tuple[int, int]
    offset: int
    limits: Limits


class Program(Listing):
    """A kernel's instructions, for one layout of its tensors."""

    def __init__(self, grid: tuple[int, int], layouts: list[Layout]) -> None:
        super().__init__(is_double=any(each.dtype == torch.float64 for each in layouts))
        self.grid, self.layouts, self.channels = grid, layouts, layouts[0].shape[-1]
        if any(each.shape[-1] != self.channels or (each.strides[-1] != 1 < self.channels) for each in layouts):
            raise ValueError("a kernel's tensors must end in the same channels, with a stride of 1")


@dataclass(frozen=True)
class Index:
    """`scale` × the point's row (axis 0) or column (axis 1), + `offset`."""

    axis: int
    scale: int = 1
    offset: int = 0

    def __mul__(self, factor: int) -> "Index":
        return Index(self.axis, self.scale * factor, self.offset * factor)

    def __add__(self, shift: int) -> "Index":
        return Index(self.axis, self.scale, self.offset + shift)

    def __sub__(self, shift: int) -> "Index":
        return self + -shift


Key = tuple[Index | int, ...]


@dataclass(frozen=True)
class Map:
    """One image of a tensor, indexed by the axes before the channels.

    No access can leave the tensor: out there a read gives 0 and a write does nothing.
    """

    program: Program
    number: int

    @property
    def shape(self) -> tuple[int, ...]:
        return self.program.layouts[self.number].shape

    def __getitem__(self, key: Key) -> Value:
        return self.program.add("load", detail=self._address(key))

    def __setitem__(self, key: Key, value: Value | float) -> None:
        self.program.add("store", value, detail=self._address(key))

    def add_up(self, key: Key, value: Value) -> None:
        """Write the sum of `value` over the grid's columns, on a CPU. The key must not depend on the column."""
        self.program.add("add up", value, detail=self._address(key))

    def _address(self, key: Key) -> Address:
        layout, strides, offset = self.program.layouts[self.number], [0, 0], 0
        limits: list[tuple[int, str, int]] = []
        for index, extent, stride in zip(key, layout.shape[:-1], layout.strides[1:-1], strict=True):
            if isinstance(index, int):
                offset += range(extent)[index] * stride
                continue
            strides[index.axis] += index.scale * stride
            offset += index.offset * stride
            start, stop = (-((index.offset - edge) // index.scale) for edge in (0, extent))
            limits += [(index.axis, ">=", start)] * (start > 0)
            limits += [(index.axis, "<", stop)] * (stop < self.program.grid[index.axis])
        return Address(self.number, (strides[0], strides[1]), offset, tuple(limits))
