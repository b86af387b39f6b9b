"""One module for max, avg, Avg-TopK, T-Max-Avg and alpha: each mixes a window's maximum with its top-K mean."""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from poolbench.operators.ranking import ranked
from poolbench.operators.torch_pooling import avg_pool, max_pool
from poolbench.plugin import Geometry, InputError, WindowPool, WindowRun, at_least_float32


def default_k(values: int) -> int:
    return math.ceil(3 * values / 8)


class MixValues(NamedTuple):
    """A mix's numbers for windows of one size. Two mixes that are the same function have the same numbers."""

    max_share: float
    k: int
    threshold: float
    needed: int
    """How many of a window's values must reach the threshold for the maximum to be taken alone."""


@dataclass(frozen=True)
class Mix:
    """With a window's values sorted as Y₁ ≥ Y₂ ≥ …, the result is `max_share`·Y₁ + (1 − `max_share`)·mean(Y₁…Y_K).

    Where the window reaches `threshold`, it is Y₁ alone.
    """

    max_share: float = 0.0
    k: int | Literal["all", "default"] = "all"
    threshold: float = math.inf
    condition: Literal["max", "all"] = "max"

    def for_window(self, height: int, width: int) -> MixValues:
        values = height * width
        k = values if self.k == "all" else default_k(values) if self.k == "default" else self.k
        if k > values:
            noun = "value" if values == 1 else "values"
            raise InputError(f"k = {k}, but a {height}×{width} window holds {values} {noun}")
        if k == 1 or self.max_share == 1:
            return MixValues(1.0, 1, math.inf, 1)
        return MixValues(self.max_share, k, self.threshold, k if self.condition == "all" else 1)


def mix_ranks(window: Tensor, max_share: Tensor, k: Tensor, threshold: Tensor, needed: Tensor) -> Tensor:
    """Compute a `Mix` on N×C×h×w×n windows, giving N×C×h×w values.

    The other arguments are the fields of `MixValues`, each one number or shaped C×1×1×1. A border window may hold
    fewer than K values, and then all of them count.
    """
    k, needed = k.clamp(max=window.shape[-1]), needed.clamp(max=window.shape[-1])
    values, rank = ranked(window)
    max_share = torch.where((values >= threshold).sum(-1, keepdim=True) >= needed, 1, max_share)
    top_share = (1 - max_share) / k
    share = torch.where(rank < 1, max_share + top_share, torch.where(rank < k, top_share, 0))
    # A value with no share is masked, not multiplied by 0, so that an infinite one does not give NaN.
    return (share * torch.where(share > 0, values, 0)).sum(-1)


class RankPool(WindowPool):
    def __init__(self, geometry: Geometry, mix: Mix) -> None:
        super().__init__(geometry)
        self.mix = mix
        if not geometry.output_size:
            mix.for_window(geometry.size, geometry.size)  # refuses a K that is too large

    def mix_values(self, height: int, width: int) -> MixValues:
        """For a map of this size."""
        return self.mix.for_window(self.geometry.side(height), self.geometry.side(width))

    def alpha(self, height: int, width: int) -> float | None:
        """α, if on a map of this size the mix is α·max + (1 − α)·avg, which torch's own layers compute."""
        mix, values = self.mix_values(height, width), self.geometry.side(height) * self.geometry.side(width)
        return mix.max_share if mix.threshold == math.inf and mix.k in (1, values) else None

    def weights_for(self, x: Tensor) -> dict[str, Tensor]:
        dtype, numbers = torch.promote_types(x.dtype, torch.float32), self.mix_values(*x.shape[2:])._asdict()
        return {name: x.new_full([1], number, dtype=dtype) for name, number in numbers.items()}

    def reduce_region(self, window: Tensor, rows: WindowRun, columns: WindowRun, /, **weights: Tensor) -> Tensor:
        return mix_ranks(window, **weights).to(window.dtype)

    def pool(self, x: Tensor) -> Tensor:
        self.geometry.output(min(x.shape[2:]))  # refuses a map that is smaller than the window
        alpha = self.alpha(*x.shape[2:])
        if alpha is None:
            return super().pool(x)
        if alpha in (0, 1):
            return max_pool(x, self.geometry) if alpha else avg_pool(x, self.geometry)
        wide = at_least_float32(x)
        return (alpha * max_pool(wide, self.geometry) + (1 - alpha) * avg_pool(wide, self.geometry)).to(x.dtype)

    def extra_repr(self) -> str:
        return f"{self.mix}, {self.geometry}"
