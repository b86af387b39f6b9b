"""Operators that are random in training. None is random in evaluation."""

import math

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from poolbench.plugin import Geometry, InputError, Operator, WindowOperator


class Stochastic(WindowOperator):
    """Draws a value in proportion to its size; evaluation gives the expected value."""

    name = "stochastic"
    citation = "Zeiler and Fergus 2013"

    def reduce(self, window: Tensor) -> Tensor:
        odds = _odds(window)
        return (odds * window).sum(-1) / odds.sum(-1)

    def sample(self, window: Tensor) -> Tensor:
        ends = _odds(window.detach()).float().cumsum(-1)
        draw = torch.rand(*window.shape[:-1], 1, device=window.device) * ends[..., -1:]
        return window.gather(-1, (ends[..., :-1] <= draw).sum(-1, keepdim=True)).squeeze(-1)


def _odds(window: Tensor) -> Tensor:
    """A negative value is never drawn, unless none is positive: then all are equally likely."""
    positive = window.relu()
    largest = positive.detach().amax(-1, keepdim=True)
    none = 1 - largest.sign()
    return positive / (largest + none) + none


class S3Pool(Operator):
    """A stride-1 max, then random rows and columns from each strip; evaluation averages."""

    name = "s3pool"
    citation = "Zhai et al. 2017"

    strip: int = Field(default=2, ge=1)
    """Rows kept from each strip, which is `strip` × stride rows tall."""

    def build(self, channels: int, geometry: Geometry) -> nn.Module:
        if geometry.output_size:
            raise InputError("it needs a window and a stride: give size, not output_size")
        return StripPool(self.strip, geometry)


class StripPool(nn.Module):
    def __init__(self, strip: int, geometry: Geometry) -> None:
        super().__init__()
        self.strip, self.geometry = strip, geometry

    def forward(self, x: Tensor) -> Tensor:
        size, stride, padding = self.geometry.size, self.geometry.stride, self.geometry.padding
        counts = [self.geometry.output(extent) for extent in x.shape[2:]]
        for dim, count in enumerate(counts, 2):  # under a max, repeating the edge is the same as no padding
            x = _take(
                x, dim, (torch.arange(count * stride + size - 1, device=x.device) - padding).clamp(0, x.shape[dim] - 1)
            )
        x = F.max_pool2d(x, size, stride=1)
        if not self.training:
            return F.avg_pool2d(x, stride)
        for dim, count in enumerate(counts, 2):
            rows, kept = (torch.arange(length, device=x.device) for length in (count * stride, count))
            shuffled = (rows // (self.strip * stride) + torch.rand(len(rows), device=x.device) / 2).argsort()
            x = _take(x, dim, shuffled[kept // self.strip * self.strip * stride + kept % self.strip].sort().values)
        return x


class FractionalMax(Operator):
    """Max pooling that shrinks by a ratio, at random window positions; evaluation fixes them."""

    name = "fractional-max"
    citation = "Graham 2014"
    own_shape = True

    ratio: float = Field(default=math.sqrt(2), gt=1)
    """Each side shrinks by this, unless `output_size` is given."""

    def build(self, channels: int, geometry: Geometry) -> nn.Module:
        return FractionalPool(self.ratio, geometry)


class FractionalPool(nn.Module):
    def __init__(self, ratio: float, geometry: Geometry) -> None:
        super().__init__()
        self.ratio, self.geometry = ratio, geometry

    def forward(self, x: Tensor) -> Tensor:
        extents = x.shape[2:]
        x = F.max_pool2d(x, [min(self.geometry.side(extent), extent) for extent in extents], stride=1)
        for dim, extent in enumerate(extents, 2):
            last = x.shape[dim] - 1
            count = self.geometry.output_size or min(max(int(extent / self.ratio), 1), last + 1)
            step, index = last / max(count - 1, 1), torch.arange(count, device=x.device)
            offset = torch.rand(1, device=x.device) if self.training else torch.full([1], 0.5, device=x.device)
            starts = ((index + offset) * step).long() - (offset * step).long()
            x = _take(x, dim, torch.where(index == count - 1, last, starts))
        return x


def _take(x: Tensor, dim: int, index: Tensor) -> Tensor:
    """`index_select`, copying whole runs of channels where those lie together."""
    if x.stride(1) == 1:
        return x.permute(0, 2, 3, 1).index_select(dim - 1, index).permute(0, 3, 1, 2)
    return x.index_select(dim, index)
