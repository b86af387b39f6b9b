"""Layers that compute for all M members of a cohort at once.

Between them, maps are N×(M·C)×H×W in channels_last, and vectors are M×N×F.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.node import map_aggregate

from poolbench.engine import dense, narrow_conv, winograd
from poolbench.engine.table import Table
from poolbench.plugin import Geometry

_PADDINGS: dict[object, int] = {(0, 0): 0, "valid": 0, (1, 1): 1, "same": 1}
_LEAST_IMAGES = 4
"""Fewer, as in a check of the network, do not repay building a convolution's kernels."""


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


class _Affine(nn.Module):
    def __init__(self, layers: Sequence[Any], table: Table) -> None:
        super().__init__()
        self.members = len(layers)
        self.weight = table.stack([layer.weight for layer in layers])
        self.bias = None if layers[0].bias is None else table.stack([layer.bias for layer in layers])

    def flat_bias(self) -> Tensor | None:
        return None if self.bias is None else self.bias.flatten()


class Linear(_Affine):
    def forward(self, x: Tensor) -> Tensor:
        return dense.multiply(x, self.weight, self.bias)


class Conv(_Affine):
    """A grouped convolution; or, on the images that all members share, one dense convolution M times as wide."""

    def __init__(self, layers: Sequence[nn.Conv2d], table: Table, shared_input: bool) -> None:
        super().__init__(layers, table)
        layer = layers[0]
        self.stride, self.padding, self.dilation = layer.stride, layer.padding, layer.dilation
        self.groups = 1 if shared_input else len(layers) * layer.groups
        is_dense = not shared_input and (layer.dilation, layer.groups) == ((1, 1), 1)
        self.margins = layer.padding if is_dense and isinstance(layer.padding, tuple) else ()
        usual = is_dense and layer.stride == (1, 1)
        plain = (layer.dilation, layer.groups, layer.stride[0]) == ((1, 1), 1, layer.stride[1])
        self.narrow_padding = layer.padding if plain and isinstance(layer.padding, tuple) else None
        self.tiled_padding = _PADDINGS.get(layer.padding) if usual and layer.kernel_size == (3, 3) else None

    def forward(self, x: Tensor, windows: tuple[int, int, int] | None = None) -> Tensor:
        """`windows` is the size, stride and padding of those that alone read the result. It may end where they do."""
        weight = self.weight.permute(0, 1, 3, 4, 2)
        if self._covers(*x.shape[2:]):  # a matrix product, with the taps that lie on the map
            (top, left), (height, width) = self.margins, x.shape[2:]
            weight = weight[:, :, top : top + height, left : left + width] if top or left else weight
            vectors = x.unflatten(1, (self.members, -1)).permute(1, 0, 3, 4, 2).flatten(2)
            return dense.multiply(vectors, weight.flatten(2), self.bias).transpose(0, 1).flatten(1)[..., None, None]
        x, padding = x.contiguous(memory_format=torch.channels_last), self.tiled_padding
        repays = len(x) >= _LEAST_IMAGES
        if repays and padding is not None and winograd.pays(x, weight, size := _read_size(x, padding, windows)):
            biases = [None] * self.members if self.bias is None else self.bias.unbind()
            members = zip(split(x, [weight.shape[-1]] * self.members), weight.unbind(), biases, strict=True)
            return join([winograd.convolve(*member, padding, size) for member in members])
        weight = weight.flatten(0, 1).permute(0, 3, 1, 2)
        if repays and self.narrow_padding and narrow_conv.pays(x, weight, self.stride[0]):
            return narrow_conv.convolve(x, weight, self.flat_bias(), self.stride[0], self.narrow_padding, self.groups)
        return F.conv2d(x, weight, self.flat_bias(), self.stride, self.padding, self.dilation, self.groups)

    def _covers(self, *extents: int) -> bool:
        """Whether the filter takes one position, at which it covers the whole map."""
        axes = zip(extents, self.weight.shape[3:], self.margins, self.stride, strict=False)
        return bool(self.margins) and all(n + pad <= k and n + 2 * pad - k < step for n, k, pad, step in axes)


def _read_size(x: Tensor, padding: int, windows: tuple[int, int, int] | None) -> list[int]:
    """Of a 3×3 convolution's result."""
    extents = [extent + 2 * padding - 2 for extent in x.shape[2:]]
    return [Geometry(*windows).bounds(extent)[-1][1] for extent in extents] if windows else extents


class BatchNorm(_Affine):
    def __init__(self, layers: Sequence[Any], table: Table) -> None:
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
