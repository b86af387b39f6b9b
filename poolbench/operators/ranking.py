"""The order of a window's values. Among ties the first in reading order ranks highest, as in torch's max pooling."""

import math

import numpy as np
import torch
from torch import Tensor

from poolbench.operators.torch_pooling import is_exporting

_MOST_COMPARED = 25
"""Up to this many values, comparing every pair is faster than sorting."""


class WeighsByRank:
    """Marks an operator whose result is the sum of a window's sorted values, each with a fixed weight."""


def ranked(window: Tensor) -> tuple[Tensor, Tensor]:
    """A window's values, perhaps reordered, and the rank of each; 0 is the largest."""
    places = torch.arange(window.shape[-1], device=window.device)
    if is_exporting():
        # ONNX has no stable sort. The order among ties decides only where the gradient goes, not the values.
        return window.topk(len(places)).values, places
    if len(places) > _MOST_COMPARED:
        return window.gather(-1, _order(window.detach())), places
    values = window.detach()
    rank = torch.zeros_like(values)
    for place, rival in enumerate(values.split(1, -1)):
        rank = rank + torch.where(places > place, rival >= values, rival > values)
    return window, rank


def _order(values: Tensor) -> Tensor:
    """On a CPU, NumPy's vectorised sort of whole numbers is ten times as fast as torch's stable sort."""
    is_traced = torch.compiler.is_compiling() or torch._C._is_tracing() or torch._C._are_functorch_transforms_active()
    if is_traced or not (type(values) is Tensor and values.is_cpu and values.dtype == torch.float32):
        return values.argsort(dim=-1, descending=True, stable=True)
    bits = (0 - values).nan_to_num_(-math.inf, math.inf, -math.inf).view(torch.int32).contiguous().numpy()
    keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).astype(np.int64)  # in the order of the floats
    keys <<= 32
    keys |= np.arange(keys.shape[-1])
    keys.sort()
    return torch.from_numpy(keys).bitwise_and_(0xFFFFFFFF)
