"""A map's mean and variance in each channel, for BatchNorm in training, and the gradient that comes through them."""

import torch
from torch import Tensor

from poolbench.fast.fusion.pointwise import by_line, lines
from poolbench.fast.kernels.launching import launch
from poolbench.fast.kernels.maps import Index, Map
from poolbench.fast.kernels.stage import Shape


def sums_shape(shape: Shape) -> Shape:
    return lines(shape)[0], 3, shape[2]


def _add_up(row: Index, column: Index, x: Map, sums: Map) -> None:
    """Values are taken relative to their line's first, so that a large mean does not swamp the variance."""
    first = x[row, 0]
    offset = x[row, column] - first
    sums[row, 0] = first
    sums.add_up((row, 1), offset)
    sums.add_up((row, 2), offset * offset)


def add_up(x: Tensor, sums: Tensor) -> None:
    launch(_add_up, lines(x.shape[1:]), (by_line(x), sums))


def from_sums(sums: Tensor, shape: Shape) -> Tensor:
    """2×C: the mean and the variance."""
    length, (firsts, offsets, squares) = lines(shape)[1], sums.flatten(0, 1).unbind(1)
    mean = firsts.add(offsets, alpha=1 / length).mean(0)
    # Around the mean, a line's squares add up to Σ(offset + d)² with d = first − mean.
    distances = firsts - mean
    variance = squares.addcmul(distances, offsets.add(distances, alpha=length / 2), value=2).mean(0) / length
    return torch.stack([mean, variance.clamp_(min=0)])


def gradient_table(moments: Tensor, gradient: Tensor, count: int) -> Tensor:
    """3×C: the mean, then the moments' gradients for each of the `count` values that they are taken over."""
    return torch.cat([moments[:1], gradient / count])


def _add_gradient(row: Index, column: Index, x: Map, dy: Map, table: Map, dx: Map) -> None:
    dx[row, column] = dy[row, column] + (table[1,] + (x[row, column] - table[0,]) * 2 * table[2,])


def add_gradient(x: Tensor, dy: Tensor, table: Tensor, dx: Tensor) -> None:
    launch(_add_gradient, (x.shape[1], x.shape[2]), (x, dy, table.expand(len(x), -1, -1), dx))
