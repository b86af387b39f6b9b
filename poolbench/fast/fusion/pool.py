"""A site's kernels as a stage."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch import Tensor

from poolbench.fast.kernels.launching import launch
from poolbench.fast.kernels.maps import Index, Map
from poolbench.fast.kernels.pooling import KernelPlan, derivative_shapes, gather_into, pool_into
from poolbench.fast.kernels.stage import Backward, Forward, Shape, Stage, Tensors


@dataclass(frozen=True)
class Pool(Stage):
    """Its weights are the plan's tables."""

    plan: KernelPlan
    trained: tuple[Shape, ...]
    """For each table: how many of its rows need a gradient, which is all or none, and its width."""

    @property
    def output(self) -> Shape:
        down, across = self.plan.axes
        return down.windows, across.windows, self.shape[2]

    @property
    def reads(self) -> None:
        return None

    def kept(self, trains: bool) -> list[Shape]:
        return derivative_shapes(self.plan.axes, [(rows * trains, width) for rows, width in self.trained], trains)

    def sums(self) -> list[Shape]:
        return [(self.output[0], *each) for each in self.trained]

    @contextmanager
    def forward(self, weights: Tensors, chunk: int, like: Tensor) -> Iterator[Forward]:
        yield lambda x, y, kept: pool_into(x, y, kept, self.plan, weights)

    @contextmanager
    def backward(
        self, weights: Tensors, gradients: Tensors, chunk: int, like: Tensor, needs_dx: bool
    ) -> Iterator[Backward]:
        def apply(x: Tensor, dy: Tensor, dx: Tensor | None, kept: Tensors, sums: Tensors) -> None:
            if dx is not None:
                gather_into(dx, dy, kept[0], self.plan.axes)
            for own in zip(dy.split([width for _, width in self.trained], 3), kept[1:], sums, strict=True):
                if own[2].numel():
                    launch(_weight_gradients, (dy.shape[1], dy.shape[2]), own)

        yield apply


def _weight_gradients(row: Index, column: Index, dy: Map, derivatives: Map, sums: Map) -> None:
    for number in range(derivatives.shape[0]):
        sums.add_up((row, number), derivatives[number, row, column] * dy[row, column])
