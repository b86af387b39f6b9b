"""torch's own max and average pooling, for any geometry, in the forms that are right and repeatable on each device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from poolbench.plugin import Geometry, at_least_float32


def is_exporting() -> bool:
    """Whether torch.export or the older, tracing ONNX exporter is running. ONNX lacks some of torch's operations."""
    if torch.compiler.is_compiling():
        return torch.compiler.is_exporting()
    return torch._C._is_tracing() and torch.onnx.is_in_onnx_export()


def max_pool(x: Tensor, geometry: Geometry) -> Tensor:
    if not geometry.output_size:
        return F.max_pool2d(x, geometry.size, geometry.stride, geometry.padding, ceil_mode=geometry.ceil_mode)
    # On a CPU, fixed windows would be a little faster alone, but are four times slower in front of a flatten.
    if x.is_cpu and not is_exporting():
        pooled: Tensor = F.adaptive_max_pool2d(x, geometry.output_size)
        return pooled
    # torch's adaptive pooling has no deterministic backward on CUDA, and no counterpart in ONNX.
    return geometry.reduce(x, lambda window: window.max(-1).values)


def avg_pool(x: Tensor, geometry: Geometry) -> Tensor:
    wide = at_least_float32(x)
    if not geometry.output_size:
        if geometry.padding and not x.is_cpu:
            # In channels_last, CUDA's backward leaves out the padding (pytorch/pytorch#188344).
            wide = wide.contiguous()
        pooled = F.avg_pool2d(wide, geometry.size, geometry.stride, geometry.padding, geometry.ceil_mode, False)
    elif x.is_cpu and not is_exporting():
        pooled = F.adaptive_avg_pool2d(wide, geometry.output_size)
    else:
        pooled = geometry.reduce(wide, lambda window: window.mean(-1))
    return pooled.to(x.dtype)
