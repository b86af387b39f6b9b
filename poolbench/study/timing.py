"""Times an operator alone, forward and backward, beside torch's max pooling."""

import math
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from poolbench.fast.kernels.shortcut import add_kernels
from poolbench.network.assembly import SwappedSite
from poolbench.operators.torch_pooling import max_pool
from poolbench.plugin import Geometry, Operator
from poolbench.training.cohort import WorkerContext

_ROUNDS = 3
_COST_VALUES = 2**21


class Speed(BaseModel):
    seconds: float
    max_seconds: float
    bytes: int = 0
    max_bytes: int = 0

    @property
    def ratio(self) -> float:
        return self.seconds / self.max_seconds


def measure(
    operator: Operator,
    geometry: Geometry,
    shape: Sequence[int],
    device: torch.device,
    patience: float,
    memory: bool = False,
) -> Speed:
    """The best time of each over about `patience` seconds, taking turns so that both meet the same load."""
    torch.set_num_threads(1)
    x = torch.randn(*shape, generator=torch.Generator().manual_seed(0)).tanh()
    x = x.to(device, memory_format=torch.channels_last).requires_grad_()
    module = add_kernels(operator.model_copy(deep=True).build(shape[1], geometry.on(*shape[2:])).to(device))
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    passes = [both_ways(module, x, weights), both_ways(partial(max_pool, geometry=geometry), x, [])]
    best, rounds, deadline = [math.inf, math.inf], 0, time.perf_counter() + patience
    while rounds < _ROUNDS or time.perf_counter() < deadline:
        best = [min(seconds, seconds_of(run, device)) for seconds, run in zip(best, passes, strict=True)]
        rounds += 1
    peaks = [_peak(run) if memory else 0 for run in passes]
    return Speed(seconds=best[0], max_seconds=best[1], bytes=peaks[0], max_bytes=peaks[1])


def cost(operator: Operator, swaps: Sequence[SwappedSite], batch_size: int, context: WorkerContext) -> Speed:
    """Summed over a network's swapped sites."""
    speeds = []
    for swap in swaps:
        images = max(min(batch_size, _COST_VALUES // math.prod(swap.before)), 2)
        shape = images, *swap.before
        if own := operator.at_site(swap.site):
            speeds.append(measure(own, swap.geometry, shape, context.device, patience=0.02))
    return Speed(seconds=sum(each.seconds for each in speeds), max_seconds=sum(each.max_seconds for each in speeds))


class _Loss(torch.autograd.Function):
    """Has the given gradient, at no cost. Handing that to `grad` would import sympy."""

    @staticmethod
    def forward(context: Any, y: Tensor, gradient: Tensor) -> Tensor:
        context.gradient = gradient
        return y.new_zeros(())

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor, None]:
        return context.gradient, None


def both_ways(pool: Callable[[Tensor], Tensor], x: Tensor, weights: Sequence[Tensor]) -> Callable[[], object]:
    gradient = torch.ones_like(pool(x))

    def run() -> object:
        return torch.autograd.grad(_Loss.apply(pool(x), gradient), [x, *weights], allow_unused=True)

    run()
    return run


def seconds_of(run: Callable[[], object], device: torch.device) -> float:
    def wait() -> None:
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    wait()
    start = time.perf_counter()
    run()
    wait()
    return time.perf_counter() - start


def _peak(run: Callable[[], object]) -> int:
    """The most bytes that the tensors made during `run` hold at one time."""
    allocations = _Allocations()
    with allocations:
        run()
    return allocations.peak


class _Allocations(TorchDispatchMode):
    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        self.live: dict[int, int] = {}
        self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        given = {each.untyped_storage().data_ptr() for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)}
        for storage in (each.untyped_storage() for each in tree_leaves(result) if isinstance(each, Tensor)):
            if (address := storage.data_ptr()) not in given and address not in self.live:
                self.live[address] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, address, None)
        self.peak = max(self.peak, sum(self.live.values()))
        return result
