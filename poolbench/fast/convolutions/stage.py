"""What all of our convolutions have in common."""

import math
from abc import abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from poolbench.fast.convolutions.tiles import Pair
from poolbench.fast.kernels.stage import Shape, Stage


@dataclass(frozen=True)
class Convolution(Stage):
    """Gives the top left of `F.conv2d`'s result, of this `size`.

    Its weights are M×K×i×j×C filters for M trials and, if it `has_bias`, M·K biases. The map before it holds C channels
    for each trial, or only C channels that all trials share.
    """

    filters: Shape
    stride: int
    padding: Pair
    size: Pair
    has_bias: bool

    @abstractmethod
    def pays(self, images: int) -> bool:
        """Whether it applies, and is faster than torch's layer for batches of so many images."""

    @property
    def output(self) -> Shape:
        return *self.size, self.filters[0] * self.filters[1]

    @property
    def groups(self) -> int:
        return self.shape[2] // self.filters[4]

    @property
    def multiply_adds(self) -> int:
        """For one image, if it is computed directly."""
        return math.prod(self.size) * math.prod(self.filters)

    def sums(self) -> list[Shape]:
        return [(self.size[0], self.output[2])] * self.has_bias

    def _by_group(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, -1, (self.groups, -1))
