"""BatchNorm in training, for large channels_last maps on a CPU.

In that layout torch adds up a channel's values one by one in float32, which loses three digits over a batch of large
images. Here each column of the map is added up by itself, at the same cost, and the columns are then combined.
"""

from typing import Any

import torch
from torch import Tensor

_LEAST_VALUES = 4096
"""In one channel of the batch. Below this, torch's own sums are precise enough."""


def is_needed(x: Tensor) -> bool:
    is_large = x.dim() == 4 and x.numel() // x.shape[1] >= _LEAST_VALUES and len(x) * x.shape[2] > 1
    return is_large and x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling()


def batch_norm(
    x: Tensor, running: tuple[Tensor, Tensor], weight: Tensor, bias: Tensor | None, momentum: float, eps: float
) -> Tensor:
    """As `F.batch_norm` in training. `running` holds the running mean and variance, which are updated."""
    images, channels, height, width = x.shape
    columns = x.detach().permute(0, 2, 3, 1).reshape(images * height, width * channels)
    means, variances = (each.view(width, channels) for each in torch.batch_norm_update_stats(columns, None, None, 0))
    mean, count = means.mean(0), images * height * width
    variance = (variances + (means - mean).square()).mean(0)
    update(running, mean, variance, count, momentum)
    y: Tensor = _Normalise.apply(x, weight, bias, mean, variance, eps)
    return y


def update(running: tuple[Tensor, Tensor], mean: Tensor, variance: Tensor, count: int, momentum: float) -> None:
    """Move the running mean and variance toward those of a batch with `count` values in each channel."""
    running[0].lerp_(mean, momentum)
    running[1].lerp_(variance * (count / (count - 1)), momentum)


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, mean: Tensor, variance: Tensor, eps: float
    ) -> Tensor:
        context.save_for_backward(x, weight, mean, (variance + eps).rsqrt())
        context.eps = eps
        return torch.native_batch_norm(x, weight, bias, mean, variance, False, 0, eps)[0]

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse_deviation = context.saved_tensors
        wanted = list(context.needs_input_grad[:3])
        gradients = torch.ops.aten.native_batch_norm_backward(
            dy, x, weight, None, None, mean, inverse_deviation, True, context.eps, wanted
        )
        return *gradients, None, None, None
