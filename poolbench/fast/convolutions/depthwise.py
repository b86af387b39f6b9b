"""Convolutions with a filter for each channel, as in MobileNets. In torch their backward pass is very slow on a CPU."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor

from poolbench.fast.convolutions import products, tiles
from poolbench.fast.convolutions.copying import clear, transpose
from poolbench.fast.convolutions.direct import Direct
from poolbench.fast.convolutions.tiles import Pair
from poolbench.fast.kernels.launching import launch
from poolbench.fast.kernels.maps import Index, Map
from poolbench.fast.kernels.pooling import covering_taps
from poolbench.fast.kernels.stage import Backward, Forward, Tensors

_LEAST_MULTIPLY_ADDS = 2**18


@dataclass(frozen=True)
class Depthwise(Direct):
    """Its filters are M×K×i×j×1, for a map of M·K channels. The rules' letters are those of `Direct`."""

    @property
    def groups(self) -> int:
        """The channels lie side by side, as one group does."""
        return 1

    def pays(self, images: int) -> bool:
        suits = self.filters[4] == 1 and self.shape[2] == self.output[2]
        return suits and images * self.multiply_adds >= _LEAST_MULTIPLY_ADDS

    @contextmanager
    def forward(self, weights: Tensors, chunk: int, like: Tensor) -> Iterator[Forward]:
        filters, room = self._transposed(weights[0])[0, :, :, 0], self._room_for_padding(like, chunk)

        def apply(x: Tensor, y: Tensor, kept: Tensors) -> None:
            windows = self._windows(self._padded(x, room))[:, :, :, 0]
            products.multiply("nhwkij,ijk->nhwk", windows, filters, y, weights[1] if self.has_bias else None)

        yield apply

    @contextmanager
    def backward(
        self, weights: Tensors, gradients: Tensors, chunk: int, like: Tensor, needs_dx: bool
    ) -> Iterator[Backward]:
        filters, room = self._transposed(weights[0])[:, :, :, 0], self._room_for_padding(like, chunk)
        totals = clear(self._room_for_filters(like))

        def apply(x: Tensor, dy: Tensor, dx: Tensor | None, kept: Tensors, sums: Tensors) -> None:
            total = totals[:, :, :, 0].expand(len(x), -1, -1, -1)
            products.multiply("nhwkij,nhwk->nijk", self._windows(self._padded(x, room))[:, :, :, 0], dy, total, total)
            for each in sums:
                tiles.add_up_rows(dy, each)
            if dx is not None:
                rows, columns = (-(-extent // self.stride) for extent in self.shape[:2])
                maps = dy, filters.expand(len(x), -1, -1, -1), dx
                launch(_input_gradient, (rows, columns), maps, self.stride, self.padding)

        yield apply
        transpose(self._by_trial(totals), gradients[0].flatten(2))


def _input_gradient(row: Index, column: Index, dy: Map, filters: Map, dx: Map, stride: int, padding: Pair) -> None:
    """A point is one stride × stride cell of the map."""
    for top, left in itertools.product(range(stride), repeat=2):
        dx[row * stride + top, column * stride + left] = sum(
            dy[row + down, column + across] * filters[i, j]
            for down, i in covering_taps(top + padding[0], filters.shape[0], stride)
            for across, j in covering_taps(left + padding[1], filters.shape[1], stride)
        )
