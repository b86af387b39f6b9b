"""Networks that do what a trace of their forward would lose or get wrong, and some that only look as if they did."""

import itertools
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint
from torchvision.ops import StochasticDepth

from poolbench.plugin import Architecture, Site, hookimpl


class Base(nn.Module):
    def __init__(self, channels, outputs):
        super().__init__()
        self.first, self.norm = nn.Conv2d(channels, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.second, self.site = nn.Conv2d(4, 4, 3, padding=1), Site("pool", 2)
        self.output = nn.LazyLinear(outputs)
        self.set_up()

    def set_up(self):
        pass

    def stem(self, x):
        return self.norm(self.first(x))

    def middle(self, x):
        return x

    def forward(self, x):
        x = self.second(self.middle(self.stem(x)))
        return self.output(self.site(x.relu()).flatten(1))


class WithLayer(Base):
    def set_up(self):
        self.layer = self.make()

    def middle(self, x):
        return self.layer(x)


def with_layer(make):
    return type("Network", (WithLayer,), {"make": staticmethod(make)})


def with_middle(middle):
    return type("Network", (Base,), {"middle": middle})


def after(set_up):
    return type("Network", (Base,), {"set_up": set_up})


class NoGrad(Base):
    def stem(self, x):
        with torch.no_grad():
            return super().stem(x)


class FrozenNorm(Base):
    def train(self, mode=True):
        super().train(mode)
        self.norm.eval()
        return self


class FreezesLater(Base):
    """The training loop calls `train` once an epoch."""

    epochs = 0

    def train(self, mode=True):
        self.epochs += mode
        self.second.requires_grad_(self.epochs < 2)
        return super().train(mode)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -gradient


class ClippedLater(Reversed):
    """Its backward is the usual one until gradients grow, so no early step shows it."""

    @staticmethod
    def backward(context, gradient):
        return gradient.clamp(-10, 10)


class Counting(Base):
    steps = 0

    def middle(self, x):
        self.steps += self.training
        return x * (1 + (self.steps > 8))


class CountingInBuffer(Base):
    def set_up(self):
        self.register_buffer("steps", torch.zeros(()))

    def middle(self, x):
        if self.training:
            self.steps += 1
        return x * (1 + self.steps / 10)


class CountingInClosure(Base):
    def set_up(self):
        steps = itertools.count()
        self.factor = lambda: 1 + (next(steps) > 12)

    def middle(self, x):
        return x * self.factor()


class OwnGenerator(Base):
    def set_up(self):
        self.source = torch.Generator().manual_seed(1)

    def middle(self, x):
        return x + torch.randn(4, 1, 1, generator=self.source)


class Clamping(Base):
    def middle(self, x):
        self.second.weight.data.clamp_(-0.1, 0.1)
        return x


class LayerScale(Base):
    def set_up(self):
        self.scale = nn.Parameter(torch.ones(4, 1, 1))

    def middle(self, x):
        return x * self.scale


class Tied(Base):
    def set_up(self):
        self.twin = nn.Conv2d(4, 4, 3, padding=1)
        self.twin.weight = self.second.weight

    def middle(self, x):
        return self.twin(x)


class Standardised(nn.Conv2d):
    def forward(self, x):
        return self._conv_forward(x, self.weight - self.weight.mean((1, 2, 3), keepdim=True), self.bias)


class ChangedInPlace(Base):
    def set_up(self):
        self.activation = nn.ReLU(inplace=True)

    def middle(self, x):
        return self.activation(x) + x


def added_in_place(self, x):
    kept = x = x * 2
    x += 1
    return x * kept


def hooked(self, x):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient.clamp(-1e-4, 1e-4))
    return x


def on_host(self, x):
    return x / float(x.detach().abs().max())


