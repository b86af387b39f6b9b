"""Convolutions whose input has few channels in each group, for one CPU core.

The output's channels fill the vector registers. For the input's gradient, the filter's columns join the input's
channels: one tall convolution gives each column's part, and a kernel adds the parts up.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from poolbench.fast.convolutions import products
from poolbench.fast.kernels.launching import launch
from poolbench.fast.kernels.maps import Index, Map

_MOST_CHANNELS = 8
_LEAST_MULTIPLY_ADDS = 2**22


def _add_columns(row: Index, column: Index, parts: Map, dx: Map) -> None:
    groups, columns = parts.shape[2:4]
    for group in range(groups):
        dx[row, column, group] = sum(parts[row, column - shift, group, shift] for shift in range(columns))


def _grouped(x: Tensor, groups: int) -> Tensor:
    """A channels_last map as N×G×H×W×C."""
    return x.view(len(x), groups, -1, *x.shape[2:]).permute(0, 1, 3, 4, 2)


def _windows(x: Tensor, groups: int, height: int, width: int, stride: int = 1) -> Tensor:
    return _grouped(x, groups).unfold(2, height, stride).unfold(3, width, stride).movedim(4, 6)


class _Convolution(torch.autograd.Function):
    """In the rules: n images, g groups, h×w positions, i×j taps, c channels in and k out."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
        (groups, channels, _, height, width), filters = weight.shape, weight.permute(0, 3, 4, 2, 1).contiguous()
        windows = _windows(x, groups, height, width, stride)
        shape = len(x), groups * channels, *windows.shape[2:4]
        y = torch.empty(shape, dtype=x.dtype, memory_format=torch.channels_last)
        start = None if bias is None else bias.view(groups, 1, 1, channels)
        products.multiply("nghwijc,gijck->nghwk", windows, filters, _grouped(y, groups), start)
        context.save_for_backward(windows, weight)
        return y

    @staticmethod
    @once_differentiable
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, Tensor, Tensor | None, None]:
        (windows, weight), dy = context.saved_tensors, dy.contiguous(memory_format=torch.channels_last)
        grad = dy.new_zeros(len(weight), *windows.shape[4:], weight.shape[1])
        total = grad.expand(len(dy), *grad.shape)  # image by image, so that each stays in the cache
        products.multiply("nghwijc,nghwk->ngijck", windows, _grouped(dy, len(weight)), total, total)
        dx = _input_gradient(dy, weight) if context.needs_input_grad[0] else None
        shift = dy.sum((0, 2, 3)) if context.needs_input_grad[2] else None
        return dx, grad.permute(0, 4, 3, 1, 2), shift, None


def _input_gradient(dy: Tensor, weight: Tensor) -> Tensor:
    groups, _, channels, height, width = weight.shape
    padded = F.pad(dy.permute(0, 2, 3, 1), (0, 0, 0, 0, height - 1, height - 1)).contiguous().permute(0, 3, 1, 2)
    windows = _windows(padded, groups, height, 1).squeeze(5)
    images, _, rows, columns = windows.shape[:4]
    tall = weight.permute(0, 3, 1, 4, 2).flip(1).contiguous().flatten(3)
    parts = dy.new_empty(images, rows, columns, groups, width, channels)
    products.multiply("nghwik,gikc->nghwc", windows, tall, parts.flatten(4).movedim(3, 1))
    dx = dy.new_empty(images, rows, columns + width - 1, groups, channels)
    launch(_add_columns, (rows, dx.shape[2]), (parts, dx))
    return dx.flatten(3).permute(0, 3, 1, 2)


def pays(x: Tensor, weight: Tensor, stride: int) -> bool:
    if weight.shape[1] > _MOST_CHANNELS or (x.requires_grad and stride > 1) or not products.serves(x, weight):
        return False
    return x.numel() // x.shape[1] // stride**2 * weight.numel() >= _LEAST_MULTIPLY_ADDS


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: int, padding: tuple[int, ...], groups: int
) -> Tensor:
    """As `F.conv2d`. With a stride, `x` can have no gradient."""
    x = F.pad(x, (padding[1], padding[1], padding[0], padding[0])) if any(padding) else x
    x = x.contiguous(memory_format=torch.channels_last)
    y: Tensor = _Convolution.apply(x, weight.unflatten(0, (groups, -1)), bias, stride)
    return y
