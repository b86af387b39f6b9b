"""One module for max, avg, Avg-TopK, T-Max-Avg and alpha: each mixes a window's maximum with its top-K mean.

Among tied values, the one that comes first in reading order ranks highest, as in torch's max pooling.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from poolbench import kernels
from poolbench.operators.rank_kernel import Activation, even_windows, pool
from poolbench.plugin import Geometry, InputError

SMALL_WINDOW = 25
"""Up to this many values, comparing every pair is faster than sorting."""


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


class RankPool(nn.Module):
    """Applies each of `mixes` to an equal share of the channels, so that one call serves a whole cohort."""

    def __init__(self, geometry: Geometry, mixes: Sequence[Mix]) -> None:
        super().__init__()
        self.geometry, self.mixes = geometry, tuple(mixes)
        self._tables: dict[tuple[object, ...], Tensor] = {}
        if geometry.size:
            self.rows(geometry.size, geometry.size)

    def rows(self, height: int, width: int) -> list[tuple[float, int, float, int]]:
        return [mix.row(self.geometry.side(height), self.geometry.side(width)) for mix in self.mixes]

    def forward(self, x: Tensor, activation: Activation | None = None) -> Tensor:
        """Pool `x`, or `activation(x)`."""
        geometry, (height, width) = self.geometry, x.shape[2:]
        geometry.output(min(height, width))
        values = geometry.side(height) * geometry.side(width)
        rows = self.rows(height, width)
        peak, k, threshold, _ = rows[0]
        plain = rows == [rows[0]] * len(rows) and threshold == math.inf and k in (1, values)
        native = plain and peak in (0, 1)
        fuses = activation == "relu" or (activation == "tanh" and x.dtype != torch.float64)
        wanted = 1 < values <= SMALL_WINDOW and geometry.stride**2 <= SMALL_WINDOW and (fuses or not native)
        windows = even_windows(geometry, height, width) if wanted and kernels.serves(x) else None
        if activation and not (windows and fuses):
            x, activation = getattr(x, activation)(), None
        if windows:
            return pool(x, self._table(x, rows), windows, activation)
        if native:
            return peak_pool(x, geometry) if peak else mean_pool(x, geometry)
        if plain:
            return peak * peak_pool(x, geometry) + (1 - peak) * mean_pool(x, geometry)
        return geometry.reduce(x, partial(mix_windows, table=self._table(x, rows)))

    def _table(self, x: Tensor, rows: list[tuple[float, int, float, int]]) -> Tensor:
        """4×C×1×1×1. Kept, because making it would wait for the GPU at every step."""
        key = (x.shape[1], x.device, x.dtype, *rows)
        if key in self._tables:
            return self._tables[key]
        table = torch.tensor(rows, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device)
        table = table.T[:, :, None].expand(-1, -1, x.shape[1] // len(rows)).reshape(4, -1, 1, 1, 1).contiguous()
        if not torch.compiler.is_compiling() and not torch.is_inference_mode_enabled():
            self._tables[key] = table
        return table

    def extra_repr(self) -> str:
        return ", ".join(map(str, (*self.mixes, self.geometry)))


def peak_pool(x: Tensor, geometry: Geometry) -> Tensor:
    if geometry.size:
        return F.max_pool2d(x, geometry.size, geometry.stride, geometry.padding, ceil_mode=geometry.ceil_mode)
    # torch's adaptive pooling has no deterministic backward on CUDA.
    return geometry.reduce(x, lambda window: window.max(-1).values)


def mean_pool(x: Tensor, geometry: Geometry) -> Tensor:
    if geometry.size:
        return F.avg_pool2d(x, geometry.size, geometry.stride, geometry.padding, geometry.ceil_mode, False)
    return geometry.reduce(x, lambda window: window.mean(-1))


def ranked(window: Tensor) -> tuple[Tensor, Tensor]:
    """A window's values, perhaps reordered, and the rank of each; 0 is the largest."""
    places = torch.arange(window.shape[-1], device=window.device)
    if len(places) > SMALL_WINDOW:
        return window.sort(dim=-1, descending=True, stable=True).values, places
    values = window.detach()
    rank = torch.zeros_like(values)
    for place, rival in enumerate(values.split(1, -1)):
        # Counting in floats, where a tie is 1 only for later places, is several times faster than in booleans.
        rank += ((rival - values).nan_to_num().sign() + (places > place).to(rank.dtype)).clamp(0, 1)
    return window, rank


def mix_windows(window: Tensor, table: Tensor) -> Tensor:
    """The definition, for any device."""
    peak, k, threshold, needed = table.unbind()
    k, needed = k.clamp(max=window.shape[-1]), needed.clamp(max=window.shape[-1])
    values, rank = ranked(window)
    peak = torch.where((values >= threshold).sum(-1, keepdim=True) >= needed, 1, peak)
    share = peak * (rank == 0) + (1 - peak) / k * (rank < k)
    return (share * torch.where(share > 0, values, 0)).sum(-1).to(window.dtype)
