"""Several `RankPool`s as one module, so that one call pools for a whole cohort."""

from collections.abc import Sequence

import torch
from torch import Tensor

from poolbench.operators.rank_pool import MixValues, RankPool, mix_ranks
from poolbench.plugin import WindowPool, WindowRun


class RankPools(WindowPool):
    """Applies each of `pools`, which have one geometry, to an equal share of the channels."""

    def __init__(self, pools: Sequence[RankPool]) -> None:
        super().__init__(pools[0].geometry)
        self.pools = tuple(pools)
        self._tables: dict[tuple[object, ...], Tensor] = {}

    def table(self, x: Tensor) -> Tensor:
        """4×C: the `MixValues` of each channel. It is kept, because making it would wait for the GPU at every step."""
        if (key := (x.shape[1:], x.device, x.dtype)) in self._tables:
            return self._tables[key]
        rows = [list(pool.mix_values(*x.shape[2:])) for pool in self.pools]
        table = torch.tensor(rows, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device)
        table = table.T[:, :, None].expand(-1, -1, x.shape[1] // len(rows)).reshape(4, -1).contiguous()
        if not torch.compiler.is_compiling() and not torch.is_inference_mode_enabled():
            self._tables[key] = table
        return table

    def is_max_or_avg(self, x: Tensor) -> bool:
        return self._are_alike(x) and self.pools[0].alpha(*x.shape[2:]) in (0, 1)

    def weights_for(self, x: Tensor) -> dict[str, Tensor]:
        return dict(zip(MixValues._fields, self.table(x)[..., None, None, None], strict=True))

    def reduce_region(self, window: Tensor, rows: WindowRun, columns: WindowRun, /, **weights: Tensor) -> Tensor:
        return mix_ranks(window, **weights).to(window.dtype)

    def pool(self, x: Tensor) -> Tensor:
        return self.pools[0].pool(x) if self._are_alike(x) else super().pool(x)

    def _are_alike(self, x: Tensor) -> bool:
        first, *others = (pool.mix_values(*x.shape[2:]) for pool in self.pools)
        return all(other == first for other in others)
