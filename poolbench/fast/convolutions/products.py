"""Sums of products over strided views, on one CPU core.

On AMD's Zen 5, torch's matrix products reach under half the rate of its wide convolutions, and so do its narrow
convolutions. This one loop nest serves both, and reads overlapping windows where they lie. It takes its addresses from
tables, so a kernel is built for each shape of tile, and not for each layer.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numpy.typing import NDArray
from torch import Tensor

from poolbench.fast.kernels import launching, routines
from poolbench.fast.kernels.machine_code import INDEX, NUMBERS, begin, finish, loop, prefetch, read, register_bytes

_OUT, _A, _B, _START = range(4)
_MOST_ROWS = 8
"""In a tile. Each row's address takes a register."""


class _Axis(NamedTuple):
    extent: int
    strides: tuple[int, ...]
    """In each of the four tensors; 0 where it lacks the axis."""


class _Tile(NamedTuple):
    """A part of the result that stays in registers while its sums run."""

    dtype: torch.dtype
    rows: int
    columns: int
    has_start: bool
    has_columns_in_a: bool


class _Counts(NamedTuple):
    """The head of a kernel's table. Then come the offsets of each product, each row and each run of terms."""

    products: int
    rows: int
    first_column: int
    stop_column: int
    runs: int
    terms: int
    """In a run."""
    step_in_a: int
    step_in_b: int


def serves(x: Tensor) -> bool:
    """Whether the kernel takes such factors. In bfloat16, torch's own layers are faster."""
    return x.dtype in NUMBERS and x.is_cpu and launching.serves(x) and not torch.is_autocast_enabled("cpu")


def multiply(rule: str, a: Tensor, b: Tensor, out: Tensor, start: Tensor | None = None, order: str = "") -> Tensor:
    """Write `start + torch.einsum(rule, a, b)` into `out`, and return it. `start` may be `out`.

    The last axis of `out` must have a stride of 1 wherever it occurs, and must occur in `b`. `order` lists the summed
    axes, the innermost last; by default they are taken as `a` has them.
    """
    tensors = (out, a, b) if start is None else (out, a, b, start)
    for tile, table in _plan(rule, order, tuple((t.shape, t.stride(), t.dtype, t.is_cpu) for t in tensors)):
        routines.call(_built(tile), 1, (table, *tensors))
    return out


@lru_cache(maxsize=1024)
def _plan(
    rule: str, order: str, layouts: tuple[tuple[torch.Size, tuple[int, ...], torch.dtype, bool], ...]
) -> list[tuple[_Tile, NDArray[np.int64]]]:
    """The kernel trusts its addresses, so all that could send one astray is refused here."""
    a, b, out = rule.replace("->", ",").split(",")
    names = [out, a, b, *(out[-len(shape) :] for shape, *_ in layouts[_START:])]
    extents, strides, dtype = dict[str, int](), [dict[str, int]() for _ in range(4)], layouts[_OUT][2]
    for tensor, (letters, (shape, steps, kind, is_cpu)) in enumerate(zip(names, layouts, strict=True)):
        axes = list(zip(letters, shape, steps, strict=True))
        fits = all(extents.setdefault(name, n) == n > 0 or (n == 1 and tensor == _START) for name, n, _ in axes)
        if not (fits and is_cpu and kind == dtype):
            raise ValueError(f"{rule} does not fit its tensors")
        strides[tensor] = {name: step for name, extent, step in axes if extent > 1}
    found = {name: _Axis(extent, tuple(own.get(name, 0) for own in strides)) for name, extent in extents.items()}
    *leading, columns = (found.pop(name) for name in out)
    if columns.extent > 1 and (
        columns.strides[_A] > 1 or {*columns.strides[_B : len(layouts)], columns.strides[0]} != {1}
    ):
        raise ValueError(f"the last axis of {rule} must have a stride of 1, and occur in the second factor")
    # The rows of a tile share their values of `b`, and each writes its own part of `out`.
    rows = [axis for axis in leading if axis.strides[_OUT] and not axis.strides[_B]]
    products, row_offsets = _offsets([axis for axis in leading if axis not in rows]), _offsets(rows)
    *outer, inner = _merged([found[name] for name in order or found])
    runs, calls = _offsets(outer), []
    for first, stop, width, height in _tiles(columns.extent, len(row_offsets), dtype):
        # The last tile is filled up with copies of its last row, which write the same values again.
        filled = np.pad(row_offsets, ((0, -len(row_offsets) % height), (0, 0)), "edge")
        counts = _Counts(len(products), len(filled), first, stop, len(runs), inner.extent, *inner.strides[_A:_START])
        tile = _Tile(dtype, height, width, len(layouts) > _START, bool(columns.strides[_A]))
        calls.append((tile, np.concatenate([counts, products.ravel(), filled.ravel(), runs.ravel()], dtype=np.int64)))
    return calls


