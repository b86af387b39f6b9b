"""Several `RankPool`s as one module, so that one call pools for a whole cohort."""

import math
from collections.abc import Sequence
from functools import cache, partial

import torch
from torch import Tensor

from poolbench.fast.kernels.formulas import Activation, Formula, find_formula
from poolbench.fast.kernels.pooling import Sorted
from poolbench.fast.kernels.sorting import RankWeights, weights_of
from poolbench.operators.rank_pool import MixValues, RankPool, mix_ranks
from poolbench.plugin import WindowPool, WindowRun

_EXAMPLES = ((0, 2, 0.7, 1), (0.5, 99, math.inf, 1), (0, 3, 0.1, 3), (0.9, 1, math.inf, 1), (0, 99, math.inf, 1))
"""The `MixValues` of five channels, on which a formula is checked."""


class RankPools(WindowPool):
    """Applies each of `pools`, which have one geometry, to an equal share of the channels."""

    def __init__(self, pools: Sequence[RankPool]) -> None:
        super().__init__(pools[0].geometry)
        self.pools = tuple(pools)
        self._tables: dict[tuple[object, ...], Tensor] = {}

    def table(self, x: Tensor) -> Tensor:
        """4×C: the `MixValues` of each channel. It is kept, because making it would wait for the GPU at every step.

        If all channels have the same values, those are constants of the kernel, and the table is 0×C.
        """
        if (key := (x.shape[1:], x.device, x.dtype)) in self._tables:
            return self._tables[key]
        rows = [list(pool.mix_values(*x.shape[2:])) for pool in self.pools]
        table = torch.tensor(rows, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device)
        table = table.T[:, :, None].expand(-1, -1, x.shape[1] // len(rows)).reshape(4, -1).contiguous()
        table = table[:0] if self._are_alike(x) else table
        if not torch.compiler.is_compiling() and not torch.is_inference_mode_enabled():
            self._tables[key] = table
        return table

    def is_max_or_avg(self, x: Tensor) -> bool:
        return self._are_alike(x) and self.pools[0].alpha(*x.shape[2:]) in (0, 1)

    def weights_for(self, x: Tensor) -> dict[str, Tensor]:
        return dict(zip(MixValues._fields, self.table(x)[..., None, None, None], strict=False))

    def formula(self, x: Tensor, values: int, activation: Activation | None) -> Formula:
        """For windows of `x` that hold so many values."""
        mix = self.pools[0].mix_values(*x.shape[2:]) if self._are_alike(x) else None
        return _formula(mix, values, activation, torch.promote_types(x.dtype, torch.float32))

    def sorted(self, x: Tensor) -> Sorted | None:
        """For one window that covers `x`. None if no pool needs the values in order."""
        if all(pool.alpha(*x.shape[2:]) is not None for pool in self.pools):
            return None
        return Sorted(tuple(_rank_weights(pool.mix_values(*x.shape[2:]), x.shape[2:].numel()) for pool in self.pools))

    def reduce_region(self, window: Tensor, rows: WindowRun, columns: WindowRun, /, **weights: Tensor) -> Tensor:
        return mix_ranks(window, **weights).to(window.dtype)

    def pool(self, x: Tensor) -> Tensor:
        return self.pools[0].pool(x) if self._are_alike(x) else super().pool(x)

    def _are_alike(self, x: Tensor) -> bool:
        first, *others = (pool.mix_values(*x.shape[2:]) for pool in self.pools)
        return all(other == first for other in others)


@cache
def _formula(mix: MixValues | None, values: int, activation: Activation | None, dtype: torch.dtype) -> Formula:
    """Without a `mix`, each channel has its own."""
    examples = torch.tensor(_EXAMPLES, dtype=dtype)
    weights = {} if mix else dict(zip(MixValues._fields, examples.T[..., None, None, None], strict=True))
    like = torch.empty(1, len(examples), 1, 1, values, dtype=dtype)
    return find_formula(partial(_mix_alike, mix) if mix else mix_ranks, weights, like, activation)


def _rank_weights(mix: MixValues, values: int) -> RankWeights:
    usual, reached = (weights_of(partial(_mix_alike, mix._replace(threshold=t)), values) for t in (math.inf, -math.inf))
    return RankWeights(usual, reached, mix.needed, mix.threshold)


def _mix_alike(mix: MixValues, window: Tensor) -> Tensor:
    """As `RankPool.pool`, it ranks the values only if it must."""
    if mix.threshold < math.inf or 1 < mix.k < window.shape[-1]:
        return mix_ranks(window, *(window.new_tensor(number) for number in mix))
    if mix.k == 1 or not mix.max_share:
        return window.max(-1).values if mix.k == 1 else window.mean(-1)
    return mix.max_share * window.max(-1).values + (1 - mix.max_share) * window.mean(-1)
