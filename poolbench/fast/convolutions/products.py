"""Sums of products over strided views, on one CPU core.

On AMD's Zen 5, torch's matrix products reach under half the rate of its wide convolutions, and so do its narrow
convolutions. This one loop nest serves both, and reads overlapping windows where they lie.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from torch import Tensor

from poolbench.fast.kernels import launching
from poolbench.fast.kernels.machine_code import INDEX, begin, finish, loop, register_bytes

_NUMBERS = {torch.float32: ir.FloatType(), torch.float64: ir.DoubleType()}
_OUT, _A, _B, _START = range(4)
_UNROLLED = 128
"""The most multiplications in one round of the innermost loop."""


class _Axis(NamedTuple):
    extent: int
    strides: tuple[int, ...]
    """In each tensor; 0 where it lacks the axis."""


def serves(a: Tensor, b: Tensor) -> bool:
    """Whether the kernel takes these factors. In bfloat16, torch's own layers are faster."""
    plain = a.dtype == b.dtype and a.dtype in _NUMBERS and a.is_cpu and launching.serves(a)
    return plain and not torch.is_autocast_enabled("cpu")


def multiply(rule: str, a: Tensor, b: Tensor, out: Tensor, start: Tensor | None = None) -> Tensor:
    """Write `start + torch.einsum(rule, a, b)` into `out`, and return it. `start` may be `out`.

    The last axis of `out` must have a stride of 1 wherever it occurs, and not occur in `a`.
    """
    tensors = (out, a, b) if start is None else (out, a, b, start)
    kernel = _checked(rule, tuple((each.shape, each.stride(), each.dtype, each.is_cpu) for each in tensors))
    kernel(0, len(out), *(each.data_ptr() for each in tensors))
    return out


def matmul(a: Tensor, b: Tensor, out: Tensor, add: bool = False) -> Tensor:
    """`torch.bmm`, written into `out` or added to it."""
    return multiply("pij,pjk->pik", a, b if b.stride(2) == 1 else b.contiguous(), out, out if add else None)


@lru_cache(maxsize=1024)
def _checked(rule: str, layouts: tuple[tuple[torch.Size, tuple[int, ...], torch.dtype, bool], ...]) -> Any:
    """The kernel trusts its addresses, so all that could send one astray is refused here."""
    a, b, out = rule.replace("->", ",").split(",")
    names = [out, a, b, *(out[-len(shape) :] for shape, *_ in layouts[_START:])]
    extents, strides, dtype = dict[str, int](), list[dict[str, int]](), layouts[_OUT][2]
    for tensor, (letters, (shape, steps, kind, is_cpu)) in enumerate(zip(names, layouts, strict=True)):
        axes = list(zip(letters, shape, steps, strict=True))
        fits = all(extents.setdefault(name, n) == n > 0 or (n == 1 and tensor == _START) for name, n, _ in axes)
        if not (fits and is_cpu and kind == dtype):
            raise ValueError(f"{rule} does not fit its tensors")
        strides.append({name: step for name, extent, step in axes if extent > 1})
    found = {name: _Axis(extent, tuple(own.get(name, 0) for own in strides)) for name, extent in extents.items()}
    first, *rows, columns = (found.pop(name) for name in out)
    if columns.extent > 1 and columns.strides != (1, 0, 1, 1)[: len(layouts)]:
        raise ValueError(f"the last axis of {rule} must have a stride of 1, and not occur in the first factor")
    return _built(dtype, first.strides, tuple(rows), columns, tuple(found.values()))


@lru_cache(maxsize=1024)
def _built(*nest: Any) -> Any:
    """The first axis takes its extent from the call, so that batches of every size share a kernel."""
    with launching.kernel_errors():
        return finish(_Writer(*nest).code)


def _pieces(count: int, most: int) -> Iterator[tuple[int, int, int]]:
    """`count` in as few and as even pieces as can be: the start, stop and size of each run of equal pieces."""
    size, larger = divmod(count, math.ceil(count / most))
    runs = (0, larger * (size + 1), size + 1), (larger * (size + 1), count, size)
    return (run for run in runs if run[0] < run[1])


def _offsets(axes: Sequence[_Axis], tensors: int) -> list[list[int]]:
    """Of each point on these axes, in each tensor."""
    return [
        [
            sum(index * axis.strides[tensor] for index, axis in zip(point, axes, strict=True))
            for tensor in range(tensors)
        ]
        for point in itertools.product(*(range(axis.extent) for axis in axes))
    ]


