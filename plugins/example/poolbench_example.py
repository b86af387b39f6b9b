"""The operator, architecture and dataset of poolbench's tutorial."""

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from poolbench.plugin import Architecture, Data, Dataset, Part, Site, WindowOperator, hookimpl

POOLBENCH_API = 1


class MeanSpread(WindowOperator):
    """The mean, plus a learned share of the mean absolute deviation."""

    name = "mean-spread"

    start: float = 0.5
    """The share before training."""

    def weights(self, channels: int) -> dict[str, Tensor]:
        return {"share": torch.full((channels, 1, 1), self.start)}

    def reduce(self, window: Tensor, share: Tensor) -> Tensor:
        spread = (window - window.mean(-1, keepdim=True)).abs().mean(-1)
        return window.mean(-1) + share * spread


class TinyCnn(Architecture):
    """One convolution, a pool, another convolution and a global head."""

    name = "tiny-cnn"

    width: int = Field(default=8, ge=1)
    """Channels in each convolution."""

    def build(self, channels: int, outputs: int) -> nn.Module:
        first = [nn.Conv2d(channels, self.width, 3), nn.ReLU(), Site("pool", size=2)]
        second = [nn.LazyConv2d(self.width, 3), nn.ReLU(), Site("head", output_size=1, default="avg")]
        return nn.Sequential(*first, *second, nn.Flatten(), nn.LazyLinear(outputs))


class Specks(Dataset):
    """Noise, with or without one small bright speck."""

    name = "specks"
    public = True

    images: int = Field(default=400, ge=20)
    """How many are drawn."""

    def load(self) -> Data:
        random = np.random.default_rng(0)
        pixels = random.integers(0, 160, (self.images, 16, 16), dtype=np.uint8)
        labels = np.arange(self.images) % 2
        for index in np.flatnonzero(labels):
            row, column = random.integers(2, 12, 2)
            pixels[index, row : row + 2, column : column + 2] = 255
        return Data(classes=["clean", "speck"], train=Part(pixels, labels))


@hookimpl
def poolbench_operators() -> list[type[MeanSpread]]:
    return [MeanSpread]


@hookimpl
def poolbench_architectures() -> list[type[TinyCnn]]:
    return [TinyCnn]


@hookimpl
def poolbench_datasets() -> list[type[Specks]]:
    return [Specks]
