"""The end that most networks share: the head site, then dense layers."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Annotated

from pydantic import Field
from torch import nn

from poolbench.plugin import Site

Rate = Annotated[float, Field(ge=0, lt=1)]
Size = Annotated[int | None, Field(ge=1, le=4096)]


def classify(
    features: dict[str, nn.Module],
    widths: Sequence[int],
    outputs: int,
    dropout: float,
    activation: Callable[[], nn.Module] = nn.ReLU,
    head: Site | None = None,
) -> nn.Sequential:
    """`features`, a head that by default only flattens, and `dense1`, `dense2`, … up to `output`."""
    layers = OrderedDict(features, head=head or Site("head", output_size=1, default="identity"), flatten=nn.Flatten())
    for number, width in enumerate(widths, 1):
        layers[f"dense{number}"] = nn.LazyLinear(width)
        layers[f"dense{number}_activation"] = activation()
        layers[f"dense{number}_dropout"] = nn.Dropout(dropout)
    layers["output"] = nn.LazyLinear(outputs)
    return nn.Sequential(layers)
