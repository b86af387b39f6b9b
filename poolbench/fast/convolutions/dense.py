"""Each trial's dense layer, in one call."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from poolbench.fast.convolutions import products

_LEAST_IMAGES = 16
_LEAST_MULTIPLY_ADDS = 2**20


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, weight: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(weight, x)
        y = x.new_empty(*weight.shape[:2], x.shape[2])
        return products.matmul(weight, x, y if bias is None else y.copy_(bias), add=bias is not None)

    @staticmethod
    @once_differentiable
    def backward(context: Any, dy: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        (weight, x), (_, wants_x, wants_bias) = context.saved_tensors, context.needs_input_grad
        dx = products.matmul(weight.mT, dy, x.new_empty(x.shape)) if wants_x else None
        grad = products.matmul(dy, x.mT, x.new_empty(weight.shape))
        return grad, dx, dy.sum(2, keepdim=True) if wants_bias else None


def pays(x: Tensor, weight: Tensor) -> bool:
    images = x.shape[1]
    is_large = images >= _LEAST_IMAGES and images * weight.numel() >= _LEAST_MULTIPLY_ADDS
    return is_large and torch.is_grad_enabled() and products.serves(x, weight)


def multiply(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """M×N×F vectors, M×G×F weights and M×G biases give M×N×G."""
    y: Tensor = _Product.apply(weight, x.mT, None if bias is None else bias[..., None])
    return y.mT
