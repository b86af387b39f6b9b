"""The unit of work: trials that read the same batches, and so can be trained together."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import torch

from poolbench.datasets.cache import Decoded
from poolbench.datasets.splits import Parts
from poolbench.files import digest
from poolbench.recipe.plan import Trial
from poolbench.recipe.sections import Execution, Setting


@dataclass(frozen=True)
class SharedBackbone:
    """The frozen part of a network that a cohort's trials compute once between them."""

    key: str
    """Names its features of the cohort's images."""
    values: int
    """In one image's features."""
    is_cached: bool
    """The features are kept on disk. Otherwise they are computed once for each batch."""


@dataclass(frozen=True)
class Cohort:
    trials: Mapping[str, Trial]
    """By their keys in the store. They share a seed, a fold, and a setting but for its learning rate."""
    data: Decoded
    ruled_out: Mapping[str, str] = field(default_factory=dict)
    """The fast paths that these trials must not take, each with the reason."""
    own_process: bool = False
    """The trial's code keeps state in globals or classes, so it needs a process that has run nothing else."""
    threads: int = 1
    multiply_adds: float = 1
    """In the forward passes of one trial's whole training. This and `values` serve only to schedule the work."""
    values: float = 1
    """In the maps and weights of one trial's step."""
    backbone: SharedBackbone | None = None
    parts: Parts | None = field(default=None, compare=False)
    """Its split. A worker that is given it need not import scikit-learn to draw it."""

    @property
    def key(self) -> str:
        """Names the cohort's checkpoint, whose optimiser state is laid out by the paths that wrote it."""
        return digest([list(self.trials), sorted(self.ruled_out), self.own_process])

    @property
    def first(self) -> Trial:
        return next(iter(self.trials.values()))

    @property
    def setting(self) -> Setting:
        return self.first.setting

    @property
    def work(self) -> float:
        return self.multiply_adds * len(self.trials)

    def of(self, keys: Iterable[str]) -> "Cohort":
        """The cohort of only these trials."""
        return replace(self, trials={key: self.trials[key] for key in keys})

    def divided(self, pieces: int) -> list["Cohort"]:
        keys, pieces = list(self.trials), min(pieces, len(self.trials))
        return [self.of(keys[len(keys) * each // pieces : len(keys) * (each + 1) // pieces]) for each in range(pieces)]

    def without(self, paths: Iterable[str], reason: str) -> "Cohort":
        """A path that is already ruled out keeps its first reason."""
        return replace(self, ruled_out={**dict.fromkeys(paths, reason), **self.ruled_out})


@dataclass(frozen=True)
class SaveOptions:
    """What a training saves."""

    checkpoints: Path | None = None
    """The folder for checkpoints, if any are to be written."""
    checkpoint_seconds: float = Execution().checkpoint_seconds
    weights: bool = False


@dataclass(frozen=True)
class WorkerContext:
    """What a worker gives each job."""

    device: torch.device
    tick: Callable[[float], None] = lambda done: None
    """Call it often with the share of the job that is done. A job that stops calling it counts as hung."""
