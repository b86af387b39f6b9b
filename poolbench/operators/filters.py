"""Low-pass filtering, then subsampling."""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from poolbench.operators.rank_pool import Mix, RankPool
from poolbench.plugin import Geometry, InputError, Operator, at_least_float32


class Blur(Operator):
    """A binomial filter, then the stride."""

    name = "blur"
    citation = "Zhang 2019"
    own_shape = True

    taps: int | None = Field(default=None, ge=1, le=31)
    """The filter's length; by default 2 × stride − 1."""
    border: Literal["reflect", "zeros"] = "reflect"
    """What the filter sees beyond the map."""

    def build(self, channels: int, geometry: Geometry) -> nn.Module:
        if geometry.output_size:
            raise InputError("it needs a stride: give size, not output_size")
        return BlurPool(self.taps or 2 * geometry.stride - 1, geometry.stride, self.border)


class MaxBlur(Blur):
    """A stride-1 max, a binomial filter, then the stride."""

    name = "max-blur"

    def build(self, channels: int, geometry: Geometry) -> nn.Module:
        blur = super().build(channels, geometry)
        return nn.Sequential(RankPool(Geometry(geometry.size, 1, geometry.padding), Mix(max_share=1.0)), blur)


class BlurPool(nn.Module):
    """Each side shrinks to ⌈side / stride⌉."""

    def __init__(self, taps: int, stride: int, border: str) -> None:
        super().__init__()
        self.stride, self.border, self.before, self.after = stride, border, (taps - 1) // 2, taps // 2
        row = torch.tensor([math.comb(taps - 1, tap) / 2 ** (taps - 1) for tap in range(taps)])
        self.filter = nn.Buffer(row.outer(row), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if self.border == "zeros":
            x = F.pad(x, (self.before, self.after) * 2)
        elif min(x.shape[2:]) <= self.after:
            raise InputError(f"a map {min(x.shape[2:])} wide is too small to reflect: use fewer taps, or border: zeros")
        elif x.is_cpu:
            x = F.pad(x, (self.before, self.after) * 2, "reflect")
        else:
            x = reflected(x, self.before, self.after)
        return F.conv2d(x, self.filter.expand(x.shape[1], 1, -1, -1), stride=self.stride, groups=x.shape[1])


def reflected(x: Tensor, before: int, after: int) -> Tensor:
    """torch's own reflection padding has no deterministic backward on CUDA."""
    for dim in (2, 3):
        x = torch.cat([x.narrow(dim, 1, before).flip(dim), x, x.narrow(dim, -1 - after, after).flip(dim)], dim)
    return x


class Spectral(Operator):
    """Keeps the lowest frequencies of the 2-D Fourier transform; a constant map keeps its value."""

    name = "spectral"
    citation = "Rippel, Snoek and Adams 2015"

    def build(self, channels: int, geometry: Geometry) -> nn.Module:
        return SpectralPool(geometry)


class SpectralPool(nn.Module):
    """Transforming, cropping and transforming back is linear, and at these sizes fastest as two matrix products."""

    def __init__(self, geometry: Geometry) -> None:
        super().__init__()
        self.geometry = geometry

    def forward(self, x: Tensor) -> Tensor:
        wide = at_least_float32(x)
        down, across = (_resampler(extent, self.geometry.output(extent), x.device).to(wide) for extent in x.shape[2:])
        return (down @ wide @ across.T).to(x.dtype)


def _resampler(before: int, after: int, device: torch.device) -> Tensor:
    """after × before."""
    shorter = min(before, after)
    frequency = torch.arange(shorter // 2 + 1, dtype=torch.float64, device=device)
    # Every frequency stands for itself and its negative, but for 0 and the input's own Nyquist frequency.
    weight = 2 - ((frequency == 0) | (2 * frequency == before)).double()
    output, source = (
        torch.arange(count, device=device)[:, None] * frequency * (2 * math.pi / count) for count in (after, before)
    )
    return ((output.cos() * weight) @ source.cos().T + (output.sin() * weight) @ source.sin().T) / before
