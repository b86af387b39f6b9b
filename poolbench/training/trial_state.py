"""One trial within a cohort: its network, and the decisions that are its own."""

import math
from dataclasses import dataclass, field

from pydantic import BaseModel
from torch import Tensor

from poolbench.network.assembly import Network
from poolbench.recipe.sections import Training
from poolbench.results.outcome import Epoch

_RISE = 0.2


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


@dataclass(eq=False)
class TrialState:
    network: Network
    training: Training
    course: TrainingState = field(default_factory=TrainingState)
    moments: dict[str, Tensor] = field(default_factory=dict)
    best: dict[str, Tensor] = field(default_factory=dict)

    @property
    def is_running(self) -> bool:
        done, patience = len(self.course.history), self.training.early_stopping
        stopped = patience is not None and done - self.course.best_epoch >= patience
        return not (self.course.diverged or stopped or done == self.training.epochs)

    def learning_rate(self, share: float = 0.5) -> float:
        """When `share` of the present epoch is done."""
        training = self.training
        if training.schedule == "one-cycle":
            done = (len(self.course.history) + share) / training.epochs
            return training.learning_rate * min(done / _RISE, (1 - done) / (1 - _RISE))
        if training.schedule == "cosine":
            return training.learning_rate * (1 + math.cos(math.pi * len(self.course.history) / training.epochs)) / 2
        return training.learning_rate * training.plateau_factor**self.course.cuts

    def state(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.network.model.state_dict().items() if isinstance(value, Tensor)}

    def load(self, state: dict[str, Tensor]) -> None:
        for name, value in self.state().items():
            value.copy_(state[name])

    def end_epoch(self, figures: dict[str, float]) -> None:
        course, training = self.course, self.training
        if not all(map(math.isfinite, figures.values())):
            course.diverged = True
            return
        epoch = Epoch(epoch=len(course.history) + 1, learning_rate=self.learning_rate(), **figures)
        course.history.append(epoch)
        if epoch.validation_loss is None:
            return
        if not course.best_epoch or self._score(epoch) > self._score(course.history[course.best_epoch - 1]):
            course.best_epoch = epoch.epoch
            if training.restore_best:
                self.best = {name: value.clone() for name, value in self.state().items()}
        waited = epoch.epoch - max(course.best_epoch, course.last_cut)
        if training.schedule == "plateau" and waited >= training.plateau_patience:
            course.cuts, course.last_cut = course.cuts + 1, epoch.epoch

    def restore_best(self) -> int:
        """Put in place the weights to be tested, and return their epoch."""
        if not self.best:
            return len(self.course.history)
        self.load(self.best)
        return self.course.best_epoch

    def _score(self, epoch: Epoch) -> tuple[float, float]:
        accuracy = epoch.validation_accuracy if self.training.monitor == "accuracy" else 0
        return accuracy or 0, -(epoch.validation_loss or 0)
