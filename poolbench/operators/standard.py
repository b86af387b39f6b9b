"""The five operators that the comparison rests on."""

from typing import Literal, Self

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from poolbench.fast.kernels.pooling import WindowRun
from poolbench.operators.rank_pool import Mix, RankPool, default_k
from poolbench.plugin import Geometry, Operator
from poolbench.plugin.window_pool import WindowPool


class Max(Operator):
    """The largest value."""

    name = "max"
    citation = "Riesenhuber and Poggio 1999"
    windowed = True

    def build(self, channels: int, geometry: Geometry) -> nn.Module:
        return RankPool(geometry, [Mix(peak=1.0)])


class Avg(Operator):
    """The mean."""

    name = "avg"
    citation = "LeCun et al. 1998"
    windowed = True

    def build(self, channels: int, geometry: Geometry) -> nn.Module:
        return RankPool(geometry, [Mix()])


class AvgTopK(Operator):
    """The mean of the K largest values."""

    name = "avg-topk"
    citation = "Özdemir 2023"
    windowed = True

    k: int | None = Field(default=None, ge=1)
    """How many values are averaged; by default ⌈3n/8⌉ of a window's n."""

    def settled(self, values: int) -> Self:
        return self.model_copy(update={"k": self.k or default_k(values)})

    def build(self, channels: int, geometry: Geometry) -> nn.Module:
        return RankPool(geometry, [Mix(k=self.k or "default")])


class TMaxAvg(AvgTopK):
    """The largest value if the window reaches a threshold, else the mean of the K largest."""

    name = "t-max-avg"
    citation = "Zhao and Zhang 2024"

    threshold: float = 0.7
    """The threshold T."""
    condition: Literal["max", "all"] = "max"
    """Whether the largest value must reach T, or all of the K largest."""

    def build(self, channels: int, geometry: Geometry) -> nn.Module:
        return RankPool(geometry, [Mix(k=self.k or "default", threshold=self.threshold, condition=self.condition)])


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
        return RankPool(geometry, [Mix(peak=self.alpha)])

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
