"""Times an operator alone, forward and backward, beside torch's max pooling."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from pydantic import BaseModel
from torch import Tensor
from torch.utils._pytree import tree_leaves

from poolbench.fast.effects import DispatchWatcher
from poolbench.fast.kernels.shortcut import add_kernels
from poolbench.network.assembly import SwappedSite
from poolbench.network.python_state import is_library_component
from poolbench.operators.torch_pooling import max_pool
from poolbench.plugin import Geometry, Operator
from poolbench.study.stopwatch import BLOCKS, Call, Figure, steady_figures
from poolbench.training.cohort import WorkerContext

_COST_VALUES = 2**21
"""The most in a map that is timed for a report. A larger batch is cut down to it."""


class Speed(BaseModel):
    seconds: float
    max_seconds: float
    spread: float
    bytes: int
    max_bytes: int


class Placed(NamedTuple):
    """An operator in a network."""

    operator: Operator
    swaps: list[SwappedSite]


def measure(
    operator: Operator, geometry: Geometry, shape: Sequence[int], context: WorkerContext, seconds: float
) -> Speed:
    """Its time and memory beside max pooling's, over about this many `seconds`."""
    torch.set_num_threads(1)
    x = _maps(shape, context.device)
    calls = {"own": _pass(operator, geometry, x), "max": _pass(None, geometry, x)}
    own, of_max = steady_figures(calls, context, seconds_each=seconds / len(calls) / BLOCKS).values()
    return Speed(
        seconds=own.value,
        max_seconds=of_max.value,
        spread=max(own.spread, of_max.spread),
        bytes=_peak(calls["own"]),
        max_bytes=_peak(calls["max"]),
    )


def relative_costs(placed: Mapping[str, Placed], batch_size: int, context: WorkerContext) -> dict[str, Figure]:
    """Each operator's time over all its sites, as a ratio to max pooling's there. One that fails is left out."""
    torch.set_num_threads(1)
    maps: dict[tuple[int, ...], Tensor] = {}

    def over_sites(operator: Operator | None, swaps: Sequence[SwappedSite]) -> Call:
        passes = []
        for swap in swaps:
            if swap.before not in maps:
                images = max(min(batch_size, _COST_VALUES // math.prod(swap.before)), 2)
                maps[swap.before] = _maps((images, *swap.before), context.device)
            passes.append(_pass(operator and operator.at_site(swap.site), swap.geometry, maps[swap.before]))
        return lambda: [run() for run in passes]

    calls, against = dict[str, Call](), dict[str, str]()
    for key, (operator, all_swaps) in placed.items():
        context.tick(0)
        swaps = [swap for swap in all_swaps if operator.at_site(swap.site)]
        reference = repr([(swap.geometry, swap.before) for swap in swaps])
        with suppress(Exception):
            if reference not in calls:
                calls[reference] = over_sites(None, swaps)
            calls[key], against[key] = over_sites(operator, swaps), reference
    return steady_figures(calls, context, against) if against else {}


def _maps(shape: Sequence[int], device: torch.device) -> Tensor:
    x = torch.randn(*shape, generator=torch.Generator().manual_seed(0)).tanh()
    return x.to(device, memory_format=torch.channels_last).requires_grad_()


def _pass(operator: Operator | None, geometry: Geometry, x: Tensor) -> Call:
    """Forward and backward, through the operator or else through torch's max pooling."""
    if not operator:
        return both_ways(partial(max_pool, geometry=geometry), x, [])
    module = operator.model_copy(deep=True).build(x.shape[1], geometry.on(*x.shape[2:])).to(x.device)
    # Users' code is timed with a kernel only if that agrees with it. For our own, the check would take longest.
    add_kernels(module, checks_itself=not is_library_component(operator))
    return both_ways(module, x, [weight for weight in module.parameters() if weight.requires_grad])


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


def _peak(run: Callable[[], object]) -> int:
    """The most bytes that the tensors made during `run` hold at one time."""
    allocations = _Allocations()
    with allocations:
        run()
    return allocations.peak


class _Allocations(DispatchWatcher):
    def __init__(self) -> None:
        DispatchWatcher.__init__(self)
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
