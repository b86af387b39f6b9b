"""`mix_windows` as a CPU kernel, compiled by numba in about two seconds and without a C++ compiler.

It works on one row of windows at a time, laid out so that every inner loop runs over columns × channels.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any, Literal

import numba
import numpy as np
import torch
from numba import uint64
from numpy.polynomial import Polynomial
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from poolbench.plugin import Geometry

Array = NDArray[Any]
Rows = tuple[tuple[float, int, float, int], ...]

_WORTH_A_THREAD = 2**19
_ZERO, _ONE = np.float32(0), np.float32(1)
_ACTIVATIONS = {None: 0, "relu": 1, "tanh": 2}
_kernel = numba.njit(cache=True, nogil=True, error_model="numpy", fastmath={"contract"})


def _lambert(depth: int) -> list[tuple[np.float32, ...]]:
    """P and Q, highest power first, such that x·P(x²)/Q(x²) is Lambert's continued fraction for tanh x."""
    above, below = Polynomial([0]), Polynomial([1])
    for odd in range(2 * depth - 1, 0, -2):
        above, below = below, odd * below + Polynomial([0, 1]) * above
    return [tuple(np.float32(term / below.coef[0]) for term in each.coef[::-1]) for each in (above, below)]


_P, _Q = _lambert(15)
_SATURATED = np.float32(9)


@_kernel
def _activate(activation: int, value: Array, slope: Array) -> None:
    """In place. tanh is a rational function, within float32's rounding, because that vectorises."""
    if activation == 1:
        for lane in range(len(value)):
            slope[lane] = np.float32(value[lane] > 0)
            value[lane] = _ZERO if value[lane] < 0 else value[lane]
    elif activation == 2:
        for lane in range(len(value)):
            x = _SATURATED if value[lane] > _SATURATED else value[lane]
            x = -_SATURATED if x < -_SATURATED else x
            square, p, q = x * x, _ZERO, _ZERO
            for term in range(len(_P)):
                p, q = p * square + _P[term], q * square + _Q[term]
            y = x * p / q
            value[lane], slope[lane] = y, _ONE - y * y
    else:
        for lane in range(len(value)):
            slope[lane] = 1