class _Writer:
    """A tile of the result stays in registers while its sums run."""

    def __init__(
        self, dtype: torch.dtype, strides: tuple[int, ...], axes: Sequence[_Axis], columns: _Axis, sums: Sequence[_Axis]
    ) -> None:
        self.code, (first, last, *tensors) = begin(len(strides))
        self.number, self.width = _NUMBERS[dtype], register_bytes() // dtype.itemsize
        self.vector, self.columns, self.sums = ir.VectorType(self.number, self.width), columns, sums
        registers = 32 if register_bytes() == 64 else 16
        self.runs = list(_pieces(math.ceil(columns.extent / self.width), registers // 8))
        # Besides the tile, a row of `b` and a value of `a` need registers.
        room, rows, tile = min((registers - 1) // self.runs[0][2] - 1, 16), list(axes), list[_Axis]()
        while rows and not rows[-1].strides[_B] and rows[-1].extent <= room:
            tile.insert(0, rows.pop())
            room //= tile[0].extent
        split = rows.pop() if rows and not rows[-1].strides[_B] else _Axis(1, (0,) * len(tensors))
        with ExitStack() as loops:
            tensors = self._moved(tensors, strides, loops.enter_context(loop(self.code, first, last)))
            for axis in rows:
                tensors = self._along(loops, tensors, axis, range(axis.extent))
            for start, stop, size in _pieces(split.extent, room):
                with ExitStack() as inner:
                    places = _offsets([split._replace(extent=size), *tile], len(tensors))
                    self._rows(self._along(inner, tensors, split, range(start, stop, size)), places)

    def _along(
        self, loops: ExitStack, tensors: Sequence[Any], axis: _Axis, span: range, carried: list[Any] | None = None
    ) -> list[Any]:
        """Opens a loop, and gives the tensors' addresses within it."""
        index = loops.enter_context(loop(self.code, INDEX(span.start), INDEX(span.stop), span.step, carried))
        return self._moved(tensors, axis.strides, index)

    def _moved(self, tensors: Sequence[Any], strides: Sequence[int], index: Any) -> list[Any]:
        moves = zip(tensors, (self.code.mul(index, INDEX(stride)) for stride in strides), strict=True)
        return [self.code.gep(tensor, [move], source_etype=self.number) for tensor, move in moves]

    def _rows(self, tensors: Sequence[Any], places: list[list[int]]) -> None:
        for start, stop, size in ((self.width * each for each in run) for run in self.runs):
            whole = stop - size * (stop > self.columns.extent)
            for first, last, length in ((start, whole, size), (whole, stop, self.columns.extent - whole)):
                if first < last:
                    with ExitStack() as loops:
                        self._tile(self._along(loops, tensors, self.columns, range(first, last, size)), places, length)

    def _tile(self, tensors: Sequence[Any], places: list[list[int]], length: int) -> None:
        code, spans = self.code, [(at, min(self.width, length - at)) for at in range(0, length, self.width)]
        cells = list(itertools.product(places, spans))
        totals = [
            self._load(tensors[_START], place[_START] + at, count) if len(tensors) > _START else self.vector(None)
            for place, (at, count) in cells
        ]
        unrolled = [axis for axis in self.sums[-1:] if axis.extent * len(cells) <= _UNROLLED]
        with ExitStack() as loops:
            within = tensors
            for axis in self.sums[: len(self.sums) - len(unrolled)]:
                within = self._along(loops, within, axis, range(axis.extent), totals)
            for term in _offsets(unrolled, len(tensors)):
                row = [self._load(within[_B], term[_B] + at, count) for at, count in spans]
                values = [self._load(within[_A], term[_A] + place[_A], 1, [0] * self.width) for place in places]
                for cell, factors in enumerate(itertools.product(values, row)):
                    totals[cell] = code.fadd(totals[cell], code.fmul(*factors, flags=["contract"]), flags=["contract"])
        for total, (place, (at, count)) in zip(totals, cells, strict=True):
            code.store(self._lanes(total, range(count)), self._at(tensors[_OUT], place[_OUT] + at), align=1)

    def _load(self, tensor: Any, offset: int, count: int, lanes: Sequence[int] = ()) -> Any:
        """`count` values, and zeros in the rest of the register."""
        values = self.code.load(self._at(tensor, offset), align=1, typ=ir.VectorType(self.number, count))
        return self._lanes(values, lanes or [min(lane, count) for lane in range(self.width)])

    def _lanes(self, values: Any, lanes: Sequence[int]) -> Any:
        if list(lanes) == list(range(values.type.count)):
            return values
        return self.code.shuffle_vector(
            values, values.type(None), ir.VectorType(ir.IntType(32), len(lanes))(list(lanes))
        )

    def _at(self, tensor: Any, offset: int) -> Any:
        return self.code.gep(tensor, [INDEX(offset)], source_etype=self.number)
