"""Winograd's algorithm for a frozen backbone, whose filters need to be transformed only once."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from poolbench.fast.convolutions import winograd

_USUAL_IMAGES = 16
"""The algorithm is chosen for a batch of this many, so that an image's features do not depend on its batch."""
_MOST_VALUES = 2**26
"""In transformed filters, which are four times as large as the layers' own."""


class FrozenConvolutions(TorchFunctionMode):
    """In the block, the 3×3 convolutions with these weights take a quarter of the multiplications."""

    def __init__(self, frozen: Collection[Tensor]) -> None:
        super().__init__()
        self._frozen, self._filters, self._values = frozen, dict[Tensor, Tensor](), 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.conv2d and args[3:] == ((1, 1), (1, 1), (1, 1), 1):  # stride, padding, dilation, groups
            x, weight, bias = args[:3]
            if x.dim() == 4 and (filters := self._filters_for(x, weight)) is not None:
                return winograd.apply_filters(x.permute(0, 2, 3, 1).contiguous(), filters, bias, 1, x.shape[2:])
        return function(*args, **(kwargs or {}))

    def _filters_for(self, x: Tensor, weight: Tensor) -> Tensor | None:
        if weight not in self._frozen or weight.shape[2:] != (3, 3) or torch.get_num_threads() > 1:
            return None
        taps = weight.permute(0, 2, 3, 1)
        if not winograd.pays(x[:1].expand(_USUAL_IMAGES, -1, -1, -1), taps, x.shape[2:]):
            return None
        if weight not in self._filters and self._values < _MOST_VALUES:
            self._filters[weight] = winograd.transform_filters(taps)
            self._values += self._filters[weight].numel()
        return self._filters.get(weight)
