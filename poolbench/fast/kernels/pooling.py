"""Formulas applied to every window of a map. The forward pass also stores each value's derivative."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from poolbench.fast.kernels.formulas import Formula
from poolbench.fast.kernels.launching import launch
from poolbench.fast.kernels.maps import Index, Map
from poolbench.fast.kernels.sorting import RankWeights, pool_sorted
from poolbench.plugin import WindowRun


class Axis(NamedTuple):
    """All the windows along one axis."""

    size: int
    stride: int
    padding: int
    runs: tuple[WindowRun, ...]

    @property
    def windows(self) -> int:
        return sum(run.windows for run in self.runs)

    def numbered_runs(self) -> list[tuple[int, WindowRun]]:
        """Each with the number of its first window."""
        firsts = itertools.accumulate((run.windows for run in self.runs), initial=0)
        return list(zip(firsts, self.runs, strict=False))


Axes = tuple[Axis, Axis]


def _forward(
    row: Index, column: Index, x: Map, table: Map, y: Map, grads: Map, weight_grads: Map, *settings: Any
) -> None:
    """Pool one window into `y`. The derivatives by its values go to `grads`, and by the weights to `weight_grads`."""
    formula, ((top, rows), (left, columns)) = settings
    places = list(itertools.product(range(rows.length), range(columns.length)))
    inputs = [x[row * rows.step + rows.start + i, column * columns.step + columns.start + j] for i, j in places]
    inputs += [table[number,] for number in range(table.shape[0])]
    if not (grads.shape[0] or weight_grads.shape[0]):  # no derivatives are wanted
        places = []
    row, column = row + top, column + left
    y[row, column], *derivatives = formula.write(inputs, 1 + len(places) + weight_grads.shape[0])
    for (i, j), grad in zip(places if grads.shape[0] else [], derivatives, strict=False):
        grads[row, rows.skipped + i, column, columns.skipped + j] = grad
    for number, grad in enumerate(derivatives[len(places) :]):
        weight_grads[number, row, column] = grad


def covering_taps(place: int, taps: int, stride: int) -> list[tuple[int, int]]:
    """The windows that cover a place, counted from the one that starts at 0, each with the tap that lies there."""
    return [((place - tap) // stride, tap) for tap in range(place % stride, taps, stride)]


def _backward(row: Index, column: Index, dx: Map, dy: Map, grads: Map, axes: Axes) -> None:
    """A point is one stride × stride cell of the map. Each value gathers from the windows that cover it."""
    down, across = axes
    for top, left in itertools.product(range(down.stride), range(across.stride)):
        covering = itertools.product(
            covering_taps(top, down.size, down.stride), covering_taps(left, across.size, across.stride)
        )
        dx[row * down.stride + top - down.padding, column * across.stride + left - across.padding] = sum(
            grads[row + h, i, column + w, j] * dy[row + h, column + w] for (h, i), (w, j) in covering
        )


def _backward_of_one_window(row: Index, column: Index, dx: Map, dy: Map, grads: Map) -> None:
    dx[row, column] = grads[0, row, 0, column] * dy[0, 0]


def _channels_last(x: Tensor) -> Tensor:
    """N×H×W×C. A slice of a wider map's channels needs no copy."""
    x = x.permute(0, 2, 3, 1)
    return x if x.stride(3) == 1 else x.contiguous()


def empty_map(like: Tensor, *shape: int) -> Tensor:
    return torch.empty(shape, dtype=like.dtype, device=like.device, memory_format=torch.channels_last)


@dataclass(frozen=True)
class Sorted:
    weights: tuple[RankWeights, ...]
    """For equal parts of the channels."""


class KernelPlan(NamedTuple):
    axes: Axes
    formulas: Sequence[Sequence[Formula] | Sorted]
    """For each share of the channels, a formula for each pair of runs, or else how its one window is sorted."""


def derivative_shapes(axes: Axes, tables: Sequence[tuple[int, ...]], by_values: bool) -> list[tuple[int, ...]]:
    """For one image: the derivatives by each window's values, then by each table. Those not wanted are empty.

    `tables` gives each table's count of rows that need a gradient, and its width.
    """
    (down, across), channels = axes, sum(width for _, width in tables)
    by_tables = [(rows, down.windows, across.windows, width) for rows, width in tables]
    return [(down.windows if by_values else 0, down.size, across.windows, across.size, channels), *by_tables]


