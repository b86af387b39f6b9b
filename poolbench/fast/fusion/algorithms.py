"""Chooses among our own convolutions for a stacked layer."""

from torch import Tensor

from poolbench.fast.convolutions.dense import Dense
from poolbench.fast.convolutions.depthwise import Depthwise
from poolbench.fast.convolutions.direct import Direct, WinogradRows
from poolbench.fast.convolutions.stage import Convolution
from poolbench.fast.convolutions.winograd import Winograd
from poolbench.fast.kernels.stage import Shape
from poolbench.fast.stacking.convolution import Conv
from poolbench.fast.stacking.layers import Linear

ALGORITHMS: tuple[type[Convolution], ...] = (Dense, Winograd, WinogradRows, Direct)
"""The first that pays is taken."""


def choose(layer: Conv | Linear, shape: Shape, size: Shape, images: int) -> Convolution | None:
    """For maps of H×W×C, of whose result `size` is read. None if torch's layer is best for such a batch."""
    stride, padding, kinds = 1, (0, 0), ALGORITHMS
    if isinstance(layer, Conv):
        (top, bottom), (left, right) = layer.margins
        if (top, left, layer.stride[0], layer.dilation) != (bottom, right, layer.stride[1], (1, 1)):
            return None
        stride, padding = layer.stride[0], (top, left)
        kinds = ALGORITHMS if layer.own_groups == 1 else (Depthwise,)
    filters, has_bias = tuple(as_filters(layer.weight).shape), layer.bias is not None
    stages = (kind(shape, filters, stride, padding, (size[0], size[1]), has_bias) for kind in kinds)
    return next((stage for stage in stages if stage.pays(images)), None)


def as_filters(weight: Tensor) -> Tensor:
    """A stacked weight, or its gradient, as M×K×i×j×C. A dense layer is a filter of one tap."""
    return weight.permute(0, 1, 3, 4, 2) if weight.dim() == 5 else weight[:, :, None, None]


def weights_of(layer: Conv | Linear) -> list[Tensor]:
    filters = as_filters(layer.weight)
    return [filters] if layer.bias is None else [filters, layer.bias.flatten().contiguous()]
