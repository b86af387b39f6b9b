"""The networks of the two scripts, in plain PyTorch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from mix_pool import MixPool
from studies import Choice, Study
from torch import nn


class Windows(NamedTuple):
    size: int
    stride: int
    padding: int = 0
    ceil_mode: bool = False


Maker = Callable[[], nn.Module]


def pool_for(choice: Choice, kind: Callable[[Choice, Windows], nn.Module], windows: Windows) -> nn.Module:
    """The researcher's own module, which every way runs as it is, or else a pool of the script's `kind`."""
    return _Sized(windows) if choice[0] == "module" else kind(choice, windows)


class _Sized(nn.Module):
    """Builds a `MixPool` on its first call, when the channels are known."""

    def __init__(self, windows: Windows) -> None:
        super().__init__()
        self.windows = windows
        self.pool: nn.Module | None = None

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        self.pool = self.pool or MixPool(x.shape[1], self.windows.size, self.windows.ceil_mode)
        pooled: torch.Tensor = self.pool(x)
        return pooled


def network(
    study: Study, shape: Sequence[int], make: Callable[[Windows], nn.Module], tanh: Maker = nn.Tanh
) -> nn.Module:
    """`shape` is an image's H×W×C."""
    name, channels, layers = study.architecture, shape[2], list[nn.Module]()
    pool, relu = partial(make, Windows(study.size, study.size, 0, name == "lenet5")), partial(nn.ReLU, inplace=True)
    if name == "lenet5":
        layers += [nn.Conv2d(channels, 6, 5), tanh(), pool(), nn.Conv2d(6, 16, 5), tanh(), pool(), nn.Flatten()]
        layers += [nn.LazyLinear(120), tanh(), nn.Linear(120, 84), tanh(), nn.Linear(84, 10)]
    elif name == "simple-cnn":
        for before, after in ((channels, 32), (32, 64), (64, 64)):
            layers += [nn.Conv2d(before, after, 3), relu(), pool()]
        layers += [nn.Flatten(), nn.LazyLinear(64), relu(), nn.Linear(64, 10)]
    elif name == "enhanced-cnn":
        for before, after in ((channels, 64), (64, 128), (128, 256)):
            for width in (before, after):
                layers += [nn.Conv2d(width, after, 3, padding=1), nn.BatchNorm2d(after), relu()]
            layers += [pool(), nn.Dropout(0.25)]
        layers += [nn.Flatten(), nn.LazyLinear(512), relu(), nn.Dropout(0.25), nn.Linear(512, 10)]
    elif name == "skin-cnn":
        for before, after, dropout in ((channels, 32, 0.2), (32, 64, 0.3), (64, 128, 0.4)):
            for width in (before, after):
                layers += [nn.Conv2d(width, after, 3, padding=1), relu(), nn.BatchNorm2d(after)]
            layers += [pool(), nn.Dropout(dropout)]
        layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 256), relu(), nn.Dropout(), nn.Linear(256, 10)]
    else:
        layers.append(_stock(name, make, shape[0]))
    model = nn.Sequential(*layers).eval()
    model(torch.zeros(1, channels, *shape[:2]))
    return model


def _stock(name: str, make: Callable[[Windows], nn.Module], side: int) -> nn.Module:
    from torchvision.models import get_model

    model: nn.Module = get_model(name, num_classes=10)
    if name == "mobilenet_v3_small":
        model.avgpool = make(Windows(side // 32, side // 32))
    for path, layer in list(model.named_modules()):
        if isinstance(layer, nn.MaxPool2d):
            model.set_submodule(path, make(Windows(3, 2, 1) if name == "resnet18" else Windows(2, 2)))
    return model
