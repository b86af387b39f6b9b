"""Decides whether a module can pool a map with kernels, and if not, says why."""

import itertools
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import TypeGuard

import torch
from torch import Tensor, nn

from poolbench.errors import describe_briefly
from poolbench.fast.effects import Untraceable, hook_in, keeps_state, watching_calls
from poolbench.fast.kernels import sorting
from poolbench.fast.kernels.formulas import Activation, find_formula, weight_table
from poolbench.fast.kernels.launching import serves
from poolbench.fast.kernels.pooling import Axes, Axis, KernelPlan, Sorted
from poolbench.fast.kernels.rank_pools import RankPools
from poolbench.fast.kernels.reductions import MOST_SORTED
from poolbench.fast.kernels.sorting import RankWeights
from poolbench.network.python_state import Snapshot, is_library
from poolbench.network.random_streams import OwnStream, RandomState
from poolbench.operators.rank_pool import RankPool
from poolbench.operators.ranking import WeighsByRank
from poolbench.plugin import Geometry, WindowPool, WindowRun, at_least_float32
from poolbench.plugin.operator import ReductionPool

NOT_A_WINDOW_REDUCTION = "the operator is not written as a reduction of one window"
IS_RANDOM = "it draws random numbers"

_MOST_VALUES = 64
"""In a window that a kernel takes."""
_WORTH_A_KERNEL = 2**14
"""Values in a map. Building a kernel takes as long as pooling a smaller map some hundred times."""


def is_window_reduction(module: object) -> TypeGuard[WindowPool]:
    """Whether the module does nothing but apply its `reduce_region` to each window."""
    if not isinstance(module, WindowPool) or vars(module).keys() & {"forward", "pool"}:
        return False
    kind = type(module)
    return kind in (RankPool, RankPools) or (kind.forward is WindowPool.forward and kind.pool is WindowPool.pool)


def is_users_code(module: WindowPool) -> bool:
    """Such a reduction may keep state, or look at the batch, the mode or the need for gradients."""
    return not is_library(type(module.operator if type(module) is ReductionPool else module).__module__)


def kernel_weights(module: WindowPool, x: Tensor) -> Tensor:
    """The module's weights as a kernel takes them: a column for each channel of `x`."""
    if isinstance(module, RankPools):
        return module.table(x)
    return weight_table(module.weights_for(x), x).to(torch.promote_types(x.dtype, torch.float32))


def unsuited_map(x: Tensor, images: int = 0) -> str | None:
    """A batch of fewer than `images` counts as one of that many."""
    if not (serves(x) and x.dim() == 4):
        return "kernels do not run on this device, or in this precision"
    is_small = max(len(x), images) * x.shape[1:].numel() < _WORTH_A_KERNEL
    return "the maps are too small to repay a kernel" if is_small else None


def plan_kernel(module: nn.Module, x: Tensor, activation: Activation | None, images: int = 0) -> KernelPlan | str:
    """How kernels pool `activation(x)` as the module does in its present mode, or why they do not.

    `images` is the usual batch size, if the module is part of a stack.
    """
    # Max and avg pooling gain from a kernel only if it also computes the layer before them.
    may_fuse = activation or (images and x.is_cpu)
    if isinstance(module, RankPools) and module.is_max_or_avg(x) and (module.geometry.output_size or not may_fuse):
        return "torch's own max and avg pooling are as fast"
    if isinstance(module, OwnStream):
        return IS_RANDOM
    if not is_window_reduction(module):
        return NOT_A_WINDOW_REDUCTION
    return unsuited_map(x, images) or _plan_in_a_thread(module, x, activation)


def has_kernel(module: nn.Module, x: Tensor) -> bool:
    """Whether a kernel could pool maps like `x`, were there enough of them."""
    return is_window_reduction(module) and isinstance(_plan_in_a_thread(module, x, None), KernelPlan)


def first_reason(refusals: Iterable[str | None]) -> str | None:
    """None if a kernel served anywhere."""
    reasons = list(refusals)
    return None if None in reasons else reasons[0]


