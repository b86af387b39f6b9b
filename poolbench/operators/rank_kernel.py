"""`mix_windows` as a CPU kernel, compiled by numba in about two seconds and without a C++ compiler.

It works on one row of windows at a time, laid out so that every inner loop runs over columns × channels.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.autograd.function import once_differentiable

from poolbench.plugin import Geometry

Array = NDArray[Any]
Rows = tuple[tuple[float, int, float, int], ...]

_WORTH_A_THREAD = 2**19
_ONE = np.float32(1)


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _forward(x: Array, y: Array, shares: Array, down: Array, across: Array, table: Array) -> None:
    """x: N×H×W×C. y: N×h×L, where L = w·C. shares: N×h×kh×kw×L, each value's weight. table: h×4×L."""
    channels, (tall, wide, lanes) = x.shape[3], shares.shape[2:]
    values, ranks = np.empty((tall * wide, lanes), x.dtype), np.empty((tall * wide, lanes), x.dtype)
    first, each = np.empty(lanes, x.dtype), np.empty(lanes, x.dtype)
    for image in range(len(x)):
        for row in range(len(down)):
            peak, k, threshold, needed = table[row, 0], table[row, 1], table[row, 2], table[row, 3]
            for lane in range(lanes):
                first[lane] = 0
            for place in range(tall * wide):
                value, rank = values[place], ranks[place]
                i, j = down[row, 0] + place // wide, place % wide
                for column in range(len(across)):
                    target = value[column * channels :]
                    if i < down[row, 1] and across[column, 0] + j < across[column, 1]:
                        source = x[image, i, across[column, 0] + j]
                        for channel in range(channels):
                            target[channel] = source[channel]
                    else:  # past a short window's end: ranks last, and K never reaches it
                        for channel in range(channels):
                            target[channel] = -np.inf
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
                value, rank, kept = values[place], ranks[place], shares[image, row, place // wide, place % wide]
                for lane in range(lanes):
                    kept[lane] = first[lane] * np.float32(rank[lane] == 0) + each[lane] * np.float32(
                        rank[lane] < k[lane]
                    )
                for lane in range(lanes):
                    term = kept[lane] * value[lane]
                    out[lane] += term if kept[lane] > 0 else np.float32(0)


@numba.njit(cache=True, nogil=True, error_model="numpy")
def _backward(dx: Array, dy: Array, shares: Array, down: Array, across: Array) -> None:
    """dx: N×H×W×C. dy: N×h×w×C."""
    channels = dx.shape[3]
    for image in range(len(dx)):
        flat = dx[image].reshape(-1)
        for index in range(len(flat)):
            flat[index] = 0
        for row in range(len(down)):
            for i in range(down[row, 1] - down[row, 0]):
                for column in range(len(across)):
                    gradient = dy[image, row, column]
                    for j in range(across[column, 1] - across[column, 0]):
                        target = dx[image, down[row, 0] + i, across[column, 0] + j]
                        share = shares[image, row, i, j, column * channels :]
                        for channel in range(channels):
                            target[channel] += share[channel] * gradient[channel]


@lru_cache(maxsize=256)
def _layout(geometry: Geometry, rows: Rows, shape: tuple[int, ...], dtype: np.dtype[Any]) -> tuple[Array, Array, Array]:
    """The windows' bounds along each axis, and each lane's parameters with K cut to its window."""
    height, width, channels = shape
    down, across = np.array(geometry.bounds(height)), np.array(geometry.bounds(width))
    held = np.outer(np.diff(down), np.diff(across)).repeat(channels, axis=1)
    table = np.tile(np.array(rows, dtype).T.repeat(channels // len(rows), axis=1), (len(down), 1, len(across)))
    table[:, 1::2] = np.minimum(table[:, 1::2], held[:, None])
    return down, across, np.ascontiguousarray(table)


def _over_images(kernel: Callable[..., None], batched: list[Tensor], *shared: Array) -> None:
    arrays = [tensor.numpy() for tensor in batched]
    threads = min(torch.get_num_threads(), len(arrays[0]), arrays[0].size // _WORTH_A_THREAD)
    if threads < 2:
        kernel(*arrays, *shared)
        return
    with ThreadPoolExecutor(threads) as executor:
        pieces = zip(*(np.array_split(array, threads) for array in arrays), strict=True)
        list(executor.map(lambda piece: kernel(*piece, *shared), pieces))


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, geometry: Geometry, rows: Rows) -> Tensor:
        x = x.detach().permute(0, 2, 3, 1).contiguous()
        down, across, table = _layout(geometry, rows, x.shape[1:], x.numpy().dtype)
        images, height, width, channels = x.shape
        y = torch.empty(images, channels, len(down), len(across), dtype=x.dtype, memory_format=torch.channels_last)
        lanes = len(across) * channels
        shares = x.new_empty(images, len(down), geometry.side(height), geometry.side(width), lanes)
        _over_images(_forward, [x, y.permute(0, 2, 3, 1).view(images, len(down), lanes), shares], down, across, table)
        context.save_for_backward(shares)
        context.layout = x.shape, down, across
        return y

    @staticmethod
    @once_differentiable
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        shape, down, across = context.layout
        dx = dy.new_empty(shape)
        _over_images(
            _backward, [dx, dy.detach().permute(0, 2, 3, 1).contiguous(), *context.saved_tensors], down, across
        )
        return dx.permute(0, 3, 1, 2), None, None


def pool(x: Tensor, geometry: Geometry, rows: Rows) -> Tensor:
    y: Tensor = _Pool.apply(x, geometry, rows)
    return y.contiguous() if x.is_contiguous() else y
