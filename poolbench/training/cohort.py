"""The unit of work: trials that read the same batches, and so can be trained together."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from poolbench.datasets.cache import Decoded
from poolbench.files import digest
from poolbench.plugin import Operator
from poolbench.recipe.sections import Execution, Setting


class Entrant(NamedTuple):
    key: str
    """The trial's key in the store."""
    operator: Operator
    learning_rate: float
    pooled: float = 0
    """Values that the operator's own code pools over the whole training."""


@dataclass(frozen=True)
class Cohort:
    setting: Setting
    """Common to the entrants, but for the learning rate."""
    data: Decoded
    seed: int
    fold: int | None
    entrants: tuple[Entrant, ...]
    stackable: bool = True
    compile: bool = False
    capture: bool = True
    """On a GPU."""
    threads: int = 1

    @property
    def key(self) -> str:
        return digest([entrant.key for entrant in self.entrants])


@dataclass(frozen=True)
class SaveOptions:
    """What a training saves."""

    checkpoint: Path | None = None
    checkpoint_seconds: float = Execution().checkpoint_seconds
    weights: bool = False


@dataclass(frozen=True)
class WorkerContext:
    """What a worker gives each task."""

    device: torch.device
    tick: Callable[[float], None] = lambda done: None
    """Call it often with the share of the task that is done. A task that stops calling counts as hung."""
