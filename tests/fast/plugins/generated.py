"""A network and a reduction that are put together from lists of named parts, for property tests."""

import random

import torch
import torch.nn.functional as F
from torch import nn

from poolbench.plugin import Architecture, Site, WindowOperator, hookimpl

WIDTH = 4


class Block(nn.Module):
    """`call(block, x)` is its forward, and may use `block.layer`."""

    def __init__(self, call, layer=None):
        super().__init__()
        self.call, self.layer = call, layer

    def forward(self, x):
        return self.call(self, x)


def convolution(size=3, **options):
    return nn.Conv2d(WIDTH, WIDTH, size, padding=options.get("dilation", 1) * (size // 2), **options)


def without_gradient(block, x):
    with torch.no_grad():
        gate = x.sigmoid()
    return x * gate


def counting(block, x):
    block.calls = getattr(block, "calls", 0) + block.training
    return x * (1 + (block.calls > 6))


ORDINARY_LAYERS = {
    "conv": convolution,
    "conv-without-bias": lambda: convolution(bias=False),
    "pointwise": lambda: convolution(1),
    "depthwise": lambda: convolution(5, groups=WIDTH),
    "dilated": lambda: convolution(dilation=2),
    "frozen": lambda: convolution().requires_grad_(False),
    "batch-norm": lambda: nn.BatchNorm2d(WIDTH),
    "group-norm": lambda: nn.GroupNorm(2, WIDTH),
    "relu": nn.ReLU,
    "tanh": nn.Tanh,
    "gelu": nn.GELU,
    "prelu": nn.PReLU,
    "hardswish": nn.Hardswish,
    "dropout": lambda: nn.Dropout(0.2),
    "channel-dropout": lambda: nn.Dropout2d(0.2),
    "smoothing": lambda: nn.AvgPool2d(3, 1, 1),
    "residual": lambda: Block(lambda block, x: x + block.layer(x), convolution()),
    "excitation": lambda: Block(lambda block, x: x * block.layer(x.mean((2, 3), True)).sigmoid(), convolution(1)),
    "shuffle": lambda: Block(lambda block, x: torch.cat([x[:, 1:], x[:, :1]], 1)),
}
UNUSUAL_LAYERS = {
    "no-grad": lambda: Block(without_gradient),
    "counter": lambda: Block(counting),
    "noise": lambda: Block(lambda block, x: x + block.training * torch.randn_like(x)),
    "random-flip": lambda: Block(lambda block, x: x.flip(2) if block.training and random.random() < 0.5 else x),
    "branch": lambda: Block(lambda block, x: x if x.mean() > 0 else -x),
}
STEPS = {
    "square": torch.square,
    "abs": torch.abs,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
    "silu": F.silu,
    "softplus": F.softplus,
    "softmax": lambda w: w * w.softmax(-1),
    "log-softmax": lambda w: w.log_softmax(-1),
    "centred": lambda w: w - w.mean(-1, keepdim=True),
    "log": lambda w: (w.abs() + 1e-3).log(),
    "root": lambda w: (w.square() + 1e-6).sqrt(),
    "clamped": lambda w: w.clamp(-0.5, 2),
    "sorted": lambda w: w.sort(dim=-1, stable=True).values.cumsum(-1),
    "masked": lambda w: torch.where(w > 0.1, w, w / 4),
    "sharpened": lambda w: 8 * w,
}
ENDS = {
    "mean": lambda w: w.mean(-1),
    "amax": lambda w: w.amax(-1),
    "range": lambda w: w.amax(-1) - w.amin(-1) / 2,
    "logsumexp": lambda w: w.logsumexp(-1),
    "variance": lambda w: w.mean(-1) + w.var(-1, correction=0),
    "norm": lambda w: w.norm(dim=-1),
}


class GeneratedNetwork(Architecture):
    name = "generated"
    before: str
    after: str

    def build(self, channels, outputs):
        layers = ORDINARY_LAYERS | UNUSUAL_LAYERS
        before, after = ([layers[name]() for name in names.split()] for names in (self.before, self.after))
        stem = nn.Conv2d(channels, WIDTH, 3)
        return nn.Sequential(stem, *before, Site("pool", 2), *after, nn.Flatten(), nn.LazyLinear(outputs))


class GeneratedReduction(WindowOperator):
    name = "generated"
    steps: str
    end: str

    def reduce(self, window):
        for step in self.steps.split():
            window = STEPS[step](window)
        return ENDS[self.end](window)


@hookimpl
def poolbench_architectures():
    return [GeneratedNetwork]


@hookimpl
def poolbench_operators():
    return [GeneratedReduction]
