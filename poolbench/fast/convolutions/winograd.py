"""3×3 convolutions with a quarter of the multiplications, for wide networks on one CPU core.

torch's own CPU convolutions already run near the machine's matrix-product rate, so only less arithmetic can beat them.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from poolbench.fast.convolutions import products, tiles
from poolbench.fast.convolutions.copying import clear, transpose
from poolbench.fast.convolutions.stage import Convolution
from poolbench.fast.convolutions.tiles import TILE, Pair
from poolbench.fast.kernels.stage import Backward, Forward, Shape, Tensors

_TRANSFORMS = (tiles.transform(3), tiles.transform(3))
_PLANES, _SUM_PLANE = 36, 7
_CHUNK_VALUES = 2**18
_LEAST_CHUNK_TILES = 64
_LEAST_CHANNELS = 32
_LEAST_TILES = 32
_LEAST_SAVING = 2.3
"""Direct multiplications for each of ours. It is below 4 where tiles overhang the map."""
_GAP = 16
"""Unused values after each row and plane, so that their starts do not all compete for a few sets of the cache."""


class _Planes:
    """Room for maps or filters in the transformed domain. Its layout, and so each transform, suits any chunk."""

    def __init__(self, like: Tensor, images: int, grid: Pair, groups: int, channels: int) -> None:
        self._grid, self._groups, self._width = grid, groups, groups * channels
        row = self._width + _GAP * (self._width % 128 == 0)
        self.values = like.new_empty(_PLANES, images * math.prod(grid) + 1, row)

    def matrices(self, images: int) -> Tensor:
        """36 × groups × tiles × channels."""
        return torch.unflatten(self._rows(images), 2, (self._groups, -1)).movedim(2, 1)

    def by_image(self, images: int) -> Tensor:
        return torch.unflatten(self._rows(images), 1, (images, *self._grid)).movedim(0, 3)

    def _rows(self, images: int) -> Tensor:
        return self.values[:, : images * math.prod(self._grid), : self._width]


@dataclass(frozen=True)
class Winograd(Convolution):
    def pays(self, images: int) -> bool:
        """Small layers spend more on the transforms than they save."""
        trials, outputs, height, width, inputs = self.filters
        if (height, width, self.stride, self.groups) != (3, 3, 1, trials) or max(self.padding) > 1:
            return False
        count = math.prod(self._grid)
        saves = 9 * math.prod(self.size) >= _LEAST_SAVING * _PLANES * count
        return saves and images * count >= _LEAST_TILES and min(inputs, outputs) >= _LEAST_CHANNELS

    @property
    def _grid(self) -> Pair:
        return -(-self.size[0] // TILE), -(-self.size[1] // TILE)

    @property
    def chunk(self) -> int:
        count = max(_CHUNK_VALUES // (_PLANES * max(self.shape[2], self.output[2])), _LEAST_CHUNK_TILES)
        return -(-count // math.prod(self._grid))

    def sums(self) -> list[Shape]:
        return [(self._grid[0], self.output[2])] * self.has_bias

    def transformed(self, weight: Tensor) -> Tensor:
        """The filters as 36×M×C×K matrices."""
        trials, outputs, _, _, inputs = self.filters
        transposed = weight.new_empty(trials, 3, 3, inputs, outputs)
        transpose(weight.flatten(2), transposed.flatten(1, 3))
        return _spread_filters(transposed.permute(0, 3, 1, 2, 4))

    @contextmanager
    def forward(self, weights: Tensors, chunk: int, like: Tensor) -> Iterator[Forward]:
        filters, (inputs, outputs) = self.transformed(weights[0]), self._planes(like, chunk)

        def apply(x: Tensor, y: Tensor, kept: Tensors) -> None:
            tiles.spread(x, inputs.by_image(len(x)), _TRANSFORMS, "window", self.padding)
            products.multiply("pgtc,pgck->pgtk", inputs.matrices(len(x)), filters, outputs.matrices(len(x)))
            tiles.collect(outputs.by_image(len(x)), y, _TRANSFORMS, "block", weights[1:])

        yield apply

    @contextmanager
    def backward(
        self, weights: Tensors, gradients: Tensors, chunk: int, like: Tensor, needs_dx: bool
    ) -> Iterator[Backward]:
        filters, (inputs, outputs) = _spread_filters(weights[0]), self._planes(like, chunk)
        totals, filter_count = _filter_planes(weights[0]), self.filters[1]
        clear(totals.values)

        def apply(x: Tensor, dy: Tensor, dx: Tensor | None, kept: Tensors, sums: Tensors) -> None:
            images, total = len(x), totals.matrices(filter_count)
            tiles.spread(dy, outputs.by_image(images), _TRANSFORMS, "block")
            for each in sums:
                tiles.add_up_rows(outputs.by_image(images)[:, :, :, _SUM_PLANE], each)
            tiles.spread(x, inputs.by_image(images), _TRANSFORMS, "window", self.padding)
            products.multiply("pgtk,pgtc->pgkc", outputs.matrices(images), inputs.matrices(images), total, total)
            if dx is not None:
                products.multiply("pgtk,pgkc->pgtc", outputs.matrices(images), filters, inputs.matrices(images))
                tiles.overlap(inputs.by_image(images), dx, _TRANSFORMS, self.padding)

        yield apply
        for planes, gradient in zip(totals.by_image(filter_count).chunk(self.groups, 4), gradients[0], strict=True):
            tiles.collect(planes, gradient, _TRANSFORMS, "filter")

    def _planes(self, like: Tensor, chunk: int) -> list[_Planes]:
        return [_Planes(like, chunk, self._grid, self.groups, self.filters[axis]) for axis in (4, 1)]


def _filter_planes(weight: Tensor) -> _Planes:
    return _Planes(weight, weight.shape[1], (1, 1), len(weight), weight.shape[4])


def _spread_filters(weight: Tensor) -> Tensor:
    """M×A×3×3×B filters as 36×M×A×B matrices."""
    planes, count = _filter_planes(weight), weight.shape[1]
    for filters, own in zip(weight, planes.by_image(count).chunk(len(weight), 4), strict=True):
        tiles.spread(filters, own, _TRANSFORMS, "filter")
    return planes.matrices(count)
