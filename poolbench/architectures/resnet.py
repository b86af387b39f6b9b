"""torchvision's ResNets, with a site in the stem and one at the head."""

from torch import nn

from poolbench.architectures.classifier import Rate
from poolbench.plugin import Architecture, Site


class ResNet18(Architecture):
    """ResNet-18 with a 3×3 pool in the stem and a global head."""

    name = "resnet18"
    citation = "He et al. 2016"

    small_images: bool = False
    """A 3×3 stem with no stride and no pool, as is usual for 32×32 images."""
    dropout: Rate = 0.0
    """Before the classifier."""

    def build(self, channels: int, outputs: int) -> nn.Module:
        from torchvision.models import get_model  # takes seconds to import

        model: nn.Module = get_model(self.name)
        kernel, stride = (3, 1) if self.small_images else (7, 2)
        stem = nn.Conv2d(channels, 64, kernel, stride, kernel // 2, bias=False)
        nn.init.kaiming_normal_(stem.weight, mode="fan_out", nonlinearity="relu")
        model.conv1 = stem
        model.maxpool = nn.Identity() if self.small_images else Site("stem", 3, stride=2, padding=1)
        model.avgpool = Site("head", output_size=1, default="avg")
        model.fc = nn.Sequential(nn.Dropout(self.dropout), nn.LazyLinear(outputs))
        return model


class ResNet50(ResNet18):
    """ResNet-50 with a 3×3 pool in the stem and a global head."""

    name = "resnet50"
