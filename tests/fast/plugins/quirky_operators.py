"""Operators that do what a kernel would lose or get wrong. They keep no state outside themselves."""

import random
from functools import cache

import torch
import torch.nn.functional as F
from torch import nn

from poolbench.plugin import Operator, WindowOperator, hookimpl


class Straight(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.sign()

    @staticmethod
    def backward(context, gradient):
        return gradient


def clipped(window):
    mean = window.mean(-1)
    if mean.requires_grad:
        mean.register_hook(lambda gradient: gradient.clamp(-1e-5, 1e-5))
    return mean


def fixed_weights(window):
    with torch.no_grad():
        weights = window.softmax(-1)
    return (weights * window).sum(-1)


@cache
def ramp(length, dtype):
    return torch.linspace(0, 1, length, dtype=dtype)


LEFT_TO_TORCH = {
    "hook": clipped,
    "no-grad": fixed_weights,
    "own-backward": lambda w: Straight.apply(w).mean(-1) + w.amax(-1),
    "in-single-precision": lambda w: w.float().mean(-1).to(w.dtype),
    "rarely-random": lambda w: w.amax(-1) if random.random() < 0.1 else w.mean(-1),
    "reads-on-host": lambda w: w.mean(-1) if w.max() < 3 else w.amax(-1),
    "across-images": lambda w: (w - w.mean(0)).amax(-1),
}
SERVED = {
    "cached-constant": lambda w: (w * ramp(w.shape[-1], w.dtype)).sum(-1),
    "softplus-weights": lambda w: (F.softplus(40 * w - 30) * w).sum(-1) / F.softplus(40 * w - 30).sum(-1),
    "by-grad-mode": lambda w: w.amax(-1) if torch.is_grad_enabled() else w.mean(-1),
    "by-need-for-gradient": lambda w: w.amax(-1) if w.requires_grad else w.mean(-1),
}
REDUCTIONS = LEFT_TO_TORCH | SERVED


class Reduction(WindowOperator):
    name = "reduction"
    quirk: str

    def reduce(self, window):
        return REDUCTIONS[self.quirk](window)


class Annealed(WindowOperator):
    """Counts its training steps in a private attribute."""

    name = "annealed"
    _steps: int = 0

    def sample(self, window):
        self._steps += 1
        return self.reduce(window)

    def reduce(self, window):
        return torch.lerp(window.mean(-1), window.amax(-1), min(1, self._steps / 15))


class RunningScale(nn.Module):
    """Keeps a buffer, a list and a tensor that is no buffer."""

    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.zeros(()), persistent=False)
        self.sizes, self.scale = [], None

    def forward(self, x):
        if self.training:
            self.steps += 1
            self.sizes.append(len(x))
            self.scale = x.detach().std() if self.scale is None else torch.lerp(self.scale, x.detach().std(), 0.1)
        factor = (1 + self.steps / 100 + sum(self.sizes) / 1000) / (1 if self.scale is None else self.scale)
        return F.avg_pool2d(x, 2) * factor


class Scaled(Operator):
    name = "scaled"

    def build(self, channels, geometry):
        return RunningScale()


class Sometimes(WindowOperator):
    """Does something in the short last batch of each epoch only, which no audit sees."""

    name = "sometimes"
    what: str

    def weights(self, channels):
        return {"scale": torch.ones(())}

    def reduce(self, window, scale):
        if len(window) == 6 and self.what == "skips-its-weight":
            return window.mean(-1)
        if len(window) == 6 and self.what == "draws-a-number":
            torch.rand(())
        return window.mean(-1) * scale


@hookimpl
def poolbench_operators():
    return [Reduction, Annealed, Scaled, Sometimes]
