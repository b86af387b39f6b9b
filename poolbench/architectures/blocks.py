"""The four networks made of blocks of 3×3 convolutions that end in a 2×2 pool."""

from collections.abc import Callable, Sequence
from typing import Literal

from pydantic import Field
from torch import nn

from poolbench.architectures.classifier import Rate, classify
from poolbench.plugin import Architecture, Site


def _blocks(
    widths: Sequence[int],
    after: Sequence[Callable[[], nn.Module]],
    dropouts: Sequence[float] = (0, 0, 0),
    depth: int = 2,
    padding: int = 1,
) -> dict[str, nn.Module]:
    """Blocks of `depth` convolutions, each followed by the layers in `after`."""
    layers: dict[str, nn.Module] = {}
    for block, (width, dropout) in enumerate(zip(widths, dropouts, strict=False), 1):
        for step in range(1, depth + 1):
            layers[f"conv{block}_{step}"] = nn.LazyConv2d(width, 3, padding=padding)
            layers[f"after{block}_{step}"] = nn.Sequential(*(layer() for layer in after))
        layers[f"pool{block}"] = Site(f"pool{block}", 2)
        layers[f"dropout{block}"] = nn.Dropout(dropout)
    return layers


class SimpleCnn(Architecture):
    """Three unpadded convolutions (32, 64, 64), each pooled; dense 64."""

    name = "simple-cnn"
    citation = "Zafar et al. 2024"

    dropout: Rate = 0.0
    """After the dense layer."""

    def build(self, channels: int, outputs: int) -> nn.Module:
        return classify(_blocks([32, 64, 64], [nn.ReLU], depth=1, padding=0), [64], outputs, self.dropout)


class DeepCnn(Architecture):
    """Three blocks (32, 64, 128) with BatchNorm, a head with a 4×4 output; dense 256 and 128."""

    name = "deep-cnn"
    citation = "Saubari et al., Improving CNN Performance Using Alpha-Based Adaptive Pooling for Image Classification"

    dropout: Rate = 0.5
    """After each dense layer."""

    def build(self, channels: int, outputs: int) -> nn.Module:
        features = _blocks([32, 64, 128], [nn.LazyBatchNorm2d, nn.ReLU])
        return classify(features, [256, 128], outputs, self.dropout, head=Site("head", output_size=4))


class EnhancedCnn(Architecture):
    """Three blocks (64, 128, 256) with BatchNorm and dropout; dense 512."""

    name = "enhanced-cnn"
    citation = "Enhanced Convolutional Neural Networks for Improved Image Classification"

    dropout: Rate = 0.25
    """After each block and the dense layer; 0 is the paper's ablation."""
    batch_norm: bool = True
    """False is the paper's ablation."""
    blocks: int = Field(default=3, ge=1, le=3)
    """2 is the paper's ablation."""

    def build(self, channels: int, outputs: int) -> nn.Module:
        after: list[Callable[[], nn.Module]] = [nn.LazyBatchNorm2d, nn.ReLU] if self.batch_norm else [nn.ReLU]
        features = _blocks([64, 128, 256][: self.blocks], after, [self.dropout] * 3)
        return classify(features, [512], outputs, self.dropout)


class SkinCnn(Architecture):
    """Three blocks (32, 64, 128) with BatchNorm after ReLU, a global head; dense 256."""

    name = "skin-cnn"
    citation = "Fauzi and Nagalay 2025"

    output: Literal["softmax", "sigmoid", "auto"] = "auto"
    dropout: Rate = 0.5
    """After the dense layer. The blocks take 0.4, 0.6 and 0.8 times as much."""

    def build(self, channels: int, outputs: int) -> nn.Module:
        dropouts = [share * self.dropout for share in (0.4, 0.6, 0.8)]
        features = _blocks([32, 64, 128], [nn.ReLU, nn.LazyBatchNorm2d], dropouts)
        return classify(features, [256], outputs, self.dropout, head=Site("head", output_size=1, default="avg"))
