"""A convolution for all trials of a cohort, by torch's own operations."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from poolbench.fast.stacking.layers import Affine
from poolbench.fast.stacking.parameter_buffer import ParameterBuffer


class Conv(Affine):
    """A grouped convolution; or, on the images that all trials share, one dense convolution M times as wide."""

    def __init__(self, layers: Sequence[nn.Conv2d], buffer: ParameterBuffer, shared_input: bool) -> None:
        super().__init__(layers, buffer)
        layer = layers[0]
        self.taps, self.stride, self.padding, self.dilation = (
            layer.kernel_size,
            layer.stride,
            layer.padding,
            layer.dilation,
        )
        self.own_groups, self.groups = layer.groups, 1 if shared_input else len(layers) * layer.groups
        left, right, top, bottom = layer._reversed_padding_repeated_twice  # which also covers "same" and "valid"
        self.margins = (top, bottom), (left, right)
        self._may_be_dense = not shared_input and (layer.dilation, layer.groups) == ((1, 1), 1)

    def output(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """From H×W×C to H×W×C."""
        size = [(shape[axis] + sum(self.margins[axis]) - self._reach(axis)) // self.stride[axis] + 1 for axis in (0, 1)]
        return *size, self.weight.shape[0] * self.weight.shape[1]

    def read(self, size: tuple[int, ...]) -> tuple[int, ...]:
        """How far down and across the map is read for a result of this height and width."""
        ends = [(size[axis] - 1) * self.stride[axis] + self._reach(axis) - self.margins[axis][0] for axis in (0, 1)]
        return tuple(max(end, 1) for end in ends)

    def _reach(self, axis: int) -> int:
        return self.dilation[axis] * (self.taps[axis] - 1) + 1

    def forward(self, x: Tensor) -> Tensor:
        (top, _), (left, _) = self.margins
        if self._may_be_dense and self.output(x.shape[2:])[:2] == (1, 1) and top < self.taps[0] and left < self.taps[1]:
            # A filter with one position is a dense layer, without the taps that lie in the padding.
            weight = self.weight[..., top : top + x.shape[2], left : left + x.shape[3]].permute(0, 1, 3, 4, 2)
            maps = x[..., : weight.shape[2], : weight.shape[3]].unflatten(1, (self.trials, -1)).permute(1, 0, 3, 4, 2)
            return self.multiply(maps.flatten(2), weight.flatten(2)).transpose(0, 1).flatten(1)[..., None, None]
        # Flattened in the buffer's own layout, the filters stay in channels_last.
        weight = self.weight.permute(0, 1, 3, 4, 2).flatten(0, 1).permute(0, 3, 1, 2)
        x = x.contiguous(memory_format=torch.channels_last)
        return F.conv2d(x, weight, self.flat_bias(), self.stride, self.padding, self.dilation, self.groups)