@contextmanager
def refusing_effects(module: WindowPool, device: torch.device, may_fill_caches: bool = True) -> Iterator[None]:
    """Raise `Untraceable` after the block if the module's code had any effect but to return a value."""
    before, random_state = Snapshot(module=module), RandomState.now(device)
    with watching_calls() as effects:
        yield
    if changed := Snapshot(module=module).changed_since(before, but_new_keys=may_fill_caches):
        raise Untraceable(keeps_state(changed))
    if RandomState.now(device) != random_state:
        raise Untraceable(IS_RANDOM)
    if effects:
        raise Untraceable(effects[0])
    if before.has_buffers:
        raise Untraceable("it has buffers, whose present values a kernel would keep")


def _plan_in_a_thread(module: WindowPool, x: Tensor, activation: Activation | None) -> KernelPlan | str:
    """A new thread has none of the caller's modes: no_grad, autocast, or checkpointing's hooks."""
    if x.is_cuda:
        torch.cuda.synchronize(x.device)
    random_state, modes = RandomState.now(), (torch.is_grad_enabled(), x.requires_grad)
    try:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(_plan, module, x, activation, modes).result()
    except Untraceable as refusal:
        return str(refusal)
    except Exception as error:  # whatever a plugin's code makes of the trace, its real call decides
        return f"traced, it raised {describe_briefly(error)}"
    finally:
        random_state.restore()


def _plan(module: WindowPool, x: Tensor, activation: Activation | None, modes: tuple[bool, bool]) -> KernelPlan:
    """`modes` says whether the real call has gradients enabled, and whether its map needs one."""
    if hook := hook_in(module):
        raise Untraceable(hook)
    axes, is_users = _axes(module.geometry, *x.shape[2:]), is_users_code(module)
    if not activation and (by_rank := _sorted(module, x, axes)):
        return KernelPlan(axes, (by_rank,))
    if max(axes[0].size * axes[1].size, axes[0].stride * axes[1].stride) > _MOST_VALUES:
        raise Untraceable(f"its windows or strides cover more than {_MOST_VALUES} values")
    weights = {name: at_least_float32(weight) for name, weight in module.weights_for(x).items()}
    dtype, formulas = torch.promote_types(x.dtype, torch.float32), []
    for rows, columns in itertools.product(axes[0].runs, axes[1].runs):
        if isinstance(module, RankPools):
            formulas.append(module.formula(x, rows.length * columns.length, activation))
            continue
        shape = len(x), x.shape[1], rows.windows, columns.windows, rows.length * columns.length
        like = torch.ones((), dtype=dtype).expand(shape).requires_grad_(modes[1])
        reduce = partial(_reduce, module, rows, columns)
        for may_fill_caches in (True, False) if is_users else ():
            with torch.set_grad_enabled(modes[0]), refusing_effects(module, like.device, may_fill_caches):
                reduce(like.clone(), **{name: weight.cpu() for name, weight in weights.items()})
        formulas.append(find_formula(reduce, weights, like, activation, modes[0] if is_users else None))
    return KernelPlan(axes, (tuple(formulas),))


def _sorted(module: WindowPool, x: Tensor, axes: Axes) -> Sorted | None:
    """For a built-in operator that weighs the values of a whole map by their ranks."""
    values = x.shape[2] * x.shape[3]
    if module.geometry.output_size != 1 or not (x.is_cpu and x.dtype == torch.float32):
        return None
    if not MOST_SORTED < values <= sorting.MOST_VALUES:
        return None
    if isinstance(module, RankPools):
        return module.sorted(x)
    if not is_users_code(module) and isinstance(getattr(module, "operator", None), WeighsByRank):
        weights = sorting.weights_of(partial(_reduce, module, axes[0].runs[0], axes[1].runs[0]), values)
        return Sorted((RankWeights(weights, weights),))
    return None


def _reduce(module: WindowPool, rows: WindowRun, columns: WindowRun, window: Tensor, /, **weights: Tensor) -> Tensor:
    return module.reduce_region(window, rows, columns, **weights)


def _axes(geometry: Geometry, height: int, width: int) -> Axes:
    if (count := geometry.output_size) and (height % count or width % count):
        raise Untraceable("its adaptive windows do not divide the map")
    down, across = (
        Axis(geometry.side(each), geometry.step(each), geometry.padding, tuple(geometry.runs(each)))
        for each in (height, width)
    )
    return down, across
