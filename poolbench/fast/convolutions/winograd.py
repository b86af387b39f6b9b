"""3×3 convolutions with a quarter of the multiplications, for wide networks on one CPU core.

This is F(4×4, 3×3) from Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks". torch's own CPU
convolutions already run near the machine's matrix-product rate, so only less arithmetic can beat them.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from poolbench.fast.convolutions import products
from poolbench.fast.kernels.launching import launch
from poolbench.fast.kernels.maps import Index, Map
from poolbench.fast.kernels.values import Value

Matrix = tuple[tuple[float, ...], ...]
Size = Sequence[int]

_TILE, _SPAN = 4, 6
_POINTS = (0, 1, -1, 0.5, -2)
"""With infinity, where the polynomials are evaluated."""
_CHUNK_VALUES = 2**18
_LEAST_CHUNK_TILES = 64
_LEAST_CHANNELS = 32
_LEAST_TILES = 32
_LEAST_SAVING = 2.3
"""Direct multiplications for each of ours. It is below 4 where tiles overhang the map."""


def _powers(count: int) -> Any:
    """Evaluates a polynomial of `count` terms at each point."""
    return np.vstack([np.vander(_POINTS, count, increasing=True), np.eye(count)[-1]])


def _matrix(array: Any) -> Matrix:
    return tuple(map(tuple, array.round(12).tolist()))


_WINDOW, _BLOCK, _FILTER = map(_matrix, (np.linalg.inv(_powers(_SPAN)).T, _powers(_TILE), _powers(3)))


def _both_sides(matrix: Sequence[Sequence[float]], tile: list[list[Value]]) -> list[list[Value]]:
    """matrix · tile · matrixᵀ."""
    half: list[list[Any]] = tile
    for _ in range(2):
        half = [
            [sum(v * share for v, share in zip(line, row, strict=True) if share) for line in half] for row in matrix
        ]
    return half


def _spread(row: Index, column: Index, x: Map, planes: Map, matrix: Matrix, padding: int) -> None:
    places = range(-padding, len(matrix[0]) - padding)
    tile = _both_sides(matrix, [[x[row * _TILE + i, column * _TILE + j] for j in places] for i in places])
    for i, j in np.ndindex(_SPAN, _SPAN):
        planes[row, column, i * _SPAN + j] = tile[i][j]


def _collect(row: Index, column: Index, planes: Map, bias: Map, y: Map, matrix: Matrix) -> None:
    places = range(_SPAN)
    tile = [[planes[row, column, i * _SPAN + j] for j in places] for i in places]
    for i, line in enumerate(_both_sides(list(zip(*matrix, strict=True)), tile)):
        for j, value in enumerate(line):
            y[row * _TILE + i, column * _TILE + j] = value + bias[()]


def _overlap(row: Index, column: Index, planes: Map, dx: Map, padding: int) -> None:
    """The transpose of spreading windows. They overlap, so a 4×4 cell also gathers from the tiles before it."""
    lines = [*zip(*_WINDOW, strict=True), *[(0,) * _SPAN] * _TILE]
    matrix = [lines[place + _TILE] + lines[place] for place in range(_TILE)]
    used = [place for place in range(2 * _SPAN) if any(line[place] for line in matrix)]
    places = [divmod(place - _SPAN, _SPAN) for place in used]
    tile = [[planes[row + up, column + back, i * _SPAN + j] for back, j in places] for up, i in places]
    for i, line in enumerate(_both_sides([[line[place] for place in used] for line in matrix], tile)):
        for j, value in enumerate(line):
            dx[row * _TILE + i - padding, column * _TILE + j - padding] = value


class _Planes:
    """Room for maps in the transformed domain, as 36 × tiles × C. Its layout, and so each kernel, suits any batch."""

    def __init__(self, like: Tensor, images: int, grid: tuple[int, int], channels: int) -> None:
        self._grid, self._tiles = grid, math.prod(grid)
        # With a gap after each plane, their starts do not all compete for one set of the cache.
        self._values = like.new_empty(_SPAN**2, images * self._tiles + 1, channels)
        self._images = torch.unflatten(self._values[:, :-1], 1, (images, *grid)).movedim(0, 3)

    def matrices(self, images: int) -> Tensor:
        return self._values[:, : images * self._tiles]

    def by_image(self, images: int) -> Tensor:
        return self._images[:images]

    def spread(self, x: Tensor, matrix: Matrix, padding: int = 0) -> Tensor:
        launch(_spread, self._grid, (x, self.by_image(len(x))), matrix, padding)
        return self.matrices(len(x))

    def collect(self, y: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        bias = y.new_zeros(y.shape[3]) if bias is None else bias
        launch(_collect, self._grid, (self.by_image(len(y)), bias.expand(len(y), -1), y), matrix)
        return y


def _filter_planes(weight: Tensor) -> _Planes:
    return _Planes(weight, len(weight), (1, 1), weight.shape[3])


def _chunk(x: Tensor, y: Tensor) -> tuple[int, _Planes, _Planes]:
    """A few images at a time, so that their planes stay in the cache: how many, and room for both maps."""
    grid = -(-y.shape[1] // _TILE), -(-y.shape[2] // _TILE)
    tiles = max(_CHUNK_VALUES // (_SPAN**2 * max(x.shape[3], y.shape[3])), _LEAST_CHUNK_TILES)
    images = -(-tiles // math.prod(grid))
    return images, _Planes(x, images, grid, x.shape[3]), _Planes(y, images, grid, y.shape[3])


def transform_filters(weight: Tensor) -> Tensor:
    """K×3×3×C filters as the 36×C×K matrices that `apply_filters` takes."""
    weight = weight.transpose(0, 3).contiguous()
    return _filter_planes(weight).spread(weight, _FILTER)


def apply_filters(x: Tensor, filters: Tensor, bias: Tensor | None, padding: int, size: Size) -> Tensor:
    """Convolve N×H×W×C maps, without a gradient. The result is N×K×H×W in channels_last."""
    y = torch.empty(len(x), filters.shape[2], *size, dtype=x.dtype, memory_format=torch.channels_last)
    results = y.permute(0, 2, 3, 1)
    step, inputs, outputs = _chunk(x, results)
    for source, result in zip(x.split(step), results.split(step), strict=True):
        products.matmul(inputs.spread(source, _WINDOW, padding), filters, outputs.matrices(len(source)))
        outputs.collect(result, _BLOCK, bias)
    return y


class _Convolution(torch.autograd.Function):
    """Maps are N×H×W×C, and the weight is K×3×3×C."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: int, size: Size) -> Tensor:
        context.save_for_backward(x, weight)
        context.padding = padding
        return apply_filters(x, transform_filters(weight), bias, padding, size)

    @staticmethod
    @once_differentiable
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), dy, padding = context.saved_tensors, dy.permute(0, 2, 3, 1).contiguous(), context.padding
        filters, (step, inputs, outputs) = _filter_planes(weight).spread(weight, _FILTER), _chunk(x, dy)
        dx, total = x.new_empty(x.shape), _filter_planes(weight)
        rows, columns = (-(-(extent + padding) // _TILE) for extent in x.shape[1:3])
        chunks = zip(dy.split(step), x.split(step), dx.split(step), strict=True)
        for number, (gradient, source, result) in enumerate(chunks):
            planes, windows = outputs.spread(gradient, _BLOCK), inputs.spread(source, _WINDOW, padding)
            products.matmul(planes.mT, windows, total.matrices(len(weight)), add=number > 0)
            products.matmul(planes, filters, inputs.matrices(len(source)))
            launch(_overlap, (rows, columns), (inputs.by_image(len(source)), result), padding)
        grad = total.collect(x.new_empty(weight.shape), _FILTER)
        return dx, grad, dy.sum((0, 1, 2)) if context.needs_input_grad[2] else None, None, None


def pays(x: Tensor, weight: Tensor, size: Size) -> bool:
    """Small layers spend more on the transforms than they save, and in bfloat16 they would round too coarsely."""
    if not products.serves(x, weight):
        return False
    tiles = math.prod(-(-extent // _TILE) for extent in size)
    saves = min(size) > 0 and 9 * math.prod(size) >= _LEAST_SAVING * _SPAN**2 * tiles
    return saves and len(x) * tiles >= _LEAST_TILES and min(weight.shape[-4], weight.shape[-1]) >= _LEAST_CHANNELS


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, padding: int, size: Size) -> Tensor:
    """The top left of `F.conv2d`, of this size. The weight is K×3×3×C, and the channels of `x` lie side by side."""
    y: Tensor = _Convolution.apply(x.permute(0, 2, 3, 1), weight, bias, padding, size)
    return y
