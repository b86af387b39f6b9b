"""Power means."""

import torch
from pydantic import Field
from torch import Tensor

from poolbench.plugin import WindowOperator


def _power_mean(window: Tensor, p: float | Tensor) -> Tensor:
    """Of values that are not negative. Dividing by the largest prevents overflow; zeros get a zero gradient."""
    largest = window.detach().amax(-1, keepdim=True)
    present, empty = window.detach().sign(), 1 - largest.sign()
    mean = (present * (window / (largest + empty) + (1 - present)).pow(p)).mean(-1, keepdim=True)
    return (largest * (mean + empty).pow(1 / p)).squeeze(-1)


class Lp(WindowOperator):
    """(mean |x|ᵖ)^(1/p)."""

    name = "lp"
    citation = "Sermanet, Chintala and LeCun 2012"

    p: float = Field(default=2.0, gt=0)
    """The power."""

    def reduce(self, window: Tensor) -> Tensor:
        return _power_mean(window.abs(), self.p)


class Gem(WindowOperator):
    """The generalised mean of max(x, 10⁻⁶), with a learned power."""

    name = "gem"
    citation = "Radenović, Tolias and Chum 2018"

    p: float = Field(default=3.0, gt=0.1)
    """The power's starting value. A learned power below 0.1 counts as 0.1."""

    def weights(self, channels: int) -> dict[str, Tensor]:
        return {"p": torch.tensor([self.p])}

    def reduce(self, window: Tensor, p: Tensor) -> Tensor:
        return _power_mean(window.clamp(min=1e-6), p.clamp(min=0.1))
