"""A network that learns in few epochs, after Jordan 2024, "94% on CIFAR-10 in 3.29 Seconds on a Single GPU"."""

import math
from collections import OrderedDict

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from poolbench.plugin import Architecture, Site

_MOMENTUM = 0.4
_SHIFT_GAIN = 8
"""Under SGD, a weight that is multiplied by 8 learns 64 times as fast."""


class SpeedrunCnn(Architecture):
    """Fixed whitening, three blocks (64, 256, 256) with BatchNorm and GELU, a global max head."""

    name = "speedrun-cnn"
    citation = "Jordan 2024"

    width: int = Field(default=64, ge=1, le=1024)
    """Channels in the first block; the others have four times as many."""

    def build(self, channels: int, outputs: int) -> nn.Module:
        layers = OrderedDict[str, nn.Module](whiten=Whiten(channels), gelu=nn.GELU())
        for block, width in enumerate((self.width, 4 * self.width, 4 * self.width), 1):
            layers[f"conv{block}_1"] = PassingConv(width, 3, padding=1, bias=False)
            layers[f"pool{block}"] = Site(f"pool{block}", 2)
            layers[f"after{block}_1"] = nn.Sequential(ShiftNorm(), nn.GELU())
            layers[f"conv{block}_2"] = PassingConv(width, 3, padding=1, bias=False)
            layers[f"after{block}_2"] = nn.Sequential(ShiftNorm(), nn.GELU())
        layers["head"] = Site("head", output_size=1)
        layers["flatten"] = nn.Flatten()
        layers["output"] = nn.LazyLinear(outputs, bias=False)
        layers["soften"] = Soften()
        return nn.Sequential(layers)


def _cosines(count: int) -> Tensor:
    """The orthogonal basis of the discrete cosine transform, a vector to a row."""
    places = torch.arange(count)
    return F.normalize((places[:, None] * (places + 0.5) * math.pi / count).cos())


class Whiten(nn.Module):
    """Each 2×2 patch in a cosine basis, standardised, and with both signs.

    That basis is close to the eigenvectors of photographs' patches, and needs no pass over the data.
    """

    def __init__(self, channels: int) -> None:
        super().__init__()
        basis = torch.kron(_cosines(channels), torch.kron(_cosines(2), _cosines(2))).view(-1, channels, 2, 2)
        self.filters = nn.Buffer(torch.cat([basis, -basis]), persistent=False)
        self.norm = nn.BatchNorm2d(8 * channels, eps=5e-4, momentum=_MOMENTUM, affine=False)

    def forward(self, x: Tensor) -> Tensor:
        whitened: Tensor = self.norm(F.conv2d(x, self.filters))
        return whitened


class PassingConv(nn.LazyConv2d):
    """Its first output channels start as copies of the input's."""

    def reset_parameters(self) -> None:
        super().reset_parameters()
        if self.in_channels and not self.has_uninitialized_params():
            nn.init.dirac_(self.weight.data[: self.in_channels])


class ShiftNorm(nn.LazyBatchNorm2d):
    """BatchNorm with no learned scale, and a shift that learns quickly."""

    cls_to_become = None  # type: ignore[assignment]

    def __init__(self) -> None:
        super().__init__(momentum=_MOMENTUM, affine=False)
        self.shift = nn.UninitializedParameter()

    def initialize_parameters(self, x: Tensor) -> None:
        self.shift.materialize(x.shape[1:2])  # first: torch resets the statistics only once nothing else is lazy
        nn.init.zeros_(self.shift)
        super().initialize_parameters(x)

    def forward(self, x: Tensor) -> Tensor:
        scale, shift = torch.ones_like(self.shift), _SHIFT_GAIN * self.shift
        return F.batch_norm(x, self.running_mean, self.running_var, scale, shift, self.training, _MOMENTUM, self.eps)


class Soften(nn.Module):
    def forward(self, logits: Tensor) -> Tensor:
        return logits * (1 / 9)
