"""The networks of the two scripts, in plain PyTorch."""

from collections.abc import Callable

import torch
from torch import nn

Maker = Callable[[], nn.Module]


def network(name: str, channels: int, pool: Maker, tanh: Maker = nn.Tanh) -> nn.Module:
    layers: list[nn.Module]
    if name == "lenet5":
        layers = [nn.Conv2d(channels, 6, 5), tanh(), pool(), nn.Conv2d(6, 16, 5), tanh(), pool(), nn.Flatten()]
        layers += [nn.LazyLinear(120), tanh(), nn.Linear(120, 84), tanh(), nn.Linear(84, 10)]
    elif name == "simple-cnn":
        layers = []
        for before, after in ((channels, 32), (32, 64), (64, 64)):
            layers += [nn.Conv2d(before, after, 3), nn.ReLU(), pool()]
        layers += [nn.Flatten(), nn.LazyLinear(64), nn.ReLU(), nn.Linear(64, 10)]
    else:
        layers = []
        for before, after in ((channels, 64), (64, 128), (128, 256)):
            for width in (before, after):
                layers += [nn.Conv2d(width, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU()]
            layers += [pool(), nn.Dropout(0.25)]
        layers += [nn.Flatten(), nn.LazyLinear(512), nn.ReLU(), nn.Dropout(0.25), nn.Linear(512, 10)]
    model = nn.Sequential(*layers).eval()
    model(torch.zeros(1, channels, 32, 32))
    return model
