"""One module for max, avg, Avg-TopK, T-Max-Avg and alpha: each mixes a window's maximum with its top-K mean."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from poolbench.fast.kernels.formulas import Activation
from poolbench.fast.kernels.pooling import KernelPlan, WindowRun
from poolbench.operators.ranking import ranked
from poolbench.plugin import Geometry, InputError
from poolbench.plugin.window_pool import WindowPool


def default_k(values: int) -> int:
    return math.ceil(3 * values / 8)


@dataclass(frozen=True)
class Mix:
    """`peak`·Y₁ + (1 − `peak`)·mean(Y₁…Y_K), or Y₁ alone where the window reaches `threshold`."""

    peak: float = 0.0
    k: int | Literal["all", "default"] = "all"
    threshold: float = math.inf
    condition: Literal["max", "all"] = "max"

    def row(self, height: int, width: int) -> tuple[float, int, float, int]:
        """For a full window: peak, K, the threshold, and how many values must reach it.

        Two mixes that are the same function have the same row.
        """
        values = height * width
        k = values if self.k == "all" else default_k(values) if self.k == "default" else self.k
        if k > values:
            raise InputError(f"k = {k}, but a {height}×{width} window holds {values} value{'s' * (values > 1)}")
        if k == 1 or self.peak == 1:
            return 1.0, 1, math.inf, 1
        return self.peak, k, self.threshold, k if self.condition == "all" else 1


class RankPool(WindowPool):
    """Applies each of `mixes` to an equal share of the channels, so that one call serves a whole cohort."""

    def __init__(self, geometry: Geometry, mixes: Sequence[Mix]) -> None:
        super().__init__(geometry)
        self.mixes = tuple(mixes)
        self._tables: dict[tuple[object, ...], Tensor] = {}
        if geometry.size:
            self.rows(geometry.size, geometry.size)

    def rows(self, height: int, width: int) -> list[tuple[float, int, float, int]]:
        return [mix.row(self.geometry.side(height), self.geometry.side(width)) for mix in self.mixes]

    def table_for(self, x: Tensor) -> Tensor:
        """4×C. Kept, because making it would wait for the GPU at every step."""
        key = (x.shape[1:], x.device, x.dtype)
        if key in self._tables:
            return self._tables[key]
        rows = self.rows(*x.shape[2:])
        table = torch.tensor(rows, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device)
        table = table.T[:, :, None].expand(-1, -1, x.shape[1] // len(rows)).reshape(4, -1).contiguous()
        if not torch.compiler.is_compiling() and not torch.is_inference_mode_enabled():
            self._tables[key] = table
        return table

    def weights_for(self, x: Tensor) -> dict[str, Tensor]:
        return dict(zip(("peak", "k", "threshold", "needed"), self.table_for(x)[..., None, None, None], strict=True))

    def reduce_region(self, window: Tensor, rows: WindowRun, columns: WindowRun, /, **weights: Tensor) -> Tensor:
        """The definition."""
        peak, k, threshold, needed = weights.values()
        k, needed = k.clamp(max=window.shape[-1]), needed.clamp(max=window.shape[-1])
        values, rank = ranked(window)
        peak = torch.where((values >= threshold).sum(-1, keepdim=True) >= needed, 1, peak)
        each = (1 - peak) / k
        share = torch.where(rank < 1, peak + each, torch.where(rank < k, each, 0))
        return (share * torch.where(share > 0, values, 0)).sum(-1).to(window.dtype)

    def job(self, x: Tensor, activation: Activation | None) -> KernelPlan | None:
        """A kernel beats torch's own max and avg only if it also does the activation."""
        return super().job(x, activation) if activation or self._plain_peak(x) not in (0, 1) else None

    def plainly(self, x: Tensor) -> Tensor:
        self.geometry.output(min(x.shape[2:]))
        if (peak := self._plain_peak(x)) is None:
            return super().plainly(x)
        if peak in (0, 1):
            return peak_pool(x, self.geometry) if peak else mean_pool(x, self.geometry)
        return peak * peak_pool(x, self.geometry) + (1 - peak) * mean_pool(x, self.geometry)

    def _plain_peak(self, x: Tensor) -> float | None:
        """α, if every channel gets α·max + (1 − α)·avg."""
        height, width = x.shape[2:]
        rows, values = self.rows(height, width), self.geometry.side(height) * self.geometry.side(width)
        peak, k, threshold, _ = rows[0]
        return peak if rows == [rows[0]] * len(rows) and threshold == math.inf and k in (1, values) else None

    def extra_repr(self) -> str:
        return ", ".join(map(str, (*self.mixes, self.geometry)))


def peak_pool(x: Tensor, geometry: Geometry) -> Tensor:
    if geometry.size:
        return F.max_pool2d(x, geometry.size, geometry.stride, geometry.padding, ceil_mode=geometry.ceil_mode)
    # torch's fixed windows are a little faster alone, but four times slower in front of a flatten.
    if x.is_cpu:  # on CUDA, torch's adaptive pooling has no deterministic backward
        pooled: Tensor = F.adaptive_max_pool2d(x, geometry.output_size)
        return pooled
    return geometry.reduce(x, lambda window: window.max(-1).values)


def mean_pool(x: Tensor, geometry: Geometry) -> Tensor:
    if geometry.size:
        return F.avg_pool2d(x, geometry.size, geometry.stride, geometry.padding, geometry.ceil_mode, False)
    if x.is_cpu:
        return F.adaptive_avg_pool2d(x, geometry.output_size)
    return geometry.reduce(x, lambda window: window.mean(-1))
