"""Heads without weights. Each pools all positions of a map, or all patch tokens, to N×F×1×1."""

import torch
from torch import Tensor, nn

from poolbench.plugin import Geometry, Operator, at_least_float32


class Head(Operator):
    """An operator for the site before the classifier. It pools the whole map, whatever the geometry."""

    own_shape = True
    head_only = True


class ClassToken(Head):
    """A transformer's class token, unchanged."""

    name = "class-token"
    citation = "Dosovitskiy et al. 2021"
    takes_class_token = True

    def build(self, channels: int, geometry: Geometry) -> nn.Module:
        return nn.Identity()


class AvgMax(Head):
    """The mean and the maximum, concatenated."""

    name = "avg-max"
    citation = "Howard and Ruder 2018"

    def build(self, channels: int, geometry: Geometry) -> nn.Module:
        return AvgMaxPool()


class AvgMaxPool(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        values = at_least_float32(x).flatten(2)
        return torch.cat([values.mean(2), values.max(2).values], 1).to(x.dtype)[..., None, None]


class MeanStd(Head):
    """The mean and the standard deviation, concatenated."""

    name = "mean-std"
    citation = "Snyder et al. 2017"

    unbiased: bool = True
    """Divide by n − 1, as `torch.std_mean` does, and not by n. One value has a deviation of 0 either way."""

    def build(self, channels: int, geometry: Geometry) -> nn.Module:
        return MeanStdPool(self.unbiased)


class MeanStdPool(nn.Module):
    def __init__(self, unbiased: bool) -> None:
        super().__init__()
        self.unbiased = unbiased

    def forward(self, x: Tensor) -> Tensor:
        values = at_least_float32(x).flatten(2)
        mean, count = values.mean(2), values.shape[2]
        degrees_of_freedom = max(count - 1, 1) if self.unbiased else count
        # The gradient of a norm is 0 on a constant map, where that of a variance's square root is infinite.
        deviation = torch.linalg.vector_norm(values - mean[..., None], dim=2) / degrees_of_freedom**0.5
        return torch.cat([mean, deviation], 1).to(x.dtype)[..., None, None]