def pool_into(x: Tensor, y: Tensor, derivatives: Sequence[Tensor], plan: KernelPlan, tables: Sequence[Tensor]) -> None:
    """The maps are N×H×W×C, and `derivatives` have the shapes that `derivative_shapes` gives."""
    (down, across), (grads, *weight_grads), start = plan.axes, derivatives, 0
    regions = list(itertools.product(down.numbered_runs(), across.numbered_runs()))
    for table, formulas, by_table in zip(tables, plan.formulas, weight_grads, strict=True):
        width = table.shape[1]
        own = [each.narrow(-1, start, width) if width < x.shape[3] else each for each in (x, y, grads)]
        tensors = own[0], table.expand(len(x), -1, -1), *own[1:], by_table
        if isinstance(formulas, Sorted):
            parts = (each.chunk(len(formulas.weights), -1) for each in own)
            for source, target, derivative, weights in zip(*parts, formulas.weights, strict=True):
                pool_sorted(source, target, derivative, weights)
        else:
            for formula, region in zip(formulas, regions, strict=True):
                launch(_forward, (region[0][1].windows, region[1][1].windows), tensors, formula, region)
        start += width


def gather_into(dx: Tensor, dy: Tensor, grads: Tensor, axes: Axes) -> None:
    """The maps are N×H×W×C."""
    if all(axis.windows == 1 and not axis.padding for axis in axes):
        launch(_backward_of_one_window, (dx.shape[1], dx.shape[2]), (dx, dy, grads))
        return
    rows, columns = (-(-(extent + a.padding) // a.stride) for extent, a in zip(dx.shape[1:3], axes, strict=True))
    launch(_backward, (rows, columns), (dx, dy, grads), axes)


def _pool_with_derivatives(
    x: Tensor, plan: KernelPlan, tables: Sequence[Tensor], needs_grad: bool, is_map_fixed: bool = False
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The pooled map, and its derivatives by each window's values and by each table."""
    y = empty_map(x, *x.shape[:2], *(axis.windows for axis in plan.axes))
    trained = [(len(table) if needs_grad and table.requires_grad else 0, table.shape[1]) for table in tables]
    shapes = derivative_shapes(plan.axes, trained, needs_grad and not is_map_fixed)
    derivatives = [like.new_empty(len(x), *shape) for like, shape in zip((x, *tables), shapes, strict=True)]
    pool_into(_channels_last(x), y.permute(0, 2, 3, 1), derivatives, plan, tables)
    return y, derivatives[0], derivatives[1:]


def _gather_gradient(shape: torch.Size, dy: Tensor, grads: Tensor, axes: Axes) -> Tensor:
    dx = empty_map(dy, *shape)
    gather_into(dx.permute(0, 2, 3, 1), _channels_last(dy), grads, axes)
    return dx


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, plan: KernelPlan, needs_grad: bool, x: Tensor, *tables: Tensor) -> Tensor:
        y, grads, weight_grads = _pool_with_derivatives(x, plan, tables, needs_grad, not context.needs_input_grad[2])
        context.save_for_backward(grads, *weight_grads)
        context.shape, context.axes = x.shape, plan.axes
        return y

    @staticmethod
    @once_differentiable
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        grads, *weight_grads = context.saved_tensors
        dx = _gather_gradient(context.shape, dy, grads, context.axes) if context.needs_input_grad[2] else None
        dy = dy.permute(0, 2, 3, 1)
        pairs = zip(weight_grads, dy.split([each.shape[-1] for each in weight_grads], 3), strict=True)
        return None, None, dx, *((own * dy[:, None]).sum((0, 2, 3)) if own.numel() else None for own, dy in pairs)


def pool(x: Tensor, plan: KernelPlan, tables: Sequence[Tensor]) -> Tensor:
    """`tables` has the weights of each share of the channels, and so gives its width."""
    needs_grad = torch.is_grad_enabled() and any(each.requires_grad for each in (x, *tables))
    y: Tensor = _Pool.apply(plan, needs_grad, x, *tables)
    return y


def map_gradient(x: Tensor, dy: Tensor, plan: KernelPlan, tables: Sequence[Tensor]) -> Tensor:
    """The gradient of `x` for the gradient `dy` of `pool`, outside autograd. It takes the forward pass once more."""
    grads = _pool_with_derivatives(x, plan, tables, needs_grad=True)[1]
    return _gather_gradient(x.shape, dy, grads, plan.axes)
