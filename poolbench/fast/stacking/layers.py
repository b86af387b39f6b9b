"""Layers that compute for all M trials of a cohort at once.

Between them, maps are N×(M·C)×H×W in channels_last, and vectors are M×N×F.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.fx.node import map_aggregate

from poolbench.fast.stacking import batch_norm
from poolbench.fast.stacking.parameter_buffer import ParameterBuffer


def join(parts: Sequence[Tensor]) -> Tensor:
    """The trials' maps or vectors as one stacked value."""
    if parts[0].dim() == 2:
        return torch.stack(list(parts))
    if parts[0].dim() != 4:
        raise TypeError("only maps and vectors can be stacked")
    return torch.cat(list(parts), 1) if len(parts) > 1 else parts[0]


def split(x: Tensor, widths: list[int]) -> Sequence[Tensor]:
    """Divide a map by channels. Its gradient is put together in channels_last."""
    return [part.permute(0, 3, 1, 2) for part in x.permute(0, 2, 3, 1).split(widths, 3)] if len(widths) > 1 else [x]


class EachTrial(nn.Module):
    """Any operation, one trial at a time."""

    def __init__(self, operations: Sequence[Callable[..., Any]]) -> None:
        super().__init__()
        self.operations = tuple(operations)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        results = []
        for trial, operation in enumerate(self.operations):
            own_args, own_kwargs = self._share((args, kwargs), trial)
            results.append(operation(*own_args, **own_kwargs))
        return join(results) if isinstance(results[0], Tensor) else _same(results)

    def _share(self, arguments: Any, trial: int) -> Any:
        def pick(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            return x[trial] if x.dim() == 3 else x.chunk(len(self.operations), 1)[trial]

        return map_aggregate(arguments, pick)


class Arithmetic(EachTrial):
    """An elementwise operation. Only an operand that is broadcast over channels keeps it from serving all at once."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        tensors = [each for each in (*args, *kwargs.values()) if isinstance(each, Tensor)]
        if len({(each.dim(), each.shape[1]) for each in tensors}) > 1:
            return super().forward(*args, **kwargs)
        return self.operations[0](*args, **kwargs)


def _same(results: list[Any]) -> Any:
    """A result that is not a tensor can be shared only if it is a shape or a part of one."""
    if not isinstance(results[0], int | torch.Size):
        raise TypeError(f"a {type(results[0]).__name__} cannot be stacked")
    return results[0]


class Affine(nn.Module):
    """The base of the layers that have a weight and perhaps a bias."""

    def __init__(self, layers: Sequence[Any], buffer: ParameterBuffer) -> None:
        super().__init__()
        self.trials = len(layers)
        self.weight = buffer.stack([layer.weight for layer in layers])
        self.weight_gradient = buffer.leaves[id(self.weight)][1]
        self.bias = None if layers[0].bias is None else buffer.stack([layer.bias for layer in layers])

    def flat_bias(self) -> Tensor | None:
        return None if self.bias is None else self.bias.flatten()

    def multiply(self, x: Tensor, weight: Tensor) -> Tensor:
        """Each trial's dense layer: M×N×F vectors and M×G×F weights give M×N×G, to which the bias is added."""
        # In this order, the weight's gradient comes out in the weight's own layout.
        return (torch.bmm(weight, x.mT) if self.bias is None else torch.baddbmm(self.bias[..., None], weight, x.mT)).mT


class Linear(Affine):
    def forward(self, x: Tensor) -> Tensor:
        return self.multiply(x, self.weight)


class BatchNorm(Affine):
    """Follows the mode of the first trial's layer, which its network may keep in evaluation during training."""

    def __init__(self, layers: Sequence[Any], buffer: ParameterBuffer) -> None:
        super().__init__(layers, buffer)
        self.layers = tuple(layers)
        names = "running_mean", "running_var", "num_batches_tracked"
        self.mean, self.variance, self.batches_seen = (_share_buffer(layers, name) for name in names)

    @property
    def is_training(self) -> bool:
        return bool(self.layers[0].training)

    def table(self, count: int, moments: Tensor | None) -> list[Tensor]:
        """The weight of a `Pointwise` stage. In training, `moments` are those of `count` values in each channel."""
        layer, mean, variance = self.layers[0], self.mean, self.variance
        if self.is_training:
            assert moments is not None
            mean, variance = moments.unbind()
            batch_norm.update((self.mean, self.variance), mean.detach(), variance.detach(), count, layer.momentum)
            self.batches_seen.add_(1)
        shift = torch.zeros_like(mean) if self.bias is None else self.bias.flatten()
        return [torch.stack([mean, self.weight.flatten() * (variance + layer.eps).rsqrt(), shift])]

    def forward(self, x: Tensor) -> Tensor:
        layer, wide = self.layers[0], x if x.dim() == 4 else x.transpose(0, 1).flatten(1)
        if layer.training:
            self.batches_seen.add_(1)
        weight, bias = self.weight.flatten(), self.flat_bias()
        if layer.training and batch_norm.is_needed(x):
            return batch_norm.batch_norm(x, (self.mean, self.variance), weight, bias, layer.momentum, layer.eps)
        y = F.batch_norm(wide, self.mean, self.variance, weight, bias, layer.training, layer.momentum, layer.eps)
        return y if x.dim() == 4 else y.unflatten(1, (self.trials, -1)).transpose(0, 1)


def _share_buffer(layers: Sequence[nn.Module], name: str) -> Tensor:
    """The layers' buffers of this name as one vector, of which each becomes a view."""
    buffers = [layer.get_buffer(name) for layer in layers]
    whole = torch.stack(buffers)
    for buffer, part in zip(buffers, whole, strict=True):
        buffer.data = part
    return whole.flatten()


class Dropout(nn.Module):
    """Has torch draw the mask that one trial would get alone, and gives it to all, since they share their seed."""

    def __init__(self, trials: int, rate: float, whole_channels: bool) -> None:
        super().__init__()
        self.trials, self.rate, self.whole_channels = trials, rate, whole_channels

    def forward(self, x: Tensor) -> Tensor:
        if x.dim() == 3:
            return x * F.dropout(x.new_ones(x.shape[1:]), self.rate)
        images, channels = len(x), x.shape[1] // self.trials
        if self.whole_channels:
            mask = F.dropout2d(x.new_ones(images, channels, 1, 1), self.rate)
        else:
            mask = F.dropout(x.new_ones(images, channels, *x.shape[2:]), self.rate)
        by_trial: Tensor = x.permute(0, 2, 3, 1).unflatten(3, (self.trials, channels))
        return (by_trial * mask.permute(0, 2, 3, 1).contiguous().unsqueeze(3)).flatten(3).permute(0, 3, 1, 2)


class Flatten(nn.Module):
    def __init__(self, trials: int) -> None:
        super().__init__()
        self.trials = trials

    def forward(self, x: Tensor) -> Tensor:
        return x if x.dim() == 3 else x.reshape(len(x), self.trials, -1).transpose(0, 1)