@_kernel
def _forward(x: Array, y: Array, slopes: Array, down: Array, across: Array, table: Array, activation: int) -> None:
    """x: N×H×(W·C). y: N×h×L, where L = w·C. slopes: N×h×kh×kw×L, each value's derivative. table: h×4×L."""
    tall, wide, lanes = slopes.shape[2:]
    channels = lanes // len(across)
    values, ranks = np.zeros((tall * wide, lanes), x.dtype), np.empty((tall * wide, lanes), x.dtype)
    first, each = np.empty(lanes, x.dtype), np.empty(lanes, x.dtype)
    for image in range(len(x)):
        for row in range(len(down)):
            peak, k, threshold, needed = table[row, 0], table[row, 1], table[row, 2], table[row, 3]
            for lane in range(lanes):
                first[lane] = 0
            for place in range(tall * wide):
                value, rank = values[place], ranks[place]
                i, j = down[row, 0] + place // wide, place % wide
                source = x[image, min(i, down[row, 1] - 1)]
                for column in range(len(across)):
                    # Unsigned indices need no check for being negative, which would stop vectorisation.
                    to, start = (
                        uint64(column * channels),
                        uint64(min(across[column, 0] + j, across[column, 1] - 1) * channels),
                    )
                    for channel in range(uint64(channels)):
                        value[to + channel] = source[start + channel]
                _activate(activation, value, slopes[image, row, place // wide, j])
                for column in range(len(across)):
                    if i >= down[row, 1] or across[column, 0] + j >= across[column, 1]:
                        # Past a short window's end: it ranks last, where K never reaches.
                        value[column * channels : (column + 1) * channels] = -np.inf
                for lane in range(lanes):
                    rank[lane] = 0
                    first[lane] += np.float32(value[lane] >= threshold[lane])
                for earlier in range(place):
                    rival, rival_rank = values[earlier], ranks[earlier]
                    for lane in range(lanes):
                        ours, theirs = value[lane], rival[lane]
                        rank[lane] += np.float32(theirs >= ours)
                        rival_rank[lane] += np.float32(ours > theirs)
            out = y[image, row]
            for lane in range(lanes):
                first[lane] = max(np.float32(first[lane] >= needed[lane]), peak[lane])
                each[lane] = (_ONE - first[lane]) / k[lane]
                out[lane] = 0
            for place in range(tall * wide):
                value, rank, slope = values[place], ranks[place], slopes[image, row, place // wide, place % wide]
                for lane in range(lanes):
                    share = first[lane] * np.float32(rank[lane] == 0) + each[lane] * np.float32(rank[lane] < k[lane])
                    term = share * value[lane]
                    out[lane] += term if share > 0 else _ZERO
                    slope[lane] *= share


@_kernel
def _backward(dx: Array, dy: Array, slopes: Array, down: Array, across: Array) -> None:
    """dx: N×H×(W·C). dy: N×h×L."""
    channels = dy.shape[2] // len(across)
    for image in range(len(dx)):
        cleared = 0
        for row in range(len(down)):
            # Clear rows just before they are added to, while they are in the cache.
            while cleared < (down[row, 1] if row + 1 < len(down) else dx.shape[1]):
                target = dx[image, cleared]
                for index in range(len(target)):
                    target[index] = 0
                cleared += 1
            gradient = dy[image, row]
            for i in range(down[row, 1] - down[row, 0]):
                target = dx[image, down[row, 0] + i]
                for j in range(slopes.shape[3]):
                    slope = slopes[image, row, i, j]
                    for column in range(len(across)):
                        if across[column, 0] + j < across[column, 1]:
                            to, start = uint64((across[column, 0] + j) * channels), uint64(column * channels)
                            for channel in range(uint64(channels)):
                                target[to + channel] += slope[start + channel] * gradient[start + channel]


@lru_cache(maxsize=256)
def _layout(geometry: Geometry, rows: Rows, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Array, Array, Array]:
    """The windows' bounds along each axis, and each lane's parameters with K cut to its window."""
    height, width, channels = shape
    down, across = np.array(geometry.bounds(height)), np.array(geometry.bounds(width))
    held = np.outer(np.diff(down), np.diff(across)).repeat(channels, axis=1)
    table = np.tile(np.array(rows, dtype).T.repeat(channels // len(rows), axis=1), (len(down), 1, len(across)))
    table[:, 1::2] = np.minimum(table[:, 1::2], held[:, None])
    return down, across, np.ascontiguousarray(table)


def _over_images(kernel: Callable[..., None], batched: list[Tensor], *shared: object) -> None:
    arrays = [tensor.numpy() for tensor in batched]
    threads = min(torch.get_num_threads(), len(arrays[0]), arrays[0].size // _WORTH_A_THREAD)
    if threads < 2:
        kernel(*arrays, *shared)
        return
    with ThreadPoolExecutor(threads) as executor:
        pieces = zip(*(np.array_split(array, threads) for array in arrays), strict=True)
        list(executor.map(lambda piece: kernel(*piece, *shared), pieces))


def _lanes(x: Tensor) -> Tensor:
    """N×C×H×W as N×H×(W·C), which is a view if it is channels_last."""
    return x.detach().permute(0, 2, 3, 1).contiguous().flatten(2)


def _map(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, memory_format=torch.channels_last)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, geometry: Geometry, rows: Rows, activation: int) -> Tensor:
        (images, channels, height, width), source = x.shape, _lanes(x)
        down, across, table = _layout(geometry, rows, (height, width, channels), source.numpy().dtype)
        y = _map(x, images, channels, len(down), len(across))
        slopes = x.new_empty(images, len(down), geometry.side(height), geometry.side(width), len(across) * channels)
        _over_images(_forward, [source, _lanes(y), slopes], down, across, table, activation)
        context.save_for_backward(slopes)
        context.layout = x.shape, down, across
        return y

    @staticmethod
    @once_differentiable
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, None, None, None]:
        shape, down, across = context.layout
        dx = _map(dy, *shape)
        _over_images(_backward, [_lanes(dx), _lanes(dy), *context.saved_tensors], down, across)
        return dx, None, None, None


def pool(x: Tensor, geometry: Geometry, rows: Rows, activation: Literal["relu", "tanh"] | None = None) -> Tensor:
    """Pool `activation(x)`. Doing both at once saves four passes over the larger map."""
    y: Tensor = _Pool.apply(x, geometry, rows, _ACTIVATIONS[activation])
    return y.contiguous() if x.is_contiguous() else y
