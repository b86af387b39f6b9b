"""Weighted means whose weights come from the window's own values."""

import torch
from pydantic import Field
from torch import Tensor, nn

from poolbench.plugin import WindowOperator


def softmax_mean(window: Tensor, logits: Tensor) -> Tensor:
    """Σ softmax(logits)·window. Spelled out, since torch's softmax is slow along a short axis."""
    weights = (logits - logits.detach().amax(-1, keepdim=True)).exp()
    return (weights * window).sum(-1) / weights.sum(-1)


class SoftPool(WindowOperator):
    """Σ softmax(x)·x."""

    name = "softpool"
    citation = "Stergiou, Poppe and Kalliatakis 2021"

    def reduce(self, window: Tensor) -> Tensor:
        return softmax_mean(window, window)


class AdaPool(WindowOperator):
    """A learned mix of softpool and a mean weighted by each value's likeness to the window's mean."""

    name = "adapool"
    citation = "Stergiou and Poppe 2022"

    beta: float = Field(default=0.5, ge=0, le=1)
    """The starting share of the likeness-weighted mean; one is learned for each site."""

    def weights(self, channels: int) -> dict[str, Tensor]:
        return {"beta": torch.tensor([self.beta])}

    def reduce(self, window: Tensor, beta: Tensor) -> Tensor:
        mean = window.mean(-1, keepdim=True)
        likeness = 2 * (window * mean).abs() / (window.square() + mean.square()).clamp(min=1e-12)
        return torch.lerp(softmax_mean(window, window), softmax_mean(window, likeness), _folded(beta))

    def learned(self, module: nn.Module) -> dict[str, Tensor]:
        return {"beta": _folded(module.get_parameter("weights.beta"))}


def _folded(weight: Tensor) -> Tensor:
    """Reflected into 0…1. Unlike a clamp, this leaves a gradient that can bring a weight back from the edge."""
    cycle = weight % 2
    return torch.where(cycle <= 1, cycle, 2 - cycle)


class DetailPreserving(WindowOperator):
    """A mean that favours values far from the window's mean, with α and λ learned for each channel."""

    name = "detail-preserving"
    citation = "Saeedan et al. 2018"

    def weights(self, channels: int) -> dict[str, Tensor]:
        return {name: torch.zeros(channels, 1, 1, 1) for name in ("log_alpha", "log_lambda")}

    def reduce(self, window: Tensor, log_alpha: Tensor, log_lambda: Tensor) -> Tensor:
        detail = (window - window.mean(-1, keepdim=True)).square() + 0.001
        weights = log_alpha.exp() + ((detail / detail.mean(-1, keepdim=True)).log() * (log_lambda.exp() / 2)).exp()
        return (weights * window).sum(-1) / weights.sum(-1)

    def learned(self, module: nn.Module) -> dict[str, Tensor]:
        return {name: module.get_parameter(f"weights.log_{name}").exp() for name in ("alpha", "lambda")}
