"""Gated max-average pooling (Lee, Gallagher and Tu 2016)."""

import torch
from torch import Tensor, nn

from poolbench.plugin import Geometry, Operator, WindowPool, WindowRun

_ADAPTIVE_MASK = 4


class Gated(Operator):
    """s·max + (1 − s)·avg, where s = sigmoid(w·x) and w is a learned window-sized mask."""

    name = "gated"
    citation = "Lee, Gallagher and Tu 2016"
    windowed = True

    def build(self, channels: int, geometry: Geometry) -> nn.Module:
        return GatedPool(geometry)


class GatedPool(WindowPool):
    """With `output_size` the window's size is not known beforehand, so a 4×4 mask is stretched over it."""

    def __init__(self, geometry: Geometry) -> None:
        super().__init__(geometry)
        side = _ADAPTIVE_MASK if geometry.output_size else geometry.size
        self.mask = nn.Parameter(torch.zeros(side, side))

    def weights_for(self, x: Tensor) -> dict[str, Tensor]:
        return {"mask": self.mask}

    def reduce_region(self, window: Tensor, rows: WindowRun, columns: WindowRun, /, **weights: Tensor) -> Tensor:
        mask = weights["mask"]
        for dim, run in enumerate((rows, columns)):
            if not self.geometry.output_size:
                mask = mask.narrow(dim, run.skipped, run.length)
            else:
                mask = mask.index_select(
                    dim, torch.arange(run.length, device=mask.device) * _ADAPTIVE_MASK // run.length
                )
        return torch.lerp(window.mean(-1), window.max(-1).values, (window * mask.flatten()).sum(-1).sigmoid())
