"""`mix_windows` for small windows, as a kernel that also applies the activation before it."""

import itertools
import math
from typing import Any, Literal, NamedTuple

import torch
from numpy.polynomial import Polynomial
from torch import Tensor
from torch.autograd.function import once_differentiable

from poolbench.kernels import Index, Map, Value, launch, where
from poolbench.plugin import Geometry

Activation = Literal["relu", "tanh"]

_SATURATED = 9
"""From here on, tanh is 1 in float32."""


class Axis(NamedTuple):
    """Evenly spaced windows."""

    size: int
    stride: int
    padding: int
    windows: int


Windows = tuple[Axis, Axis]


def even_windows(geometry: Geometry, height: int, width: int) -> Windows | None:
    """None for adaptive windows that do not divide the map."""
    if count := geometry.output_size:
        down, across = (Axis(extent // count, extent // count, 0, count) for extent in (height, width))
        return None if height % count or width % count else (down, across)
    down, across = (
        Axis(geometry.size, geometry.stride, geometry.padding, geometry.output(extent)) for extent in (height, width)
    )
    return down, across


def _lambert(depth: int) -> list[list[float]]:
    """P and Q, highest power first, such that x·P(x²)/Q(x²) is Lambert's continued fraction for tanh x."""
    above, below = Polynomial([0]), Polynomial([1])
    for odd in range(2 * depth - 1, 0, -2):
        above, below = below, odd * below + Polynomial([0, 1]) * above
    return [[float(term / below.coef[0]) for term in each.coef[::-1]] for each in (above, below)]


_TANH = _lambert(15)


def _activate(x: Value, activation: Activation | None) -> tuple[Value, Value | float]:
    """The activation's value and slope. tanh is a rational function, within float32's rounding."""
    if activation == "tanh":
        x = where(x > _SATURATED, _SATURATED, x)
        x = where(x < -_SATURATED, -_SATURATED, x)
        above, below = (_horner(terms, x * x) for terms in _TANH)
        y = x * above / below
        return y, 1 - y * y
    return (where(x < 0, 0, x), where(x > 0, 1, 0)) if activation else (x, 1)


def _horner(terms: list[float], x: Value) -> Value:
    total = x * terms[0] + terms[1]
    for term in terms[2:]:
        total = total * x + term
    return total


def _shares(values: list[Value], peak: Value, k: Value, threshold: Value, needed: Value) -> list[Value]:
    """Each value's weight in the result."""
    ranks: list[Any] = [len(values) - 1 - place for place in range(len(values))]  # as if each beat all before it
    for earlier, later in itertools.combinations(range(len(values)), 2):
        holds = values[earlier] >= values[later]
        ranks[earlier] = where(holds, ranks[earlier] - 1, ranks[earlier])
        ranks[later] = where(holds, ranks[later] + 1, ranks[later])
    first = where(sum(where(value >= threshold, 1, 0) for value in values) >= needed, 1, peak)
    each = (1 - first) / k
    return [where(rank < 1, first + each, where(k > rank, each, 0)) for rank in ranks]


def _forward(
    row: Index, column: Index, x: Map, table: Map, y: Map, slopes: Map, windows: Windows, activation: Any, keep: bool
) -> None:
    down, across = windows
    places = list(itertools.product(range(down.size), range(across.size)))
    points = [(row * down.stride + i - down.padding, column * across.stride + j - across.padding) for i, j in places]
    values, gains = zip(*(_activate(x[point], activation) for point in points), strict=True)
    # Past the map's edge a place ranks last, where K never reaches.
    ranked = [where(x.holds(*point), value, -math.inf) for point, value in zip(points, values, strict=True)]
    held = sum(where(x.holds(*point), 1, 0) for point in points)
    peak, k, threshold, needed = (table[number,] for number in range(4))
    shares = _shares(ranked, peak, where(k > held, held, k), threshold, where(needed > held, held, needed))
    # An infinite value with no share must not count, and a NaN always must.
    terms = [where(s > 0, v, where(v >= v, 0, v)) * s for v, s in zip(values, shares, strict=True)]
    y[row, column] = sum(terms)
    if keep:
        for (i, j), share, gain in zip(places, shares, gains, strict=True):
            slopes[row, i, column, j] = share * gain


def _backward(row: Index, column: Index, dx: Map, dy: Map, slopes: Map, windows: Windows) -> None:
    """A point is one stride × stride cell of the map. Each value gathers from the windows that cover it."""
    down, across = windows
    for top, left in itertools.product(range(down.stride), range(across.stride)):
        covering = itertools.product(
            enumerate(range(top, down.size, down.stride)), enumerate(range(left, across.size, across.stride))
        )
        dx[row * down.stride + top - down.padding, column * across.stride + left - across.padding] = sum(
            slopes[row - up, i, column - back, j] * dy[row - up, column - back] for (up, i), (back, j) in covering
        )


def _channels_last(x: Tensor) -> Tensor:
    """N×H×W×C. A slice of a wider map's channels needs no copy."""
    x = x.permute(0, 2, 3, 1)
    return x if x.stride(3) == 1 else x.contiguous()


def _map(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, table: Tensor, windows: Windows, activation: Any, keep: bool) -> Tensor:
        (images, channels, _, _), (down, across) = x.shape, windows
        y = _map(x, images, channels, down.windows, across.windows)
        slopes = x.new_empty(images, down.windows * keep, down.size, across.windows, across.size, channels)
        tensors = _channels_last(x), table.view(4, -1).expand(images, -1, -1), _channels_last(y), slopes
        launch(_forward, (down.windows, across.windows), tensors, windows, activation, keep)
        context.save_for_backward(slopes)
        context.shape, context.windows = x.shape, windows
        return y

    @staticmethod
    @once_differentiable
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        dx, windows = _map(dy, *context.shape), context.windows
        rows, columns = (-(-(extent + a.padding) // a.stride) for extent, a in zip(dx.shape[2:], windows, strict=True))
        launch(_backward, (rows, columns), (_channels_last(dx), _channels_last(dy), *context.saved_tensors), windows)
        return dx, None, None, None, None


def pool(x: Tensor, table: Tensor, windows: Windows, activation: Activation | None = None) -> Tensor:
    """Pool `activation(x)`. Doing both at once saves four passes over the larger map."""
    y: Tensor = _Pool.apply(x, table, windows, activation, x.requires_grad and torch.is_grad_enabled())
    return y.contiguous() if x.is_contiguous() else y
