"""Dense layers, and convolutions whose result has so few positions that each is a dense layer of its own.

The weights are the largest tensor here, so they are read where they lie. In the products' rules there are n images and
g trials, with c channels in and k out.
"""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from poolbench.fast.convolutions import products, tiles
from poolbench.fast.convolutions.copying import clear, transpose
from poolbench.fast.convolutions.stage import Convolution
from poolbench.fast.convolutions.tiles import Pair
from poolbench.fast.kernels.stage import Backward, Forward, Tensors

_LEAST_IMAGES = 8
_LEAST_MULTIPLY_ADDS = 2**16
_LEAST_CHANNELS = 64
"""For a result of more than one position."""
_MOST_POSITIONS = 4
_MOST_IMAGES = 256
_BLOCK_OUTPUTS, _BLOCK_INPUTS = 128, 512
"""Weights are taken a block at a time, which stays in the cache while all images meet it."""


class _Block(NamedTuple):
    """One product: some weights of one tap, between a position of the input and one of the result."""

    source: Pair
    tap: Pair
    target: Pair
    inputs: tuple[int, int]
    outputs: tuple[int, int]

    def of_input(self, x: Tensor) -> Tensor:
        """From n×H×W×g×c to n×g×c."""
        return x[:, self.source[0], self.source[1], :, slice(*self.inputs)]

    def of_output(self, y: Tensor) -> Tensor:
        return y[:, self.target[0], self.target[1], :, slice(*self.outputs)]

    def of_weight(self, weight: Tensor) -> Tensor:
        """From g×k×i×j×c to g×k×c."""
        return weight[:, slice(*self.outputs), self.tap[0], self.tap[1], slice(*self.inputs)]


@dataclass(frozen=True)
class Dense(Convolution):
    """It leaves out the taps that lie in the padding: on a 2×2 map, five of a 3×3 filter's nine."""

    def pays(self, images: int) -> bool:
        positions, is_wide = math.prod(self.size), self.filters[4] >= _LEAST_CHANNELS
        suits = self.groups == self.filters[0] and (positions == 1 or (positions <= _MOST_POSITIONS and is_wide))
        return suits and images >= _LEAST_IMAGES and images * self.multiply_adds >= _LEAST_MULTIPLY_ADDS

    @property
    def chunk(self) -> int:
        return _MOST_IMAGES

    @contextmanager
    def forward(self, weights: Tensors, chunk: int, like: Tensor) -> Iterator[Forward]:
        """The images fill the vector registers, so the maps are transposed."""
        rooms = [like.new_empty(math.prod(shape) * chunk) for shape in (self.shape, self.output)]

        def apply(x: Tensor, y: Tensor, kept: Tensors) -> None:
            source, target = (
                room[: each.numel()].view(*each.shape[1:], -1) for room, each in zip(rooms, (x, y), strict=True)
            )
            transpose(x.view(1, len(x), -1), source.view(1, -1, len(x)))
            inputs, outputs = (self._by_group(each.movedim(3, 0)) for each in (source, clear(target)))
            for block in self._blocks():
                total = block.of_output(outputs).movedim(0, 2)
                products.multiply("gkc,ngc->gkn", block.of_weight(weights[0]), block.of_input(inputs), total, total)
            transpose(target.flatten(0, 1), y.flatten(1, 2).transpose(0, 1), *weights[1:])

        yield apply

    @contextmanager
    def backward(
        self, weights: Tensors, gradients: Tensors, chunk: int, like: Tensor, needs_dx: bool
    ) -> Iterator[Backward]:
        blocks, is_one_chunk = self._blocks(), chunk >= len(like)
        # A block of the gradient that only one product reaches is simply written.
        reached = {(block.tap, block.inputs, block.outputs) for block in blocks}
        adds = len(reached) < len(blocks) or not is_one_chunk
        for tap in itertools.product(*map(range, self.filters[2:4])):
            if adds or all(tap != block.tap for block in blocks):
                for gradient in gradients[0]:
                    clear(gradient[:, tap[0], tap[1]])

        def apply(x: Tensor, dy: Tensor, dx: Tensor | None, kept: Tensors, sums: Tensors) -> None:
            for each in sums:
                tiles.add_up_rows(dy, each)
            if dx is not None:
                clear(dx.flatten(1))
            for block in blocks:
                outputs, gradient = block.of_output(self._by_group(dy)), block.of_weight(gradients[0])
                inputs = block.of_input(self._by_group(x))
                products.multiply("ngk,ngc->gkc", outputs, inputs, gradient, gradient if adds else None)
                if dx is not None:
                    total = block.of_input(self._by_group(dx)).transpose(0, 1)
                    products.multiply("ngk,gkc->gnc", outputs, block.of_weight(weights[0]), total, total)

        yield apply

    def _blocks(self) -> list[_Block]:
        down, across = (
            [
                (source, tap, target)
                for tap, target in itertools.product(range(self.filters[2 + axis]), range(self.size[axis]))
                if 0 <= (source := target * self.stride + tap - self.padding[axis]) < self.shape[axis]
            ]
            for axis in range(2)
        )
        channels = _ranges(self.filters[4], _BLOCK_INPUTS), _ranges(self.filters[1], _BLOCK_OUTPUTS)
        return [
            _Block((row[0], column[0]), (row[1], column[1]), (row[2], column[2]), inputs, outputs)
            for row, column, inputs, outputs in itertools.product(down, across, *channels)
        ]


def _ranges(count: int, most: int) -> list[tuple[int, int]]:
    return [(start, min(start + most, count)) for start in range(0, count, most)]