def _offsets(axes: Sequence[_Axis]) -> NDArray[np.int64]:
    """A row for each point on these axes, with its offset in each tensor."""
    offsets = np.zeros((1, 4), np.int64)
    for axis in axes:
        offsets = (offsets[:, None] + np.outer(range(axis.extent), axis.strides)).reshape(-1, 4)
    return offsets


def _merged(axes: Sequence[_Axis]) -> list[_Axis]:
    """Neighbours become one axis where one continues the other in every tensor. At least one axis remains."""
    merged: list[_Axis] = []
    for axis in (axis for axis in axes if axis.extent > 1):
        if merged and merged[-1].strides == tuple(axis.extent * stride for stride in axis.strides):
            merged[-1] = _Axis(merged[-1].extent * axis.extent, axis.strides)
        else:
            merged.append(axis)
    return merged or [_Axis(1, (0,) * 4)]


def _tiles(columns: int, rows: int, dtype: torch.dtype) -> Iterator[tuple[int, int, int, int]]:
    """Each run of equal tiles across: its first column and the one after its last, and a tile's columns and rows."""
    lanes, registers = register_bytes() // dtype.itemsize, 32 if register_bytes() == 64 else 16
    width = lanes * _even_share(math.ceil(columns / lanes), registers // 8)
    whole = columns - columns % width
    for first, stop, size in ((0, whole, width), (whole, columns, columns - whole)):
        if first < stop:
            # Besides the tile, a row of `b` and a value of `a` need registers.
            most_rows = min((registers - 1) // math.ceil(size / lanes) - 1, _MOST_ROWS)
            yield first, stop, size, _even_share(rows, most_rows)


def _even_share(count: int, most: int) -> int:
    """The size of the pieces, if `count` is cut into as few and as even ones as can be."""
    return math.ceil(count / math.ceil(count / most))


@cache
def _built(tile: _Tile) -> Any:
    with launching.kernel_errors():
        return finish(_Writer(tile).code)


class _Writer:
    """Writes `kernel(_, _, table, out, a, b, start)`."""

    def __init__(self, tile: _Tile) -> None:
        code, (_, _, table, *tensors) = begin(4 + tile.has_start)
        self.code, self.tile, self.number = code, tile, NUMBERS[tile.dtype]
        self.lanes = register_bytes() // tile.dtype.itemsize
        self.counts = counts = _Counts(*(read(code, table, INDEX(place)) for place in range(len(_Counts._fields))))
        products = code.gep(table, [INDEX(len(counts))], source_etype=INDEX)
        rows = self._entry(products, counts.products)
        self.runs = self._entry(rows, counts.rows)
        with ExitStack() as loops:
            product = self._entry(products, loops.enter_context(loop(code, INDEX(0), counts.products)))
            tensors = self._moved(tensors, product)
            row = loops.enter_context(loop(code, INDEX(0), counts.rows, tile.rows))
            lines = [self._moved(tensors, self._entry(rows, code.add(row, INDEX(n)))) for n in range(tile.rows)]
            column = loops.enter_context(loop(code, counts.first_column, counts.stop_column, tile.columns))
            self._write_tile(lines, tensors[_B], column)

    def _write_tile(self, lines: Sequence[Sequence[Any]], b: Any, column: Any) -> None:
        """`lines` has the addresses of each row in each tensor."""
        code, tile, count = self.code, self.tile, min(self.lanes, self.tile.columns)
        # The last vector overlaps the one before, which is faster than a partly filled one.
        starts = [INDEX(min(at, tile.columns - count)) for at in range(0, tile.columns, self.lanes)]
        cells, ahead = list(itertools.product(lines, starts)), INDEX(tile.columns)
        totals = [
            self._load(self._at(line[_START], column, at), count) if tile.has_start else self._vector(self.lanes)(None)
            for line, at in cells
        ]
        for line in lines:
            prefetch(code, self._at(line[_OUT], column, ahead))
        with ExitStack() as loops:
            run = self._entry(self.runs, loops.enter_context(loop(code, INDEX(0), self.counts.runs, 1, totals)))
            in_a, in_b = (read(code, run, INDEX(tensor)) for tensor in (_A, _B))
            offsets = [code.add(in_a, column) if tile.has_columns_in_a else in_a, code.add(in_b, column)]
            carried = [*offsets, *totals]
            with loop(code, INDEX(0), self.counts.terms, 1, carried):
                in_a, in_b, *sums = carried
                row = [self._load(self._at(b, in_b, at), count) for at in starts]
                prefetch(code, self._at(b, in_b, ahead))
                values = [value for line in lines for value in self._factors(self._at(line[_A], in_a), starts, count)]
                carried[:2] = code.add(in_a, self.counts.step_in_a), code.add(in_b, self.counts.step_in_b)
                for cell, factors in enumerate(zip(values, itertools.cycle(row))):
                    carried[2 + cell] = code.fadd(
                        sums[cell], code.fmul(*factors, flags=["contract"]), flags=["contract"]
                    )
            totals[:] = carried[2:]
        for total, (line, at) in zip(totals, cells, strict=True):
            code.store(self._lanes(total, range(count)), self._at(line[_OUT], column, at), align=1)

    def _factors(self, address: Any, starts: Sequence[Any], count: int) -> list[Any]:
        """What `a` gives each vector of a row: one value for all columns, unless it has the columns' axis too."""
        if self.tile.has_columns_in_a:
            return [self._load(self._at(address, at), count) for at in starts]
        return [self._load(address, 1, [0] * self.lanes)] * len(starts)

    def _entry(self, offsets: Any, number: Any) -> Any:
        return self.code.gep(offsets, [self.code.mul(number, INDEX(4))], source_etype=INDEX)

    def _moved(self, tensors: Sequence[Any], entry: Any) -> list[Any]:
        return [self._at(tensor, read(self.code, entry, INDEX(number))) for number, tensor in enumerate(tensors)]

    def _at(self, address: Any, *offsets: Any) -> Any:
        for offset in offsets:
            address = self.code.gep(address, [offset], source_etype=self.number)
        return address

    def _load(self, address: Any, count: int, lanes: Sequence[int] = ()) -> Any:
        """`count` values, and zeros in the rest of the register."""
        values = self.code.load(address, align=1, typ=self._vector(count))
        return self._lanes(values, lanes or [min(lane, count) for lane in range(self.lanes)])

    def _lanes(self, values: Any, lanes: Sequence[int]) -> Any:
        if list(lanes) == list(range(values.type.count)):
            return values
        choice = ir.VectorType(ir.IntType(32), len(lanes))(list(lanes))
        return self.code.shuffle_vector(values, values.type(None), choice)

    def _vector(self, count: int) -> Any:
        return ir.VectorType(self.number, count)
