"""A site that pools for all members of a cohort, together with the activation before it."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from poolbench.fast.kernels.formulas import Activation
from poolbench.fast.kernels.pooling import KernelPlan, pool
from poolbench.fast.stacking.layers import join, precision, split
from poolbench.operators.rank_pool import RankPool
from poolbench.plugin.window_pool import WindowPool, suits_kernels


class _SigmoidTanh(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        y = x.mul(2).sigmoid_().mul_(2).sub_(1)
        context.save_for_backward(y)
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return torch.ops.aten.tanh_backward(gradient, *context.saved_tensors)


def tanh(x: Tensor) -> Any:
    """On large float32 maps, 2·sigmoid(2x) − 1: several times faster on a CPU, and within 2e-7 of tanh."""
    return _SigmoidTanh.apply(x) if x.is_cpu and x.dtype == torch.float32 and x.dim() == 4 else x.tanh()


class Operators(nn.Module):
    """A site: each member's operator on its own channels. Neighbours of the rank family become one."""

    def __init__(self, operators: Sequence[nn.Module]) -> None:
        super().__init__()
        self.counts: list[int] = []
        self.operators = nn.ModuleList()
        for geometry, run in itertools.groupby(operators, lambda each: type(each) is RankPool and each.geometry):
            members: list[Any] = list(run)
            if isinstance(geometry, bool):
                self.operators.extend(members)
                self.counts += [1] * len(members)
            else:
                self.operators.append(RankPool(members[0].geometry, [mix for each in members for mix in each.mixes]))
                self.counts.append(len(members))
        self._is_empty = all(type(operator) is nn.Identity for operator in operators)
        self._plans: dict[tuple[object, ...], list[_Group]] = {}

    def windows(self) -> tuple[int, int, int] | None:
        """Their size, stride and padding, if every operator reads such windows and nothing else."""
        geometry, *others = {each.geometry if isinstance(each, WindowPool) else None for each in self.operators}
        usual = geometry and geometry.size and not geometry.ceil_mode and not others
        return (geometry.size, geometry.stride, geometry.padding) if geometry and usual else None

    def forward(self, x: Tensor, activation: Activation | None = None) -> Tensor:
        if self._is_empty:
            return _activated(x, activation)
        if not suits_kernels(x):
            groups = self._plan(x, activation, kernels=False)
        elif not (groups := self._plans.get(key := (x.shape, x.dtype, x.requires_grad, activation, self.training), [])):
            groups = self._plans[key] = self._plan(x, activation, kernels=True)
        pooled = []
        for (operators, widths, job), part in zip(groups, split(x, [sum(each.widths) for each in groups]), strict=True):
            shares = zip(operators, split(part.detach(), widths), strict=True)
            pooled.append(
                pool(part, job, [operator.table_for(share) for operator, share in shares])
                if job
                else _call(operators[0], part, activation)
            )
        return join(pooled)

    def _plan(self, x: Tensor, activation: Activation | None, kernels: bool) -> list["_Group"]:
        groups: list[_Group] = []
        widths = [count * x.shape[1] // sum(self.counts) for count in self.counts]
        for operator, width in zip(self.operators, widths, strict=True):
            job = operator.job(x[:, :width], activation) if kernels and isinstance(operator, WindowPool) else None
            if job and groups and (last := groups[-1]).job and last.job.axes == job.axes:
                job = KernelPlan(job.axes, (*last.job.formulas, *job.formulas))
                groups[-1] = _Group([*last.operators, operator], [*last.widths, width], job)
            else:
                groups.append(_Group([operator], [width], job))
        return groups


class _Group(NamedTuple):
    """One operator with no job; or neighbours with kernels, which share their maps and their backward pass."""

    operators: list[Any]
    widths: list[int]
    job: KernelPlan | None


def _activated(x: Tensor, activation: Activation | None) -> Tensor:
    activated: Tensor = x if activation is None else tanh(x) if activation == "tanh" else x.relu()
    return activated


def _call(operator: nn.Module, x: Tensor, activation: Activation | None) -> Tensor:
    """Others' code runs in full precision, on a copy that it cannot damage a neighbour through."""
    own, wide = x, torch.promote_types(x.dtype, torch.float32)
    if type(operator) is not RankPool:
        own = x.to(wide, memory_format=torch.channels_last, copy=True)
    with precision(x, mixed=False):
        pooled: Tensor = operator(_activated(own, activation))
    return pooled.to(x.dtype, memory_format=torch.channels_last)
