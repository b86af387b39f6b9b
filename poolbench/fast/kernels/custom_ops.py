"""`RankPool`'s kernels as custom operators, which `torch.compile` calls without looking inside.

Both give channels_last maps, whatever they are given.
"""

import json
from dataclasses import astuple
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from poolbench.fast.kernels.launching import KernelError, serves
from poolbench.fast.kernels.planning import plan_kernel
from poolbench.fast.kernels.pooling import KernelPlan, empty_map, map_gradient, pool
from poolbench.fast.kernels.rank_pools import RankPools
from poolbench.operators.rank_pool import Mix, RankPool
from poolbench.plugin import Geometry


def describe_pool(module: RankPool) -> str | None:
    """The module as text, which an operator can take. None where torch's own layers compile well."""
    size = module.geometry.size
    if module.geometry.output_size or module.alpha(size, size) is not None:
        return None
    return json.dumps([astuple(module.geometry), astuple(module.mix)])


@lru_cache(maxsize=256)
def _module(description: str) -> RankPools:
    geometry, mix = json.loads(description)
    return RankPools([RankPool(Geometry(*geometry), Mix(*mix))])


_plans: dict[tuple[object, ...], KernelPlan | str] = {}


def _plan(description: str, x: Tensor) -> KernelPlan | None:
    if (key := (description, x.shape[1:], x.dtype, x.device)) not in _plans and serves(x):
        _plans[key] = plan_kernel(_module(description), x, None)
    return plan if isinstance(plan := _plans.get(key), KernelPlan) else None


@torch.library.custom_op("poolbench::rank_pool", mutates_args=())
def rank_pool(x: Tensor, description: str) -> Tensor:
    module = _module(description)
    try:
        if plan := _plan(description, x):
            return pool(x.detach(), plan, [module.table(x)])
    except KernelError:
        pass
    y = module.pool(x)
    return empty_map(y, *y.shape).copy_(y)


@torch.library.custom_op("poolbench::rank_pool_backward", mutates_args=())
def _rank_pool_backward(x: Tensor, dy: Tensor, description: str) -> Tensor:
    module = _module(description)
    try:
        if plan := _plan(description, x):
            return map_gradient(x, dy, plan, [module.table(x)])
    except KernelError:
        pass
    return empty_map(x, *x.shape).copy_(torch.func.vjp(module.pool, x)[1](dy)[0])


@rank_pool.register_fake
def _pooled_shape(x: Tensor, description: str) -> Tensor:
    return empty_map(x, *x.shape[:2], *map(_module(description).geometry.output, x.shape[2:]))


@_rank_pool_backward.register_fake
def _gradient_shape(x: Tensor, dy: Tensor, description: str) -> Tensor:
    return empty_map(x, *x.shape)


def _remember(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    ctx.save_for_backward(inputs[0])
    ctx.description = inputs[1]


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
    return _rank_pool_backward(*ctx.saved_tensors, dy, ctx.description), None


rank_pool.register_autograd(_backward, setup_context=_remember)
