"""AlexNet as Zafar et al. use it: one tower, no local response normalisation."""

from torch import nn

from poolbench.architectures.classifier import Rate, Size, classify
from poolbench.plugin import Architecture, Site

# width, kernel, stride, padding, the site that follows
_CONVOLUTIONS = [
    (96, 11, 4, 0, "pool1"),
    (256, 5, 1, 2, "pool2"),
    (384, 3, 1, 1, None),
    (384, 3, 1, 1, None),
    (256, 3, 1, 1, "pool3"),
]


class AlexNet(Architecture):
    """Five convolutions with three overlapping 3×3 pools; dense 4096 twice."""

    name = "alexnet"
    citation = "Krizhevsky et al. 2012"

    input_size: Size = 227
    dropout: Rate = 0.5
    """After each dense layer."""

    def build(self, channels: int, outputs: int) -> nn.Module:
        features: dict[str, nn.Module] = {}
        for number, (width, kernel, stride, padding, site) in enumerate(_CONVOLUTIONS, 1):
            features[f"conv{number}"] = nn.LazyConv2d(width, kernel, stride, padding)
            features[f"relu{number}"] = nn.ReLU()
            if site:
                features[site] = Site(site, 3, stride=2)
        return classify(features, [4096, 4096], outputs, self.dropout)
