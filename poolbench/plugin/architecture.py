"""What an architecture's author writes: an ordinary module with a `Site` wherever it pools."""

import re
from abc import abstractmethod
from collections.abc import Callable
from typing import ClassVar, Literal

import torch
from pydantic import Field
from torch import Tensor, nn

from poolbench.plugin.component import Component
from poolbench.plugin.geometry import Geometry
from poolbench.plugin.window_pool import at_least_float32

HEAD = "head"


def is_head(site: str) -> bool:
    """A model that pools for its classifier in several places has the sites `head-1`, `head-2`, …"""
    return re.fullmatch(rf"{HEAD}(-\d+)?", site) is not None


class Site(nn.Module):
    """A named pooling position. poolbench puts an operator in it.

    `default` is what pools here when the site is not swapped. The site before the classifier is named "head".
    """

    operator: nn.Module

    def __init__(
        self,
        name: str,
        size: int = 0,
        *,
        stride: int = 0,
        padding: int = 0,
        ceil_mode: bool = False,
        output_size: int = 0,
        default: Literal["max", "avg", "identity"] = "max",
    ) -> None:
        super().__init__()
        self.name, self.default = name, default
        self.geometry = Geometry(size, stride, padding, ceil_mode, output_size)

    def forward(self, x: Tensor) -> Tensor:
        # Dropout lays its mask down in memory order. With one layout after every operator, all get the same masks.
        return in_full_precision(self.operator, x).contiguous()


def in_full_precision(operator: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply `operator`. Under mixed precision it computes in float32, and its result gets the type of `x`."""
    if not (x.device.type in ("cpu", "cuda") and torch.is_autocast_enabled(x.device.type)):
        return operator(x)
    with torch.autocast(x.device.type, enabled=False):
        return operator(at_least_float32(x)).to(x.dtype)


class Architecture(Component):
    """A network with pooling sites."""

    finds_pools: ClassVar[bool] = False
    """The model needs no `Site`: each pool that it runs becomes one."""

    input_size: int | None = Field(default=None, ge=1, le=4096)
    """Images are brought to this height and width; null leaves them as they are."""
    output: Literal["softmax", "sigmoid", "auto"] = "softmax"
    """One logit a class, one logit for two classes, or the latter wherever there are two."""

    @property
    def needs_recording(self) -> bool:
        """Whether its pools, its backbone and its classifier must be found by watching a forward pass."""
        return self.finds_pools

    @abstractmethod
    def build(self, channels: int, outputs: int) -> nn.Module:
        """A module from N×channels×H×W images to N×outputs logits.

        Use torch's lazy layers after a site: they size themselves from what the operator returns.
        """
