"""A site that pools for all members of a cohort, together with the activation before it."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from poolbench.engine.stacked_layers import join, precision, split
from poolbench.kernels.formulas import Activation
from poolbench.operators.rank_pool import RankPool
from poolbench.plugin import Geometry
from poolbench.plugin.reducing import ReducingPool, pool_together, suits_kernels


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

    def forward(self, x: Tensor, activation: Activation | None = None) -> Tensor:
        channels, fast = x.shape[1] // sum(self.counts), suits_kernels(x)
        members = zip(self.operators, x.detach().split([count * channels for count in self.counts], 1), strict=True)
        runs = [
            (geometry, list(run))
            for geometry, run in itertools.groupby(members, lambda each: fast and _kernel_geometry(*each, activation))
        ]
        pooled = []
        parts = split(x, [sum(share.shape[1] for _, share in run) for _, run in runs])
        for (geometry, run), part in zip(runs, parts, strict=True):
            operators: Any = [operator for operator, _ in run]
            shares = [share for _, share in run]
            if geometry:
                pooled.append(pool_together(operators, shares, part, activation))
            else:
                own = split(part, [share.shape[1] for share in shares])
                pooled += [_call(*each, activation) for each in zip(operators, own, strict=True)]
        return join(pooled)


def _kernel_geometry(operator: nn.Module, x: Tensor, activation: Activation | None) -> Geometry | None:
    """Neighbours with kernels read and write the cohort's maps directly, and share one backward pass."""
    return operator.geometry if isinstance(operator, ReducingPool) and operator.formulas(x, activation) else None


def _call(operator: nn.Module, x: Tensor, activation: Activation | None) -> Tensor:
    """Others' code runs in full precision, on a copy that it cannot damage a neighbour through."""
    own, wide = x, torch.promote_types(x.dtype, torch.float32)
    if type(operator) is not RankPool:
        own = x.to(wide, memory_format=torch.channels_last, copy=True)
    own = own if activation is None else tanh(own) if activation == "tanh" else own.relu()
    with precision(x, mixed=False):
        pooled: Tensor = operator(own)
    return pooled.to(x.dtype, memory_format=torch.channels_last)
