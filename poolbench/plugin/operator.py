"""The two levels at which an operator is written."""

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar, Self

from torch import Tensor, nn

from poolbench.plugin.component import Component
from poolbench.plugin.geometry import Geometry, WindowRun
from poolbench.plugin.window_pool import WindowPool

_MOST_REPORTED = 512


class Operator(Component):
    """A pooling operator that supplies a whole module."""

    mixes_channels: ClassVar[bool] = False
    """An output channel may depend on other input channels."""
    own_shape: ClassVar[bool] = False
    """The output need not have the shape that max pooling gives."""
    head_only: ClassVar[bool] = False
    """The output is no map that a convolution could follow."""
    windowed: ClassVar[bool] = False
    """Each output depends only on its window's values, of which padding is none."""
    takes_class_token: ClassVar[bool] = False
    """It receives a transformer's class token, as a 1×1 map, in place of the patch tokens."""

    @abstractmethod
    def build(self, channels: int, geometry: Geometry) -> nn.Module:
        """The module for one site. Raise `InputError` for a geometry that the operator does not have."""

    def at_site(self, site: str) -> "Operator | None":
        """The operator that pools at the swapped site of this name. None leaves the network's own there."""
        return self

    def named_sites(self) -> list[str]:
        """The sites that it asks for by name, whatever `pool.sites` says."""
        return []

    def settled(self, values: int) -> Self:
        """A copy with the defaults filled in that depend on the number of values in a full window."""
        return self

    def learned(self, module: nn.Module) -> dict[str, Tensor]:
        """The trained values to put in the report."""
        named = module.named_parameters()
        return {name.removeprefix("weights."): value for name, value in named if value.numel() <= _MOST_REPORTED}


class WindowOperator(Operator):
    """A pooling operator written as a reduction of a window's values to one value.

    Define `reduce(self, window, **weights)`. `window` is N×C×h×w×n, and the result drops the last axis.
    A random operator also defines `sample`, which replaces `reduce` during training.
    """

    windowed = True

    if TYPE_CHECKING:  # each operator names its own weights, so no one signature fits
        reduce: ClassVar[Callable[..., Tensor]]
    else:

        @abstractmethod
        def reduce(self, window, **weights):
            """One value for each window."""

    def weights(self, channels: int) -> dict[str, Tensor]:
        """Starting values of the learnable weights, which `reduce` receives by name."""
        return {}

    def build(self, channels: int, geometry: Geometry) -> nn.Module:
        return ReductionPool(self, channels, geometry)


class ReductionPool(WindowPool):
    """The module of a `WindowOperator`."""

    def __init__(self, operator: WindowOperator, channels: int, geometry: Geometry) -> None:
        super().__init__(geometry)
        self.operator, self.samples = operator, hasattr(operator, "sample")
        self.weights = nn.ParameterDict({name: start.clone() for name, start in operator.weights(channels).items()})

    def weights_for(self, x: Tensor) -> dict[str, Tensor]:
        return {name: self.weights[name] for name in self.weights}

    def reduce_region(self, window: Tensor, rows: WindowRun, columns: WindowRun, /, **weights: Tensor) -> Tensor:
        reduce: Callable[..., Tensor] = getattr(self.operator, "sample" if self.training and self.samples else "reduce")
        return reduce(window, **weights)

    def extra_repr(self) -> str:
        return f"{self.operator!r}, {self.geometry}"
