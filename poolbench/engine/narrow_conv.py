"""Convolutions whose input has few channels in each group, for a CPU.

The input's gradient puts those channels in a vector register, most of which stays empty. Here the filter's columns
join them: one tall convolution gives each column's part, and a kernel adds the parts up.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from poolbench.kernels.launching import launch, serves
from poolbench.kernels.maps import Index, Map

_MOST_CHANNELS = 8
_LEAST_MULTIPLY_ADDS = 2**23


def _add_columns(row: Index, column: Index, parts: Map, dx: Map) -> None:
    groups, columns = parts.shape[2:4]
    for group in range(groups):
        dx[row, column, group] = sum(parts[row, column - shift, group, shift] for shift in range(columns))


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
        context.save_for_backward(x, weight)
        return F.conv2d(x, weight, bias, groups=groups)

    @staticmethod
    @once_differentiable
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        (x, weight), dy = context.saved_tensors, dy.contiguous(memory_format=torch.channels_last)
        (_, channels, height, width), groups = weight.shape, x.shape[1] // weight.shape[1]
        tall = weight.unflatten(0, (groups, -1)).permute(0, 4, 2, 3, 1).flip(3).flatten(0, 2).contiguous()
        # With any other stride on the axis of length 1, torch's grouped convolution misreads the filter.
        tall = tall.view(len(tall), height, 1, -1).permute(0, 3, 1, 2)
        parts = F.conv2d(dy, tall, padding=(height - 1, 0), groups=groups).permute(0, 2, 3, 1).contiguous()
        dx = x.new_empty(len(x), *x.shape[2:], groups, channels)
        launch(_add_columns, (x.shape[2], x.shape[3]), (parts.unflatten(3, (groups, width, channels)), dx))
        wanted = [False, True, False]
        slope = torch.ops.aten.convolution_backward(dy, x, weight, None, [1], [0], [1], False, [0], groups, wanted)[1]
        shift = dy.sum((0, 2, 3)) if context.needs_input_grad[2] else None
        return dx.flatten(3).permute(0, 3, 1, 2), slope, shift, None


def pays(x: Tensor, weight: Tensor) -> bool:
    if not (x.requires_grad and x.is_cpu and x.dtype == weight.dtype and serves(x)) or torch.is_autocast_enabled("cpu"):
        return False
    multiply_adds = x.numel() // x.shape[1] * weight.numel()
    return weight.shape[1] <= _MOST_CHANNELS and weight.shape[3] > 2 and multiply_adds >= _LEAST_MULTIPLY_ADDS


def convolve(x: Tensor, weight: Tensor, bias: Tensor | None, groups: int) -> Tensor:
    """As `F.conv2d` with no padding, stride or dilation."""
    y: Tensor = _Convolution.apply(x, weight, bias, groups)
    return y
