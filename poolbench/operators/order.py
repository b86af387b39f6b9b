"""Operators that pick or weigh values by their rank."""

import math

import torch
from pydantic import Field
from torch import Tensor

from poolbench.operators.ranking import WeighsByRank, ranked
from poolbench.plugin import WindowOperator


class Min(WindowOperator):
    """The smallest value."""

    name = "min"
    citation = "Zafar et al. 2024"

    def reduce(self, window: Tensor) -> Tensor:
        return window.min(-1).values


class Median(WindowOperator, WeighsByRank):
    """The middle value, or the lower of the two middle values."""

    name = "median"
    citation = "Tukey 1977"

    def reduce(self, window: Tensor) -> Tensor:
        values, rank = ranked(window)
        return torch.where(rank == window.shape[-1] // 2, values, 0).sum(-1)


class RankWeighted(WindowOperator, WeighsByRank):
    """Σ a(1 − a)^(r − 1)·Y_r over the sorted values, not renormalised."""

    name = "rank-weighted"
    citation = "Shi et al. 2016"

    a: float = Field(default=0.5, gt=0, lt=1)
    """The weight of the largest value."""

    def reduce(self, window: Tensor) -> Tensor:
        values, rank = ranked(window)
        return self.a * (values * (rank.to(window.dtype) * math.log(1 - self.a)).exp()).sum(-1)
