"""Each operator as a paper's reader would write it in PyTorch, for `alone.py`."""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Formulas(nn.Module):
    """One method for each operator, at its default parameters."""

    def __init__(self, channels: int, size: int, stride: int) -> None:
        super().__init__()
        self.size, self.stride, self.k = size, stride, math.ceil(3 * size**2 / 8)
        self.peak, self.mean = (partial(pool, kernel_size=size, stride=stride) for pool in (F.max_pool2d, F.avg_pool2d))
        self.power, self.beta = nn.Parameter(torch.tensor(3.0)), nn.Parameter(torch.tensor(0.5))
        self.mask, self.logs = nn.Parameter(torch.zeros(size**2)), nn.Parameter(torch.zeros(2, channels, 1, 1, 1))
        self.dense, self.depthwise = (nn.Conv2d(channels, channels, 3, 1, 1, 1, g, False) for g in (1, channels))
        self.norm = nn.InstanceNorm2d(channels, affine=True)
        for conv in (self.dense, self.depthwise):
            nn.init.zeros_(conv.weight)

    def named(self, name: str) -> Callable[[Tensor], Tensor] | None:
        return getattr(self, name.replace("-", "_"), None)

    def windows(self, x: Tensor) -> Tensor:
        return x.unfold(2, self.size, self.stride).unfold(3, self.size, self.stride).flatten(-2)

    def avg(self, x: Tensor) -> Tensor:
        return self.mean(x)

    def max(self, x: Tensor) -> Tensor:
        return self.peak(x)

    def min(self, x: Tensor) -> Tensor:
        return -self.peak(-x)

    def alpha(self, x: Tensor) -> Tensor:
        return 0.5 * self.peak(x) + 0.5 * self.mean(x)

    def avg_topk(self, x: Tensor) -> Tensor:
        return self.windows(x).topk(self.k).values.mean(-1)

    def t_max_avg(self, x: Tensor) -> Tensor:
        top = self.windows(x).topk(self.k).values
        return torch.where(top[..., 0] >= 0.7, top[..., 0], top.mean(-1))

    def median(self, x: Tensor) -> Tensor:
        return self.windows(x).median(-1).values

    def rank_weighted(self, x: Tensor) -> Tensor:
        weights = 0.5 ** torch.arange(1, self.size**2 + 1, device=x.device)
        return (self.windows(x).sort(descending=True).values * weights).sum(-1)

    def lp(self, x: Tensor) -> Tensor:
        return self.mean(x.square()).sqrt()

    def gem(self, x: Tensor) -> Tensor:
        return self.mean(x.clamp(min=1e-6).pow(self.power)).pow(1 / self.power)

    def softpool(self, x: Tensor) -> Tensor:
        weights = x.exp()
        return self.mean(x * weights) / self.mean(weights)

    def adapool(self, x: Tensor) -> Tensor:
        window = self.windows(x)
        mean = window.mean(-1, keepdim=True)
        likeness = 2 * (window * mean).abs() / (window.square() + mean.square())
        return torch.lerp(self.softpool(x), (likeness.softmax(-1) * window).sum(-1), self.beta)

    def detail_preserving(self, x: Tensor) -> Tensor:
        window, (alpha, power) = self.windows(x), self.logs.exp()
        detail = (window - window.mean(-1, keepdim=True)).square() + 0.001
        weights: Tensor = alpha + (detail / detail.mean(-1, keepdim=True)).pow(power / 2)
        return (weights * window).sum(-1) / weights.sum(-1)

    def gated(self, x: Tensor) -> Tensor:
        return torch.lerp(self.mean(x), self.peak(x), (self.windows(x) @ self.mask).sigmoid())

    def lip(self, x: Tensor) -> Tensor:
        weights: Tensor = (12 * self.norm(self.dense(x)).sigmoid()).exp()
        return self.mean(x * weights) / self.mean(weights)

    def universal(self, x: Tensor) -> Tensor:
        return (self.windows(self.depthwise(x)).softmax(-1) * self.windows(x)).sum(-1)

    def blur(self, x: Tensor) -> Tensor:
        row = x.new_tensor([0.25, 0.5, 0.25])
        kernel = row.outer(row).expand(x.shape[1], 1, 3, 3)
        return F.conv2d(F.pad(x, (1, 1, 1, 1), "reflect"), kernel, stride=self.stride, groups=x.shape[1])

    def max_blur(self, x: Tensor) -> Tensor:
        return self.blur(F.max_pool2d(x, self.size, 1))

    def spectral(self, x: Tensor) -> Tensor:
        height, width = ((extent - self.size) // self.stride + 1 for extent in x.shape[2:])
        spectrum = torch.fft.rfft2(x, norm="forward").roll(height // 2, 2)[:, :, :height, : width // 2 + 1]
        pooled: Tensor = torch.fft.irfft2(spectrum.roll(-(height // 2), 2), (height, width), norm="forward")
        return pooled

    def stochastic(self, x: Tensor) -> Tensor:
        window = self.windows(x)
        drawn = torch.multinomial(window.detach().relu().flatten(0, 3) + 1e-12, 1)
        return window.gather(-1, drawn.view(*window.shape[:4], 1)).squeeze(-1)

    def s3pool(self, x: Tensor) -> Tensor:
        x = F.max_pool2d(F.pad(x, (0, self.size - 1) * 2, "replicate"), self.size, 1)
        for dim in (2, 3):
            strips = torch.rand(x.shape[dim] // (2 * self.stride), 2 * self.stride).argsort()[:, :2].sort().values
            x = x.index_select(dim, (strips + 2 * self.stride * torch.arange(len(strips))[:, None]).flatten())
        return x

    def fractional_max(self, x: Tensor) -> Tensor:
        sides = [1 if extent == self.size else int(extent / math.sqrt(2)) for extent in x.shape[2:]]
        pooled: Tensor = F.fractional_max_pool2d(x, self.size, sides)
        return pooled

    def spp(self, x: Tensor) -> Tensor:
        return torch.cat([F.adaptive_max_pool2d(x, n).flatten(1) for n in (1, 2, 4)], 1)[..., None, None]
