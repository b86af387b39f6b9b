"""A module that pools each window by itself, for operators that need more than `WindowOperator` offers."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from poolbench.plugin.geometry import Geometry, WindowRun


def at_least_float32(x: Tensor) -> Tensor:
    """Widen half precision, whose sums, squares and exponentials overflow long before their mean does."""
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


class WindowPool(nn.Module):
    """Subclasses define `reduce_region`, and `weights_for` if it takes weights."""

    shortcut: Callable[["WindowPool", Tensor], Tensor] | None = None
    """Set by poolbench, to a faster way of computing `pool`."""

    def __init__(self, geometry: Geometry) -> None:
        super().__init__()
        self.geometry = geometry

    def weights_for(self, x: Tensor) -> dict[str, Tensor]:
        """The tensors that `reduce_region` receives by name. They may depend on the shape of `x`, not on its values."""
        return {}

    def reduce_region(self, window: Tensor, rows: WindowRun, columns: WindowRun, /, **weights: Tensor) -> Tensor:
        """Reduce N×C×h×w×n windows to N×C×h×w values. `rows` and `columns` say where those windows lie."""
        raise NotImplementedError

    def pool(self, x: Tensor) -> Tensor:
        """Pool an N×C×H×W map with torch's own operations. This defines the module's result."""
        wide = at_least_float32(x)
        weights = {name: at_least_float32(weight) for name, weight in self.weights_for(x).items()}
        pooled = self.geometry.reduce_regions(wide, partial(self.reduce_region, **weights))
        return pooled if wide.dtype == x.dtype else pooled.to(x.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return self.pool(x) if self.shortcut is None else self.shortcut(self, x)
