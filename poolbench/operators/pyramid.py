"""Spatial pyramid pooling (He et al. 2015)."""

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn

from poolbench.operators.torch_pooling import max_pool
from poolbench.plugin import Geometry, Operator


class Spp(Operator):
    """The maxima of n×n bins for several n, concatenated; for a head only."""

    name = "spp"
    citation = "He et al. 2015"
    own_shape = True
    head_only = True

    levels: tuple[PositiveInt, ...] = Field(default=(1, 2, 4), min_length=1)
    """Each n. A list of lists sweeps."""

    def build(self, channels: int, geometry: Geometry) -> nn.Module:
        return PyramidPool(self.levels)


class PyramidPool(nn.Module):
    """Returns N×(C·Σn²)×1×1."""

    def __init__(self, levels: tuple[int, ...]) -> None:
        super().__init__()
        self.geometries = [Geometry(output_size=level) for level in levels]

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([max_pool(x, geometry).flatten(1) for geometry in self.geometries], 1)[..., None, None]
