"""What a kernel is written in. Running it records a straight line of steps, which a backend then translates."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch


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
    limits: "Limits"


Limits = tuple[tuple[int, str, int], ...]
"""Conditions on a point of the grid: an axis, `>=` or `<`, and a number."""


class Step(NamedTuple):
    """`constant`, `within`, `load`, `store`, `where`, or a binary operator."""

    name: str
    inputs: tuple[int, ...]
    """The numbers of earlier steps."""
    detail: Any = None


@dataclass
class Program:
    grid: tuple[int, int]
    layouts: list[Layout]
    steps: list[Step] = field(default_factory=list)
    _numbers: dict[Step, int] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if any(each.shape[-1] != self.channels or (each.strides[-1] != 1 < self.channels) for each in self.layouts):
            raise ValueError("a kernel's tensors must end in the same channels, with a stride of 1")

    @property
    def channels(self) -> int:
        return self.layouts[0].shape[-1]

    @property
    def is_double(self) -> bool:
        """All arithmetic is in float64 if any tensor is, and otherwise in float32."""
        return any(each.dtype == torch.float64 for each in self.layouts)

    def record(self, name: str, *inputs: "Value | float", detail: Any = None) -> "Value":
        values = [each if isinstance(each, Value) else self.record("constant", detail=float(each)) for each in inputs]
        step = Step(name, tuple(each.number for each in values), detail)
        if step not in self._numbers:
            self._numbers[step] = len(self.steps)
            self.steps.append(step)
        return Value(self, self._numbers[step])


@dataclass(frozen=True, eq=False)
class Value:
    """A number or a truth, for each channel."""

    program: Program
    number: int

    def __add__(self, other: "Value | float") -> "Value":
        return self.program.record("+", self, other)

    def __sub__(self, other: "Value | float") -> "Value":
        return self.program.record("-", self, other)

    def __rsub__(self, other: float) -> "Value":
        return self.program.record("-", other, self)

    def __mul__(self, other: "Value | float") -> "Value":
        return self if other == 1 else self.program.record("*", self, other)

    def __truediv__(self, other: "Value | float") -> "Value":
        return self.program.record("/", self, other)

    def __gt__(self, other: "Value | float") -> "Value":
        return self.program.record(">", self, other)

    def __lt__(self, other: "Value | float") -> "Value":
        return self.program.record(">", other, self)

    def __ge__(self, other: "Value | float") -> "Value":
        return self.program.record(">=", self, other)

    def __radd__(self, other: float) -> "Value":
        return self + other if other else self

    def __bool__(self) -> bool:
        raise TypeError("a kernel cannot branch on a value: use `where`")


def where(truth: Value | bool, yes: Value | float, no: Value | float) -> Any:
    if isinstance(truth, bool):
        return yes if truth else no
    return truth.program.record("where", truth, yes, no)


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

    def __getitem__(self, key: Key) -> Value:
        return self.program.record("load", detail=self._address(key))

    def __setitem__(self, key: Key, value: Value | float) -> None:
        self.program.record("store", value, detail=self._address(key))

    def holds(self, *key: Index | int) -> Value | bool:
        limits = self._address(key).limits
        return self.program.record("within", detail=limits) if limits else True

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
