"""Winograd's transforms, which trade most of a convolution's multiplications for a few additions.

They follow Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks". Along one axis, a window of the input
and a filter are each spread over some planes. There they are multiplied plane by plane, and the products are collected
into a block of four results. Planes are N×T×U×P×C, for T×U tiles and P planes.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from poolbench.fast.kernels.launching import launch
from poolbench.fast.kernels.maps import Index, Map
from poolbench.fast.kernels.values import Value

Matrix = tuple[tuple[float, ...], ...]
Pair = tuple[int, int]

TILE = 4
_POINTS = (0, 1, -1, 0.5, -2, 2, -0.5)
"""With infinity, where the polynomials are evaluated. The plane of the point 1 holds a block's sum."""


class Transform(NamedTuple):
    """For one axis, the matrices that spread a window, a block and a filter."""

    window: Matrix
    block: Matrix
    filter: Matrix

    @property
    def tile(self) -> int:
        return len(self.block[0])


UNCHANGED = Transform(((1,),), ((1,),), ((1,),))
Transforms = tuple[Transform, Transform]
"""Down and across."""


@cache
def transform(taps: int) -> Transform:
    """For filters of 3 or 5 taps."""
    span = TILE + taps - 1

    def powers(count: int) -> Any:
        """Evaluates a polynomial of `count` terms at each point."""
        return np.vstack([np.vander(_POINTS[: span - 1], count, increasing=True), np.eye(count)[-1]])

    # Scaling each row by its last entry saves a multiplication in the windows, and the filters make up for it.
    window = np.linalg.inv(powers(span)).T.round(14)
    scales = np.array([[row[row != 0][-1]] for row in window])
    matrices = (window / scales).round(11), powers(TILE), powers(taps) * scales
    return Transform(*(tuple(map(tuple, each.tolist())) for each in matrices))


def _weighted_sum(values: Sequence[Value], shares: Sequence[float]) -> Value:
    """Starts from a value whose share is 1, so that each further term is one multiply-add."""
    terms = sorted((pair for pair in zip(values, shares, strict=True) if pair[1]), key=lambda pair: pair[1] != 1)
    total = values[0].listing.value(0)
    for value, share in terms:
        total = total - value if share == -1 else total + value * share
    return total


def _both_sides(down: Sequence[Sequence[float]], across: Sequence[Sequence[float]], tile: Any) -> list[list[Value]]:
    """down · tile · acrossᵀ."""
    for matrix in (across, down):
        tile = [[_weighted_sum(line, row) for line in tile] for row in matrix]
    return list(tile)


def _spread(row: Index, column: Index, x: Map, planes: Map, matrices: Any, steps: Pair, padding: Pair) -> None:
    down, across = matrices
    top, left = row * steps[0] - padding[0], column * steps[1] - padding[1]
    tile = [[x[top + i, left + j] for j in range(len(across[0]))] for i in range(len(down[0]))]
    for plane, value in enumerate(value for line in _both_sides(down, across, tile) for value in line):
        planes[row, column, plane] = value


def spread(x: Tensor, planes: Tensor, transforms: Transforms, part: str, padding: Pair = (0, 0)) -> None:
    """`part` says what `x` is cut into: `window`, `block` or `filter`."""
    matrices, steps = tuple(getattr(each, part) for each in transforms), tuple(each.tile for each in transforms)
    launch(_spread, (planes.shape[1], planes.shape[2]), (x, planes), matrices, steps, padding)


def _collect(row: Index, column: Index, planes: Map, y: Map, *rest: Any) -> None:
    *biases, (down, across) = rest
    tile = [[planes[row, column, i * len(across) + j] for j in range(len(across))] for i in range(len(down))]
    for bias in biases:  # every result takes the plane of the point 1 with a share of 1
        tile[len(down) > 1][len(across) > 1] += bias[()]
    block = _both_sides(list(zip(*down, strict=True)), list(zip(*across, strict=True)), tile)
    for i, line in enumerate(block):
        for j, value in enumerate(line):
            y[row * len(block) + i, column * len(line) + j] = value


def collect(planes: Tensor, y: Tensor, transforms: Transforms, part: str, biases: Sequence[Tensor] = ()) -> None:
    """The transpose of spreading blocks or filters. `biases` holds a bias for each channel, or nothing."""
    tensors = planes, y, *(bias.expand(len(y), -1) for bias in biases)
    launch(_collect, (planes.shape[1], planes.shape[2]), tensors, tuple(getattr(each, part) for each in transforms))


def _covering(transform: Transform, padding: int) -> tuple[list[Pair], list[list[float]]]:
    """Along one axis: the tiles, counted from a cell's own, and their planes that reach the cell; and their shares."""
    span, step = len(transform.window), transform.tile

    def shares(tile: int, plane: int) -> list[float]:
        places = (place + padding - tile * step for place in range(step))
        return [transform.window[plane][place] if 0 <= place < span else 0 for place in places]

    used = [(tile, plane) for tile in range(-span, padding + 2) for plane in range(span) if any(shares(tile, plane))]
    return used, [list(each) for each in zip(*(shares(*pair) for pair in used), strict=True)]


def _overlap(row: Index, column: Index, planes: Map, dx: Map, transforms: Transforms, padding: Pair) -> None:
    (rows, down), (columns, across) = map(_covering, transforms, padding)
    span = len(transforms[1].window)
    tile = [[planes[row + up, column + back, i * span + j] for back, j in columns] for up, i in rows]
    for i, line in enumerate(_both_sides(down, across, tile)):
        for j, value in enumerate(line):
            dx[row * len(down) + i, column * len(across) + j] = value


def overlap(planes: Tensor, dx: Tensor, transforms: Transforms, padding: Pair) -> None:
    """The transpose of spreading windows. They overlap, so each cell of `dx` also gathers from the tiles around it."""
    rows, columns = (-(-extent // each.tile) for extent, each in zip(dx.shape[1:3], transforms, strict=True))
    launch(_overlap, (rows, columns), (planes, dx), transforms, padding)


def _add_up(row: Index, column: Index, x: Map, sums: Map) -> None:
    sums.add_up((row,), x[row, column])


def add_up_rows(x: Tensor, sums: Tensor) -> None:
    """N×H×W×C to N×H×C."""
    launch(_add_up, (x.shape[1], x.shape[2]), (x, sums))
