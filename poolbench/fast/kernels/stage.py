"""What a layer must offer to be computed together with its neighbours. Its maps are N×H×W×C."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

Shape = tuple[int, ...]
Tensors = Sequence[Tensor]

Forward = Callable[[Tensor, Tensor, Tensors], None]
"""Takes `x`, `y` and `kept` for one chunk of images, and writes the last two."""
Backward = Callable[[Tensor, Tensor, Tensor | None, Tensors, Tensors], None]
"""Takes the map that the stage reads, `dy`, `dx`, `kept` and `sums` for one chunk, and writes `dx` and `sums`."""

_CHUNK_VALUES = 2**16


@dataclass(frozen=True)
class Stage(ABC):
    """Its passes are recorded as routines, so they may only make empty tensors, take views and launch kernels."""

    shape: Shape
    """Of one image's map before the stage: H×W×C."""

    @property
    def output(self) -> Shape:
        return self.shape

    @property
    def reads(self) -> Literal["input", "output"] | None:
        """The map that the backward pass needs."""
        return "input"

    @property
    def chunk(self) -> int:
        """How many images it would best take at a time."""
        return max(_CHUNK_VALUES // max(math.prod(self.shape), math.prod(self.output)), 1)

    def kept(self, trains: bool) -> list[Shape]:
        """For one image, what else the forward pass writes for the backward pass."""
        return []

    def sums(self) -> list[Shape]:
        """For one image, the terms of the last weights' gradients, to be added up over their leading axes."""
        return []

    @abstractmethod
    def forward(self, weights: Tensors, chunk: int, like: Tensor) -> AbstractContextManager[Forward]:
        """`like` has the type of the maps."""

    @abstractmethod
    def backward(
        self, weights: Tensors, gradients: Tensors, chunk: int, like: Tensor, needs_dx: bool
    ) -> AbstractContextManager[Backward]:
        """`gradients` are for the weights that `sums` does not cover, and are written by the end of the block."""
