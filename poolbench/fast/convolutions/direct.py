"""Convolutions that multiply the windows where they lie, with the output's channels in the vector registers.

That suits 1×1 filters, and inputs with few channels, for which torch's convolutions are slow. In the products' rules
there are n images, g groups, p planes, h×w positions, i×j taps, c channels in and k out; f is i, j and c together.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from poolbench.fast.convolutions import products, tiles
from poolbench.fast.convolutions.copying import clear, transpose
from poolbench.fast.convolutions.stage import Convolution
from poolbench.fast.convolutions.tiles import TILE, UNCHANGED, Pair
from poolbench.fast.kernels.launching import launch
from poolbench.fast.kernels.maps import Index, Map
from poolbench.fast.kernels.pooling import covering_taps
from poolbench.fast.kernels.stage import Backward, Forward, Shape, Tensors

_MOST_CHANNELS = 8
_LEAST_MULTIPLY_ADDS = 2**22
_LEAST_CHUNK_POSITIONS = 128
_CHUNK_VALUES = 2**16
_LEAST_ROW_VALUES = 10
"""In one row of a filter. With fewer, the transforms take as long as the multiplications that they save."""
_ROWS = (tiles.transform(5), UNCHANGED)
_PLANES = 8
_ALIGNMENT = 16


@dataclass(frozen=True)
class Direct(Convolution):
    def pays(self, images: int) -> bool:
        suits = self.filters[4] <= _MOST_CHANNELS or self.filters[2:4] == (1, 1)
        # The filters are transposed at every step, which one position would not repay.
        return suits and self.size != (1, 1) and images * self.multiply_adds >= _LEAST_MULTIPLY_ADDS

    @property
    def chunk(self) -> int:
        return max(super().chunk, _LEAST_CHUNK_POSITIONS // math.prod(self.size))

    @contextmanager
    def forward(self, weights: Tensors, chunk: int, like: Tensor) -> Iterator[Forward]:
        filters, room = self._transposed(weights[0]), self._room_for_padding(like, chunk)
        start = weights[1].view(self.groups, 1, 1, -1) if self.has_bias else None

        def apply(x: Tensor, y: Tensor, kept: Tensors) -> None:
            windows = self._windows(self._padded(x, room))
            products.multiply("nhwgcij,gijck->nghwk", windows, filters, self._by_group(y).movedim(3, 1), start, "ijc")

        yield apply

    @contextmanager
    def backward(
        self, weights: Tensors, gradients: Tensors, chunk: int, like: Tensor, needs_dx: bool
    ) -> Iterator[Backward]:
        totals, room = clear(self._room_for_filters(like)), self._room_for_padding(like, chunk)
        parts = like.new_empty(chunk, *self.size, self.groups, *self.filters[2:])
        is_pointwise = (self.size, self.filters[2:4], self.stride) == (self.shape[:2], (1, 1), 1)

        def apply(x: Tensor, dy: Tensor, dx: Tensor | None, kept: Tensors, sums: Tensors) -> None:
            total = totals.expand(self.size[0], *totals.shape)  # row by row, so that each stays in the cache
            windows = self._windows(self._padded(x, room))
            products.multiply("nhwgcij,nhwgk->hgijck", windows, self._by_group(dy), total, total)
            for each in sums:
                tiles.add_up_rows(dy, each)
            if dx is not None:
                own = self._by_group(dx) if is_pointwise else parts[: len(x)].flatten(4)
                products.multiply("nhwgk,gkf->gnhwf", self._by_group(dy), weights[0].flatten(2), own.movedim(3, 0))
                if not is_pointwise:
                    _add_taps(parts[: len(x)], self._by_group(dx), self.stride, self.padding)

        yield apply
        transpose(self._by_trial(totals), gradients[0].flatten(2))

    def _room_for_filters(self, like: Tensor) -> Tensor:
        """g×i×j×c×k."""
        return like.new_empty(self.groups, *self.filters[2:], self.output[2] // self.groups)

    def _by_trial(self, filters: Tensor) -> Tensor:
        """g×i×j×c×k filters as M×f×K."""
        return torch.unflatten(filters.flatten(1, 3), 2, (-1, self.filters[1])).movedim(2, 1).flatten(0, 1)

    def _transposed(self, weight: Tensor) -> Tensor:
        filters = self._room_for_filters(weight)
        transpose(weight.flatten(2), self._by_trial(filters))
        return filters

    def _room_for_padding(self, like: Tensor, chunk: int) -> Tensor:
        height, width = (extent + 2 * each for extent, each in zip(self.shape, self.padding, strict=False))
        room = like.new_empty(chunk, height, width, self.shape[2])
        return clear(room) if any(self.padding) else room

    def _padded(self, x: Tensor, room: Tensor) -> Tensor:
        if not any(self.padding):
            return x
        inner = room[: len(x)].narrow(1, self.padding[0], x.shape[1]).narrow(2, self.padding[1], x.shape[2])
        launch(_copy, (x.shape[1], 1), (_as_column(x), _as_column(inner)))
        return room[: len(x)]

    def _windows(self, x: Tensor) -> Tensor:
        """n×h×w×g×c×i×j."""
        windows = self._by_group(x).unfold(1, self.filters[2], self.stride).unfold(2, self.filters[3], self.stride)
        return windows[:, : self.size[0], : self.size[1]]


@dataclass(frozen=True)
class WinogradRows(Direct):
    """Filters of five rows, with Winograd's transforms down the map alone. That takes 2 in 5 of the multiplications.

    Across the map as well, the transforms would take longer than the products of so few channels.
    """

    def pays(self, images: int) -> bool:
        suits = (self.filters[2], self.stride) == (5, 1) and math.prod(self.filters[3:]) >= _LEAST_ROW_VALUES
        return suits and self.size[0] >= TILE and images * self.multiply_adds >= _LEAST_MULTIPLY_ADDS

    @property
    def chunk(self) -> int:
        return max(_CHUNK_VALUES // (self._tiles * _PLANES * math.prod(self.output[1:])), 1)

    @property
    def _tiles(self) -> int:
        return -(-self.size[0] // TILE)

    def sums(self) -> list[Shape]:
        return [(self._tiles, self.output[2])] * self.has_bias

    @contextmanager
    def forward(self, weights: Tensors, chunk: int, like: Tensor) -> Iterator[Forward]:
        filters, room = self._spread_filters(self._transposed(weights[0])), self._room_for_padding(like, chunk)
        inputs, outputs = self._planes(like, chunk)

        def apply(x: Tensor, y: Tensor, kept: Tensors) -> None:
            windows, results = self._spread(self._padded(x, room), inputs), outputs[: len(x)]
            by_plane = self._by_group(results).permute(2, 4, 0, 1, 3, 5)
            products.multiply("nhpwgcj,gpjck->pgnhwk", windows, filters, by_plane, None, "jc")
            tiles.collect(results.movedim(2, 3), y, _ROWS, "block", weights[1:])

        yield apply

    @contextmanager
    def backward(
        self, weights: Tensors, gradients: Tensors, chunk: int, like: Tensor, needs_dx: bool
    ) -> Iterator[Backward]:
        gradient, room = self._room_for_filters(like), self._room_for_padding(like, chunk)
        totals = clear(like.new_empty(self.groups, _PLANES, *gradient.shape[2:]))
        inputs, outputs = self._planes(like, chunk)
        if needs_dx:
            # A filter's row is filled up to whole vectors. Nothing reads what the products make of the rest.
            row = math.prod(self.filters[3:])
            filters = clear(like.new_empty(*self.filters[:2], _PLANES, row + -row % _ALIGNMENT))
            for own, planes in zip(weights[0], filters, strict=True):
                self._spread_filters(own, planes[..., :row])
            parts = like.new_empty(self.groups, chunk, self._tiles, _PLANES, self.size[1], filters.shape[3])
            planes = like.new_empty(chunk, self._tiles, _PLANES, *self.shape[1:])

        def apply(x: Tensor, dy: Tensor, dx: Tensor | None, kept: Tensors, sums: Tensors) -> None:
            images, windows, results = len(x), self._spread(self._padded(x, room), inputs), outputs[: len(x)]
            tiles.spread(_as_column(dy), results.flatten(3).unsqueeze(2), _ROWS, "block")
            for each in sums:
                tiles.add_up_rows(results[:, :, 1], each)
            total = totals.movedim(1, 0)
            products.multiply("nhpwgcj,nhpwgk->pgjck", windows, self._by_group(results), total, total)
            if dx is not None:
                products.multiply("nhpwgk,gkpf->gnhpwf", self._by_group(results), filters, parts[:, :images])
                taps = parts[:, :images, ..., :row].flatten(2, 3).movedim(0, 3).unflatten(4, (1, *self.filters[3:]))
                _add_taps(taps, self._by_group(planes[:images].flatten(1, 2)), 1, (0, self.padding[1]))
                tiles.overlap(planes[:images].flatten(3).unsqueeze(2), _as_column(dx), _ROWS, (self.padding[0], 0))

        yield apply
        tiles.collect(totals.flatten(2)[:, None, None], _as_column(gradient), _ROWS, "filter")
        transpose(self._by_trial(gradient), gradients[0].flatten(2))

    def _planes(self, like: Tensor, chunk: int) -> list[Tensor]:
        """For the input and for the output: n × tiles × planes × columns × channels."""
        shapes = (self.shape[1] + 2 * self.padding[1], self.shape[2]), self.output[1:]
        return [like.new_empty(chunk, self._tiles, _PLANES, *shape) for shape in shapes]

    def _spread(self, x: Tensor, planes: Tensor) -> Tensor:
        """The windows in each plane, as n×h×p×w×g×c×j."""
        tiles.spread(_as_column(x), planes[: len(x)].flatten(3).unsqueeze(2), _ROWS, "window")
        return self._by_group(planes[: len(x)]).unfold(3, self.filters[3], 1)[:, :, :, : self.size[1]]

    def _spread_filters(self, filters: Tensor, planes: Tensor | None = None) -> Tensor:
        """A×5×… filters as A×8×… planes."""
        planes = filters.new_empty(len(filters), _PLANES, *filters.shape[2:]) if planes is None else planes
        tiles.spread(_as_column(filters), planes.flatten(2)[:, None, None], _ROWS, "filter")
        return planes


def _as_column(x: Tensor) -> Tensor:
    """A map one position wide, whose channels are a whole row. They fill the registers however few `x` has."""
    return x.flatten(2).unsqueeze(2)


def _copy(row: Index, column: Index, x: Map, out: Map) -> None:
    out[row, column] = x[row, column]


def _gather_taps(row: Index, column: Index, parts: Map, dx: Map, stride: int, padding: Pair) -> None:
    """A point is one stride × stride cell of the map. Each value gathers from the windows that cover it."""
    groups, height, width = parts.shape[2:5]
    for group, top, left in itertools.product(range(groups), range(stride), range(stride)):
        dx[row * stride + top, column * stride + left, group] = sum(
            parts[row + down, column + across, group, i, j]
            for down, i in covering_taps(top + padding[0], height, stride)
            for across, j in covering_taps(left + padding[1], width, stride)
        )


def _add_taps(parts: Tensor, dx: Tensor, stride: int, padding: Pair) -> None:
    """From the n×h×w×g×i×j×c gradients of the windows, the n×H×W×g×c gradient of the map."""
    launch(_gather_taps, (-(-dx.shape[1] // stride), -(-dx.shape[2] // stride)), (parts, dx), stride, padding)