RUN_AS_WRITTEN = {
    "no-grad": NoGrad,
    "freezes-later": FreezesLater,
    "own-backward": with_middle(lambda self, x: Reversed.apply(x)),
    "own-backward-idle-at-first": with_middle(lambda self, x: ClippedLater.apply(x)),
    "tensor-hook": with_middle(hooked),
    "forward-hook": after(lambda self: self.first.register_forward_hook(lambda layer, x, y: y * 2)),
    "backward-hook": after(lambda self: self.second.register_full_backward_hook(lambda layer, dx, dy: (-dx[0],))),
    "weight-hook": after(lambda self: self.first.weight.register_hook(torch.sign)),
    "pruned": after(lambda self: prune.l1_unstructured(self.second, "weight", 0.5)),
    "unused-layer": after(lambda self: self.add_module("unused", nn.Linear(2, 2))),
    "counter": Counting,
    "counter-in-buffer": CountingInBuffer,
    "counter-in-closure": CountingInClosure,
    "own-generator": OwnGenerator,
    "clamped-weights": Clamping,
    "tied-weights": Tied,
    "python-random": with_middle(lambda self, x: x.flip(3) if self.training and random.random() < 0.5 else x),
    "numpy-random": with_middle(lambda self, x: x * np.random.uniform(0.5, 2)),
    "torch-random": with_middle(lambda self, x: x * (1 + self.training * torch.rand(()))),
    "reads-on-host": with_middle(on_host),
    "by-batch-size": with_middle(lambda self, x: x * 2 if len(x) > 8 else x),
    "checkpointing": with_middle(lambda self, x: checkpoint(self.second, x, use_reentrant=False)),
    "by-grad-mode": with_middle(lambda self, x: x * 2 if x.requires_grad else x),
}
EITHER_WAY = {
    "noise": with_middle(lambda self, x: x + self.training * torch.randn_like(x)),
    "rrelu": with_layer(nn.RReLU),
    "alpha-dropout": with_layer(lambda: nn.AlphaDropout(0.2)),
    "stochastic-depth": with_layer(lambda: StochasticDepth(0.3, "row")),
    "dropout-in-place": with_layer(lambda: nn.Dropout(0.3, inplace=True)),
    "dropout-always": with_middle(lambda self, x: F.dropout(x, 0.3)),
    "spectral-norm": after(lambda self: parametrizations.spectral_norm(self.second)),
    "weight-norm": after(lambda self: parametrizations.weight_norm(self.second)),
    "layer-scale": LayerScale,
    "relu-in-place": ChangedInPlace,
    "added-in-place": with_middle(added_in_place),
    "layer-used-twice": with_middle(lambda self, x: self.second(self.norm(x))),
    "site-used-twice": with_middle(lambda self, x: self.site(x)),
    "centred-on-batch": with_middle(lambda self, x: x - x.mean(0, keepdim=True)),
    "vector-broadcast": with_middle(lambda self, x: x * x.mean((2, 3))[..., None, None]),
}
STACKED = {
    "spatial-gate": with_middle(lambda self, x: x * x.mean(1, keepdim=True).sigmoid()),
    "ordinary": Base,
    "frozen-norm": FrozenNorm,
    "frozen-layer": after(lambda self: self.first.requires_grad_(False)),
    "frozen-bias": after(lambda self: self.second.bias.requires_grad_(False)),
    "detached": with_middle(lambda self, x: x + x.detach().sign()),
    "dropout": with_layer(lambda: nn.Dropout(0.3)),
    "channel-dropout": with_layer(lambda: nn.Dropout2d(0.3)),
    "own-convolution": with_layer(lambda: Standardised(4, 4, 1)),
    "reflected-padding": with_layer(lambda: nn.Conv2d(4, 4, 3, padding=1, padding_mode="reflect")),
    "cumulative-norm": with_layer(lambda: nn.BatchNorm2d(4, momentum=None)),
    "instance-norm": with_layer(lambda: nn.InstanceNorm2d(4, affine=True, track_running_stats=True)),
    "channel-softmax": with_layer(lambda: nn.Softmax(1)),
}
NETWORKS = RUN_AS_WRITTEN | EITHER_WAY | STACKED


class Quirky(Architecture):
    name = "quirky"
    quirk: str

    def build(self, channels, outputs):
        return NETWORKS[self.quirk](channels, outputs)


@hookimpl
def poolbench_architectures():
    return [Quirky]
