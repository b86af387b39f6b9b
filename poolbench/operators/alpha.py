"""Alpha pooling: a fixed or learned mix of the maximum and the mean."""

from typing import Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from poolbench.operators.rank_pool import Mix, RankPool
from poolbench.plugin import Geometry, Operator, WindowPool, WindowRun


class Alpha(Operator):
    """α·max + (1 − α)·avg."""

    name = "alpha"
    citation = "Saubari et al., Improving CNN Performance Using Alpha-Based Adaptive Pooling for Image Classification"
    windowed = True

    alpha: float = Field(default=0.5, ge=0, le=1)
    """The share of the maximum, or its starting value."""
    learnable: bool = False
    """Train α, as the sigmoid of a weight."""
    per: Literal["layer", "channel"] = "layer"
    """One learned α for each site, or for each channel."""

    @model_validator(mode="after")
    def _can_learn(self) -> Self:
        if self.learnable and self.alpha in (0, 1):
            raise ValueError("a learnable alpha must start strictly between 0 and 1")
        if self.per == "channel" and not self.learnable:
            raise ValueError("per: channel needs learnable: true")
        return self

    def build(self, channels: int, geometry: Geometry) -> nn.Module:
        if self.learnable:
            return LearnedAlphaPool(self.alpha, channels if self.per == "channel" else 1, geometry)
        return RankPool(geometry, Mix(max_share=self.alpha))

    def learned(self, module: nn.Module) -> dict[str, Tensor]:
        return {"alpha": module.logit.sigmoid()} if isinstance(module, LearnedAlphaPool) else {}


class LearnedAlphaPool(WindowPool):
    def __init__(self, start: float, count: int, geometry: Geometry) -> None:
        super().__init__(geometry)
        self.logit = nn.Parameter(torch.full((count, 1, 1), start).logit())

    def weights_for(self, x: Tensor) -> dict[str, Tensor]:
        return {"alpha": self.logit.sigmoid()}

    def reduce_region(self, window: Tensor, rows: WindowRun, columns: WindowRun, /, **weights: Tensor) -> Tensor:
        return torch.lerp(window.mean(-1), window.max(-1).values, weights["alpha"].to(window.dtype))
