"""The fast paths by name, and how one of them fails."""

from collections.abc import Collection

from torch import Tensor

from poolbench.training.cohort_model import CohortModel

GRAPH, COMPILE, KERNELS, CONVOLUTIONS, STACKING = "graph", "compile", "kernels", "convolutions", "stacking"
BACKBONE = "backbone"

PATHS = (GRAPH, COMPILE, KERNELS, CONVOLUTIONS, STACKING, BACKBONE)
"""In the order in which they are given up when the audit finds a mismatch."""

BUFFERED_PATHS = (GRAPH, COMPILE, CONVOLUTIONS, STACKING)
"""Those that keep the weights in one buffer, and update it without `torch.optim`."""


class FastModel(CohortModel):
    """A cohort model that takes fast paths, and so must be audited."""

    def paths(self, number: int) -> dict[str, str | None]:
        """For each path that this model tried for one trial: None if it has served, or else why it has not."""
        raise NotImplementedError

    def backward(self, images: Tensor, targets: Tensor) -> Tensor:
        """As `step`, but the weights stay as they are."""
        raise NotImplementedError

    def served(self, number: int) -> list[str]:
        tried = self.paths(number)
        return [path for path in PATHS if path in tried and tried[path] is None]


class PathFailure(Exception):
    """Some trials must be trained again without some paths."""

    def __init__(self, keys: Collection[str], paths: Collection[str], reason: str) -> None:
        super().__init__(reason)
        self.keys, self.paths, self.reason = keys, paths, reason
