"""Modules that reduce each window by itself, and so can run as kernels."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from poolbench.fast.kernels.formulas import Activation, find_formula, weight_table
from poolbench.fast.kernels.launching import serves
from poolbench.fast.kernels.pooling import Axes, Axis, KernelPlan, WindowRun, pool
from poolbench.plugin.geometry import Geometry

_MOST_VALUES = 64
"""In a window that a kernel takes."""
_WORTH_A_KERNEL = 2**14
"""Values in a map. Building a kernel takes as long as pooling a smaller map some hundred times."""


class WindowPool(nn.Module):
    """Subclasses define `reduce_region`, and `weights_for` if it takes weights."""

    is_foreign = False
    """The reduction is others' code, which may keep state, or look at the batch, the mode or the need of gradients."""

    def __init__(self, geometry: Geometry) -> None:
        super().__init__()
        self.geometry = geometry
        self._jobs: dict[tuple[object, ...], KernelPlan | None] = {}

    def weights_for(self, x: Tensor) -> dict[str, Tensor]:
        return {}

    def reduce_region(self, window: Tensor, rows: WindowRun, columns: WindowRun, /, **weights: Tensor) -> Tensor:
        raise NotImplementedError

    def plainly(self, x: Tensor) -> Tensor:
        """In torch's own operations."""
        return self.geometry.reduce_regions(x, partial(self.reduce_region, **self.weights_for(x)))

    def table_for(self, x: Tensor) -> Tensor:
        return weight_table(self.weights_for(x), x).to(torch.promote_types(x.dtype, torch.float32))

    def job(self, x: Tensor, activation: Activation | None) -> KernelPlan | None:
        """How kernels pool `activation(x)`, if they can."""
        call = (len(x), x.requires_grad and torch.is_grad_enabled()) if self.is_foreign else None
        trains = (each.requires_grad for each in self.parameters())
        key = x.shape[1:], x.dtype, activation, self.is_foreign and self.training, call, *trains
        if key not in self._jobs:
            if x.is_cuda:
                torch.cuda.synchronize(x.device)
            # A new thread has none of the caller's modes: no_grad, autocast, checkpointing's hooks.
            with ThreadPoolExecutor(1) as thread:
                self._jobs[key] = thread.submit(self._find_job, x, activation, call).result()
        return self._jobs[key]

    def forward(self, x: Tensor) -> Tensor:
        if not (suits_kernels(x) and (job := self.job(x, None))):
            return self.plainly(x)
        y = pool(x, job, [self.table_for(x)])
        y = _TwiceDifferentiable.apply(self, y, x, *self.parameters()) if y.requires_grad else y
        return y.contiguous() if x.is_contiguous() else y

    def _find_job(self, x: Tensor, activation: Activation | None, call: tuple[int, bool] | None) -> KernelPlan | None:
        if not (axes := _axes(self.geometry, *x.shape[2:])):
            return None
        formulas = []
        for rows, columns in itertools.product(axes[0].runs, axes[1].runs):
            images, height, width = (call[0], rows.windows, columns.windows) if call else (1, 1, 1)
            like = torch.empty((), dtype=torch.promote_types(x.dtype, torch.float32))
            like = like.expand(images, x.shape[1], height, width, rows.length * columns.length)
            like.requires_grad_(bool(call and call[1]))
            reduce = partial(self._reduce, rows, columns)
            if not (formula := find_formula(reduce, self.weights_for(x), like, activation, self.is_foreign)):
                return None
            formulas.append(formula)
        return KernelPlan(axes, (tuple(formulas),))

    def _reduce(self, rows: WindowRun, columns: WindowRun, window: Tensor, /, **weights: Tensor) -> Tensor:
        return self.reduce_region(window, rows, columns, **weights)


def suits_kernels(x: Tensor) -> bool:
    return serves(x) and x.dim() == 4 and x.numel() >= _WORTH_A_KERNEL


class _TwiceDifferentiable(torch.autograd.Function):
    """Hands `y` on. A backward pass that is itself to be differentiated goes through torch's own operations."""

    @staticmethod
    def forward(context: Any, module: WindowPool, y: Tensor, x: Tensor, *weights: Tensor) -> Tensor:
        context.mark_dirty(y)
        context.save_for_backward(x, *weights)
        context.module = module
        return y

    @staticmethod
    def backward(context: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return None, dy, *[None] * len(context.needs_input_grad[2:])
        inputs = context.saved_tensors
        leaves, y = [each for each in inputs if each.requires_grad], context.module.plainly(inputs[0])
        found = iter(torch.autograd.grad(y, leaves, dy, create_graph=True, allow_unused=True))
        return None, None, *(next(found) if each.requires_grad else None for each in inputs)


def _axes(geometry: Geometry, height: int, width: int) -> Axes | None:
    """None for large windows and strides, and for adaptive windows that do not divide the map."""
    if (count := geometry.output_size) and (height % count or width % count):
        return None
    down, across = (
        Axis(geometry.side(each), geometry.stride or geometry.side(each), geometry.padding, tuple(geometry.runs(each)))
        for each in (height, width)
    )
    return (down, across) if max(down.size * across.size, down.stride * across.stride) <= _MOST_VALUES else None
