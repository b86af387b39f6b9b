"""Weighted means whose weights come from a small learned network."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from poolbench.operators.soft import softmax_mean
from poolbench.operators.torch_pooling import avg_pool
from poolbench.plugin import Geometry, Operator, at_least_float32


def _zero_conv(channels: int, groups: int) -> nn.Conv2d:
    """A 3×3 convolution that starts at zero, so that the operator starts as `avg`."""
    conv = nn.Conv2d(channels, channels, 3, padding=1, groups=groups, bias=False)
    nn.init.zeros_(conv.weight)
    return conv


def _convolve(conv: nn.Conv2d, x: Tensor) -> Tensor:
    """`conv(x)` in the precision of `x`, even where the module's weights are in half precision."""
    return F.conv2d(x, conv.weight.to(x.dtype), padding=1, groups=conv.groups)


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
        self.conv = _zero_conv(channels, groups=1)
        self.norm = nn.GroupNorm(channels, channels)  # InstanceNorm, without its copy to another memory layout

    def forward(self, x: Tensor) -> Tensor:
        wide, norm = at_least_float32(x), self.norm  # the weights reach e¹², which is beyond float16
        logits = F.group_norm(_convolve(self.conv, wide), norm.num_groups, norm.weight.to(wide), norm.bias.to(wide))
        weights = (12 * at_least_float32(logits).sigmoid()).exp()
        return (avg_pool(wide * weights, self.geometry) / avg_pool(weights, self.geometry)).to(x.dtype)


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
        self.conv = _zero_conv(channels, groups=channels)

    def forward(self, x: Tensor) -> Tensor:
        wide = at_least_float32(x)
        values_and_logits = torch.cat([wide, _convolve(self.conv, wide)])
        count = x.shape[0]  # `chunk` would fix the batch size of an exported model
        return self.geometry.reduce(values_and_logits, lambda both: softmax_mean(both[:count], both[count:])).to(
            x.dtype
        )
