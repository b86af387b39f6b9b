"""A convolution for all trials of a cohort, by the fastest way that suits its shapes."""

import itertools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from poolbench.fast.convolutions import narrow, products, winograd
from poolbench.fast.stacking.layers import Affine, join, split
from poolbench.fast.stacking.parameter_buffer import ParameterBuffer
from poolbench.plugin import Geometry

_PADDINGS: dict[object, int] = {(0, 0): 0, "valid": 0, (1, 1): 1, "same": 1}
_LEAST_IMAGES = 4
"""Fewer, as in a check of the network, do not repay building a convolution's kernels."""
_LEAST_CHANNELS = 128
"""For a map of 2×2 positions to be four matrix products."""
_Reach = tuple[slice, slice]
"""What a filter covers of one axis of the map, and with which of its taps."""


class Conv(Affine):
    """A grouped convolution; or, on the images that all trials share, one dense convolution M times as wide."""

    def __init__(self, layers: Sequence[nn.Conv2d], buffer: ParameterBuffer, shared_input: bool, own: bool) -> None:
        super().__init__(layers, buffer, own)
        layer = layers[0]
        self.stride, self.padding, self.dilation = layer.stride, layer.padding, layer.dilation
        self.groups = 1 if shared_input else len(layers) * layer.groups
        is_simple = (layer.dilation, layer.groups) == ((1, 1), 1)
        padding = layer.padding if is_simple and isinstance(layer.padding, tuple) else ()
        # Each algorithm's padding is empty or None where that algorithm does not apply.
        self.dense_padding = () if shared_input else padding
        self.narrow_padding = padding if own and layer.stride[0] == layer.stride[1] else ()
        is_tiled = own and is_simple and not shared_input and (layer.stride, layer.kernel_size) == ((1, 1), (3, 3))
        self.tiled_padding = _PADDINGS.get(layer.padding) if is_tiled else None

    def forward(self, x: Tensor, windows: tuple[int, int, int] | None = None) -> Tensor:
        """If only pooling windows of this size, stride and padding read the result, it may end where they do."""
        weight = self.weight.permute(0, 1, 3, 4, 2)
        if reaches := self._few_positions(x):
            return self._by_position(x, weight, *reaches)
        x, padding = x.contiguous(memory_format=torch.channels_last), self.tiled_padding
        repays = len(x) >= _LEAST_IMAGES
        if repays and padding is not None and winograd.pays(x, weight, size := _read_size(x, padding, windows)):
            self.has_used_own = True
            biases = [None] * self.trials if self.bias is None else self.bias.unbind()
            trials = zip(split(x, [weight.shape[-1]] * self.trials), weight.unbind(), biases, strict=True)
            return join([winograd.convolve(*trial, padding, size) for trial in trials])
        weight = weight.flatten(0, 1).permute(0, 3, 1, 2)
        if repays and self.narrow_padding and narrow.pays(x, weight, self.stride[0]):
            self.has_used_own = True
            return narrow.convolve(x, weight, self.flat_bias(), self.stride[0], self.narrow_padding, self.groups)
        return F.conv2d(x, weight, self.flat_bias(), self.stride, self.padding, self.dilation, self.groups)

    def _few_positions(self, x: Tensor) -> list[list[_Reach]]:
        """The filter's positions down and across, if each is worth a matrix product of its own."""
        axes = zip(x.shape[2:], self.weight.shape[3:], self.dense_padding, self.stride, strict=False)
        # On a 2×2 map, five of a 3×3 filter's nine taps lie in the padding.
        wide = self.weight.shape[2] >= _LEAST_CHANNELS and any(self.dense_padding)
        wide = wide and self.may_use_own and products.serves(x, self.weight)
        reaches = [_reaches(2 if wide else 1, *axis) for axis in axes]
        return reaches if all(reaches) else []

    def _by_position(self, x: Tensor, weight: Tensor, down: list[_Reach], across: list[_Reach]) -> Tensor:
        maps, results = x.unflatten(1, (self.trials, -1)).permute(1, 0, 3, 4, 2), []
        for (rows, tap_rows), (columns, tap_columns) in itertools.product(down, across):
            vectors, taps = maps[:, :, rows, columns].flatten(2), weight[:, :, tap_rows, tap_columns].flatten(2)
            results.append(self.multiply(vectors, taps).transpose(0, 1).flatten(1))
        if len(results) == 1:
            return results[0][..., None, None]
        return torch.stack(results, 1).view(len(x), len(down), len(across), -1).permute(0, 3, 1, 2)


def _reaches(most: int, extent: int, size: int, padding: int, stride: int) -> list[_Reach]:
    """Empty if the filter takes more than `most` positions, or ever lies wholly in the padding."""
    starts = range(-padding, extent + padding - size + 1, stride)
    if len(starts) > most or padding >= size:
        return []
    return [(slice(max(at, 0), at + size), slice(max(-at, 0), extent - at)) for at in starts]


def _read_size(x: Tensor, padding: int, windows: tuple[int, int, int] | None) -> list[int]:
    """The height and width of the part of a 3×3 convolution's result that is read."""
    extents = [extent + 2 * padding - 2 for extent in x.shape[2:]]
    return [Geometry(*windows).bounds(extent)[-1][1] for extent in extents] if windows else extents
