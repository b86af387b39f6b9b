"""Log-sum-exp pooling (Pinheiro and Collobert 2015)."""

import torch
from pydantic import Field
from torch import Tensor

from poolbench.plugin import WindowOperator


class Lse(WindowOperator):
    """log(mean e^(r·x)) / r, with r learned: the mean for a small r, and the maximum for a large one."""

    name = "lse"
    citation = "Pinheiro and Collobert 2015"

    r: float = Field(default=10.0, gt=0.01)
    """The starting value of r. A learned r below 0.01 counts as 0.01."""

    def weights(self, channels: int) -> dict[str, Tensor]:
        return {"r": torch.tensor([self.r])}

    def reduce(self, window: Tensor, r: Tensor) -> Tensor:
        largest, r = window.detach().amax(-1, keepdim=True), r.clamp(min=0.01)
        return (largest + (r * (window - largest)).exp().mean(-1, keepdim=True).log() / r).squeeze(-1)
