"""The four baselines that every comparison rests on."""

from typing import Literal, Self

from pydantic import Field
from torch import nn

from poolbench.operators.rank_pool import Mix, RankPool, default_k
from poolbench.plugin import Geometry, Operator


class Max(Operator):
    """The largest value."""

    name = "max"
    citation = "Riesenhuber and Poggio 1999"
    windowed = True

    def build(self, channels: int, geometry: Geometry) -> nn.Module:
        return RankPool(geometry, Mix(max_share=1.0))


class Avg(Operator):
    """The mean."""

    name = "avg"
    citation = "LeCun et al. 1998"
    windowed = True

    def build(self, channels: int, geometry: Geometry) -> nn.Module:
        return RankPool(geometry, Mix())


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
        return RankPool(geometry, Mix(k=self.k or "default"))


class TMaxAvg(AvgTopK):
    """The largest value if the window reaches a threshold, else the mean of the K largest."""

    name = "t-max-avg"
    citation = "Zhao and Zhang 2024"

    threshold: float = 0.7
    """The threshold T."""
    condition: Literal["max", "all"] = "max"
    """Whether the largest value must reach T, or all of the K largest."""

    def build(self, channels: int, geometry: Geometry) -> nn.Module:
        return RankPool(geometry, Mix(k=self.k or "default", threshold=self.threshold, condition=self.condition))
