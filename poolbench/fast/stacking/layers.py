"""Layers that compute for all M members of a cohort at once.

Between them, maps are N×(M·C)×H×W in channels_last, and vectors are M×N×F.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.node import map_aggregate

from poolbench.fast.convolutions import dense
from poolbench.fast.stacking.parameter_buffer import ParameterBuffer


def precision(x: Tensor, mixed: bool) -> torch.autocast:
    """bfloat16 needs no loss scaling, which would tie the members' steps together."""
    return torch.autocast("cuda" if x.is_cuda else "cpu", torch.bfloat16 if mixed else None, mixed, cache_enabled=False)


def join(parts: Sequence[Tensor]) -> Tensor:
    if parts[0].dim() == 2:
        return torch.stack(list(parts))
    if parts[0].dim() != 4:
        raise TypeError("only maps and vectors can be stacked")
    return torch.cat(list(parts), 1) if len(parts) > 1 else parts[0]


def split(x: Tensor, widths: list[int]) -> Sequence[Tensor]:
    """By channels. Its gradient is put together in channels_last."""
    return [part.permute(0, 3, 1, 2) for part in x.permute(0, 2, 3, 1).split(widths, 3)] if len(widths) > 1 else [x]


class EachMember(nn.Module):
    """Any operation, one member at a time."""

    def __init__(self, operations: Sequence[Callable[..., Any]]) -> None:
        super().__init__()
        self.operations = tuple(operations)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        results = []
        for member, operation in enumerate(self.operations):
            own_args, own_kwargs = self._share((args, kwargs), member)
            results.append(operation(*own_args, **own_kwargs))
        return join(results) if isinstance(results[0], Tensor) else _same(results)

    def _share(self, arguments: Any, member: int) -> Any:
        def pick(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            return x[member] if x.dim() == 3 else x.chunk(len(self.operations), 1)[member]

        return map_aggregate(arguments, pick)


def _same(results: list[Any]) -> Any:
    """A result that is not a tensor can be shared only if it is a shape or a part of one."""
    if not isinstance(results[0], int | torch.Size):
        raise TypeError(f"a {type(results[0]).__name__} cannot be stacked")
    return results[0]


class Affine(nn.Module):
    def __init__(self, layers: Sequence[Any], table: ParameterBuffer) -> None:
        super().__init__()
        self.members = len(layers)
        self.weight = table.stack([layer.weight for layer in layers])
        self.bias = None if layers[0].bias is None else table.stack([layer.bias for layer in layers])

    def flat_bias(self) -> Tensor | None:
        return None if self.bias is None else self.bias.flatten()


class Linear(Affine):
    def forward(self, x: Tensor) -> Tensor:
        return dense.multiply(x, self.weight, self.bias)


class BatchNorm(Affine):
    def __init__(self, layers: Sequence[Any], table: ParameterBuffer) -> None:
        super().__init__(layers, table)
        self.momentum, self.eps = layers[0].momentum, layers[0].eps
        self.mean, self.variance = (_share_buffer(layers, name) for name in ("running_mean", "running_var"))

    def forward(self, x: Tensor) -> Tensor:
        wide = x if x.dim() == 4 else x.transpose(0, 1).flatten(1)
        weight, bias = self.weight.flatten(), self.flat_bias()
        y = F.batch_norm(wide, self.mean, self.variance, weight, bias, self.training, self.momentum, self.eps)
        return y if x.dim() == 4 else y.unflatten(1, (self.members, -1)).transpose(0, 1)


def _share_buffer(layers: Sequence[nn.Module], name: str) -> Tensor:
    whole = torch.cat([getattr(layer, name) for layer in layers])
    for layer, part in zip(layers, whole.chunk(len(layers)), strict=True):
        setattr(layer, name, part)
    return whole


class Dropout(nn.Module):
    """Draws one member's mask and gives it to all, as their common seed demands."""

    def __init__(self, members: int, rate: float, whole_channels: bool = False) -> None:
        super().__init__()
        self.members, self.rate, self.whole_channels = members, rate, whole_channels

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.rate):
            return x
        if x.dim() == 3:
            return x * self._mask(x, x.shape[1:])
        members: Tensor = x.permute(0, 2, 3, 1).unflatten(3, (self.members, -1))
        area = (1, 1) if self.whole_channels else x.shape[2:]
        return (members * self._mask(x, (len(x), *area, 1, members.shape[4]))).flatten(3).permute(0, 3, 1, 2)

    def _mask(self, x: Tensor, shape: Sequence[int]) -> Tensor:
        scale = 1 / (1 - self.rate) if self.rate < 1 else 0
        return torch.rand(shape, device=x.device).ge_(self.rate).to(x.dtype).mul_(scale)


class Flatten(nn.Module):
    def __init__(self, members: int) -> None:
        super().__init__()
        self.members = members

    def forward(self, x: Tensor) -> Tensor:
        return x if x.dim() == 3 else x.reshape(len(x), self.members, -1).transpose(0, 1)
