"""Weighted means whose weights come from a small learned network."""

import torch
from torch import Tensor, nn

from poolbench.operators.rank_pool import mean_pool
from poolbench.operators.soft import softmax_mean
from poolbench.plugin import Geometry, Operator


def _silent_conv(channels: int, groups: int) -> nn.Conv2d:
    """A 3×3 convolution that starts at zero, so that the operator starts as `avg`."""
    conv = nn.Conv2d(channels, channels, 3, padding=1, groups=groups, bias=False)
    nn.init.zeros_(conv.weight)
    return conv


class Lip(Operator):
    """Local importance-based pooling: Σx·eᵍ/Σeᵍ, with g learned from the whole map."""

    name = "lip"
    citation = "Gao, Wang and Wu 2019"
    mixes_channels = True

    def build(self, channels: int, geometry: Geometry) -> nn.Module:
        return LipPool(channels, geometry)


class LipPool(nn.Module):
    def __init__(self, channels: int, geometry: Geometry) -> None:
        super().__init__()
        self.geometry = geometry
        self.conv = _silent_conv(channels, groups=1)
        self.norm = nn.GroupNorm(channels, channels)  # InstanceNorm, without its copy to another memory layout

    def forward(self, x: Tensor) -> Tensor:
        weights = (12 * self.norm(self.conv(x)).sigmoid()).exp()
        return mean_pool(x * weights, self.geometry) / mean_pool(weights, self.geometry)


class Universal(Operator):
    """A learned 3×3 filter for each channel gives logits, whose softmax in each window weights the values."""

    name = "universal"
    citation = "Hyun, Seong and Kim 2021"

    def build(self, channels: int, geometry: Geometry) -> nn.Module:
        return UniversalPool(channels, geometry)


class UniversalPool(nn.Module):
    def __init__(self, channels: int, geometry: Geometry) -> None:
        super().__init__()
        self.geometry = geometry
        self.conv = _silent_conv(channels, groups=channels)

    def forward(self, x: Tensor) -> Tensor:
        return self.geometry.reduce(torch.cat([x, self.conv(x)]), lambda both: softmax_mean(*both.chunk(2)))
