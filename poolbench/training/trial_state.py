"""One trial while it trains: its network, its optimiser's state, and the decisions that are its own."""

import math
from collections import defaultdict
from collections.abc import Mapping

import torch
from pydantic import BaseModel
from torch import Tensor

from poolbench.datasets.cache import Decoded
from poolbench.network.assembly import Network, NetworkSpec, assemble
from poolbench.network.python_state import Holder
from poolbench.network.saved_state import PythonState
from poolbench.recipe.plan import Trial
from poolbench.recipe.sections import Training
from poolbench.results.outcome import Epoch

_WARM_UP = 0.2
"""The share of the training over which the one-cycle rate rises."""


class TrainingState(BaseModel):
    """How a trial's training has gone so far."""

    history: list[Epoch] = []
    best_epoch: int = 0
    last_cut: int = 0
    """The epoch after which the plateau schedule last cut the learning rate."""
    cuts: int = 0
    diverged: bool = False
    seconds: float = 0
    """The trial's share of its cohort's training time."""
    fast_paths: dict[str, str | None] = {}
    """As in the trial's outcome."""

    def note_paths(self, paths: Mapping[str, str | None]) -> None:
        """A path that has served once stays listed as having served."""
        served = {path: None for path, reason in self.fast_paths.items() if reason is None}
        self.fast_paths = {**paths, **served}


class TrialState:
    def __init__(self, spec: NetworkSpec, training: Training, seed: int, device: torch.device, key: str = "") -> None:
        self.spec, self.training, self.seed, self.device, self.key = spec, training, seed, device, key
        self.network: Network = assemble(spec, seed)
        self.network.move(device, training_dtype(training))
        self.python_state = PythonState(self.network.model)
        self.progress = TrainingState()
        self.optimizer_state: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
        """It is kept here, and not in an optimiser, because the trial outlasts any one grouping of its cohort."""
        self.best: dict[str, Tensor] = {}
        """The network as it was after its best epoch."""
        self._best_objects: list[tuple[Holder, str, object]] = []
        """The part of its Python state after that epoch which arrays cannot hold."""

    @classmethod
    def start(cls, key: str, trial: Trial, data: Decoded, device: torch.device) -> "TrialState":
        spec = NetworkSpec.of(trial.setting, trial.variant.operator, data)
        return cls(spec, trial.training, trial.seed, device, key)

    @property
    def is_running(self) -> bool:
        done, patience = len(self.progress.history), self.training.early_stopping
        stopped = patience is not None and done - self.progress.best_epoch >= patience
        return not (self.progress.diverged or stopped or done == self.training.epochs)

    def learning_rate(self, share: float = 0.5) -> float:
        """The rate at the moment when `share` of the present epoch is done."""
        training, epochs_done = self.training, len(self.progress.history)
        if training.schedule == "one-cycle":
            done = (epochs_done + share) / training.epochs
            return training.learning_rate * min(done / _WARM_UP, (1 - done) / (1 - _WARM_UP))
        if training.schedule == "cosine":
            return training.learning_rate * (1 + math.cos(math.pi * epochs_done / training.epochs)) / 2
        return training.learning_rate * training.plateau_factor**self.progress.cuts

    @property
    def backbone_share(self) -> float:
        """The backbone's learning rate, as a share of the trial's."""
        return self.training.backbone_share(bool(self.network.prototype and self.network.prototype.pretrained))

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        """Put the network's weights, buffers and Python state in place."""
        self.python_state.load(tensors)
        self.network.load(tensors)

    def end_epoch(self, figures: dict[str, float]) -> None:
        progress, training = self.progress, self.training
        if not all(map(math.isfinite, figures.values())):
            progress.diverged = True
            return
        epoch = Epoch(epoch=len(progress.history) + 1, learning_rate=self.learning_rate(), **figures)
        progress.history.append(epoch)
        if epoch.validation_loss is None:
            return
        if not progress.best_epoch or self._score(epoch) > self._score(progress.history[progress.best_epoch - 1]):
            progress.best_epoch = epoch.epoch
            if training.restore_best:
                self._keep_best()
        waited = epoch.epoch - max(progress.best_epoch, progress.last_cut)
        if training.schedule == "plateau" and waited >= training.plateau_patience:
            progress.cuts, progress.last_cut = progress.cuts + 1, epoch.epoch

    def restore_best(self) -> int:
        """Put in place the network that is to be tested, and return its epoch."""
        if not self.best:
            return len(self.progress.history)
        self.load(self.best)
        for holder, key, value in self._best_objects:
            holder[key] = value
        return self.progress.best_epoch

    def _keep_best(self) -> None:
        state = self.python_state.save()
        self.best = {name: tensor.clone() for name, tensor in self.network.tensors().items()} | state.arrays
        self._best_objects = self.python_state.copy_objects(state.left_out)

    def _score(self, epoch: Epoch) -> tuple[float, float]:
        accuracy = epoch.validation_accuracy if self.training.monitor == "accuracy" else 0
        return accuracy or 0, -(epoch.validation_loss or 0)


def training_dtype(training: Training) -> torch.dtype:
    """Of the weights and the images."""
    return torch.float64 if training.precision == "float64" else torch.float32
