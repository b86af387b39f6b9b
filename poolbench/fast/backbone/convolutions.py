"""Winograd's algorithm for a frozen backbone, whose filters need to be transformed only once."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from poolbench.fast.convolutions import products
from poolbench.fast.convolutions.winograd import Winograd
from poolbench.fast.fusion.chain import Chain

_USUAL_IMAGES = 16
"""The algorithm is chosen for a batch of this many, so that an image's features do not depend on its batch."""
_MOST_VALUES = 2**26
"""In transformed filters, which are four times as large as the layers' own."""


@dataclass(frozen=True)
class _Prepared(Winograd):
    """Its first weight is the transformed filters."""

    def transformed(self, weight: Tensor) -> Tensor:
        return weight


class FrozenConvolutions(TorchFunctionMode):
    """In the block, the 3×3 convolutions with these weights take a quarter of the multiplications."""

    def __init__(self, frozen: Collection[Tensor]) -> None:
        super().__init__()
        self._frozen, self._filters, self._values = frozen, dict[Tensor, Tensor](), 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.conv2d and args[3:] == ((1, 1), (1, 1), (1, 1), 1):  # stride, padding, dilation, groups
            x, weight, bias = args[:3]
            if x.dim() == 4 and (y := self._convolve(x, weight, bias)) is not None:
                return y
        return function(*args, **(kwargs or {}))

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
        if (
            weight not in self._frozen
            or torch.get_num_threads() > 1
            or x.dtype != weight.dtype
            or not products.serves(x)
        ):
            return None
        taps, (_, channels, height, width) = weight.permute(0, 2, 3, 1)[None], x.shape
        arguments = (height, width, channels), tuple(taps.shape), 1, (1, 1), (height, width), bias is not None
        if channels != taps.shape[4] or not (stage := Winograd(*arguments)).pays(_USUAL_IMAGES):
            return None
        if weight not in self._filters:
            if self._values >= _MOST_VALUES:
                return None
            self._filters[weight] = stage.transformed(taps.contiguous())
            self._values += self._filters[weight].numel()
        weights = [self._filters[weight], *([] if bias is None else [bias.detach()])]
        return Chain(stage.shape, [_Prepared(*arguments)])(x.detach(), [weights])[0]
