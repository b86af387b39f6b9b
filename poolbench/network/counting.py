"""Counts the work of one image's forward pass."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class Work(NamedTuple):
    values: int
    """In the outputs of all layers."""
    multiply_adds: int
    """In convolutions and dense layers."""


@torch.no_grad()
def count_work(model: nn.Module, images: Tensor) -> Work:
    values = multiply_adds = 0

    def add(layer: nn.Module, _: object, output: object) -> None:
        nonlocal values, multiply_adds
        if isinstance(output, Tensor) and not isinstance(layer, nn.Sequential | nn.Dropout):
            values += output.numel() // len(images)
            if isinstance(layer, nn.Conv2d | nn.Linear):
                multiply_adds += output.numel() // len(images) * layer.weight[0].numel()

    hooks = [layer.register_forward_hook(add) for layer in model.modules() if not any(layer.children())]
    try:
        model(images.clone())
    finally:
        for hook in hooks:
            hook.remove()
    return Work(values, multiply_adds)
