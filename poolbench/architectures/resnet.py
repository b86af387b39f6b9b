"""torchvision's ResNets, with a site in the stem and one at the head."""

from pathlib import Path
from typing import Self

from pydantic import model_validator
from torch import Tensor, nn

from poolbench.architectures.classifier import Rate
from poolbench.architectures.torchvision_models import published_inputs, published_weights
from poolbench.plugin import Inputs, PretrainedArchitecture, Site


class ResNet18(PretrainedArchitecture):
    """ResNet-18 with a 3×3 pool in the stem and a global head."""

    name = "resnet18"
    citation = "He et al. 2016"

    small_images: bool = False
    """A 3×3 stem with no stride and no pool, as is usual for 32×32 images."""
    dropout: Rate = 0.0
    """Before the classifier."""

    @model_validator(mode="after")
    def _stem_fits_weights(self) -> Self:
        if self.small_images and self.pretrained is True:
            raise ValueError("the published weights are for the 7×7 stem: leave out small_images, or pretrained")
        return self

    def inputs(self) -> Inputs:
        return published_inputs(self.name) if self.pretrained and not self.small_images else Inputs()

    def download(self) -> Path:
        return published_weights(self.name)

    def weights(self) -> dict[str, Tensor]:
        renamed = {"fc.weight": "fc.1.weight", "fc.bias": "fc.1.bias"}
        return {renamed.get(name, name): tensor for name, tensor in super().weights().items()}

    def build(self, channels: int, outputs: int) -> nn.Module:
        from torchvision.models import get_model  # takes seconds to import

        model: nn.Module = get_model(self.name)
        kernel, stride = (3, 1) if self.small_images else (7, 2)
        stem = nn.Conv2d(
            3 if self.pretrained and channels == 1 else channels, 64, kernel, stride, kernel // 2, bias=False
        )
        nn.init.kaiming_normal_(stem.weight, mode="fan_out", nonlinearity="relu")
        model.conv1 = stem
        model.maxpool = nn.Identity() if self.small_images else Site("stem", 3, stride=2, padding=1)
        model.avgpool = Site("head", output_size=1, default="avg")
        model.fc = nn.Sequential(nn.Dropout(self.dropout), nn.LazyLinear(outputs))
        return model


class ResNet50(ResNet18):
    """ResNet-50 with a 3×3 pool in the stem and a global head."""

    name = "resnet50"
