"""torch's own max and average pooling, for any geometry, in the forms that are right and repeatable on each device."""

import torch
import torch.nn.functional as F
from torch import Tensor

from poolbench.plugin import Geometry, at_least_float32


def is_exporting() -> bool:
    """Whether torch.export or the older, tracing ONNX exporter is running. ONNX lacks some of torch's operations."""
    if torch.compiler.is_compiling():
        # In torch 2.11, `torch.compiler.is_exporting()` is also true under `torch.compile`.
        return torch.compiler._is_exporting_flag
    return torch._C._is_tracing() and torch.onnx.is_in_onnx_export()


def max_pool(x: Tensor, geometry: Geometry) -> Tensor:
    if not geometry.output_size:
        return F.max_pool2d(x, geometry.size, geometry.stride, geometry.padding, ceil_mode=geometry.ceil_mode)
    if _is_global_in_channels_last(x, geometry):
        return _in_channels_last(F.max_pool2d(x, x.shape[2:]))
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
    elif _is_global_in_channels_last(x, geometry):
        pooled = (wide.permute(0, 2, 3, 1).sum((1, 2)) / (x.shape[2] * x.shape[3]))[..., None, None]
    elif x.is_cpu and not is_exporting():
        pooled = F.adaptive_avg_pool2d(wide, geometry.output_size)
    else:
        pooled = geometry.reduce(wide, lambda window: window.mean(-1))
    return pooled.to(x.dtype)


def _is_global_in_channels_last(x: Tensor, geometry: Geometry) -> bool:
    """For a channels_last map on a CPU, torch's adaptive pooling is slower than a fixed window or a sum."""
    return geometry.output_size == 1 and x.is_cpu and x.dim() == 4 and x.stride(1) == 1 and not is_exporting()


def _in_channels_last(pooled: Tensor) -> Tensor:
    """Both layouts fit N×C×1×1. Through these views its gradient has the strides by which torch knows channels_last."""
    return pooled.permute(0, 2, 3, 1).flatten(1)[..., None, None]
