"""LeNet-5 as the alpha-pooling paper uses it."""

from torch import nn

from poolbench.architectures.classifier import Rate, Size, classify
from poolbench.plugin import Architecture, Site


class LeNet5(Architecture):
    """Two 5×5 convolutions with tanh, each pooled; dense 120 and 84."""

    name = "lenet5"
    citation = "LeCun et al. 1998"

    input_size: Size = 32
    dropout: Rate = 0.0
    """After each dense layer."""

    def build(self, channels: int, outputs: int) -> nn.Module:
        features: dict[str, nn.Module] = {}
        for number, width in ((1, 6), (2, 16)):
            features[f"conv{number}"] = nn.LazyConv2d(width, 5)
            features[f"tanh{number}"] = nn.Tanh()
            features[f"pool{number}"] = Site(f"pool{number}", 2, ceil_mode=True)  # so that sizes 3 and 4 fit
        return classify(features, [120, 84], outputs, self.dropout, nn.Tanh)
