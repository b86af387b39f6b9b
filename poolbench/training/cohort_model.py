"""What the training loop asks of the model that trains a cohort's M trials on batches of N images of K classes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

from poolbench.network.random_streams import seed_everything, stream_seed
from poolbench.training.trial_state import TrialState, training_dtype


class CohortModel(ABC):
    def __init__(self, trials: Sequence[TrialState]) -> None:
        self.trials = list(trials)
        self.training, self.device = trials[0].training, trials[0].device

    @abstractmethod
    def logits(self, images: Tensor) -> Tensor:
        """M×N×K, or M×N×1 for a sigmoid output."""

    @abstractmethod
    def step(self, images: Tensor, targets: Tensor) -> Tensor:
        """Update every trial on one batch, and return the M×N×K log-probabilities from before the update.

        `targets` is N×K: the weight of each class in each image's loss.
        """

    @abstractmethod
    def set_rates(self, share: float) -> None:
        """Give each trial the learning rate that it has when `share` of the epoch is done."""

    @abstractmethod
    def gradients(self, number: int) -> dict[str, Tensor | None]:
        """One trial's gradients in the last step, by the name of each weight that trains."""

    def start_epoch(self, steps_taken: int) -> None:
        self.set_training(True)
        self.set_rates(0.5)

    def set_training(self, training: bool) -> None:
        for trial in self.trials:
            trial.network.model.train(training)

    def reseed(self, *names: object) -> None:
        """Start every random stream afresh, from these names."""
        seed_everything(stream_seed(*names, "layers"), self.device)
        for trial in self.trials:
            trial.network.reseed(*names)

    def scores(self, images: Tensor) -> Tensor:
        """M×N×K log-probabilities. bfloat16 needs no loss scaling, which would tie the trials' steps together."""
        mixed = self.training.precision == "mixed"
        with torch.autocast(
            "cuda" if self.device.type == "cuda" else "cpu", torch.bfloat16, mixed, cache_enabled=False
        ):
            logits = self.logits(images)
        logits = logits.to(training_dtype(self.training))
        if logits.shape[-1] == 1:  # a sigmoid is a softmax whose other logit is 0
            logits = torch.cat([torch.zeros_like(logits), logits], -1)
        return logits.log_softmax(-1)

    @torch.no_grad()
    def predict(self, batches: Iterable[Tensor], tick: Callable[[], None] = lambda: None) -> Tensor:
        """M×N×K log-probabilities in evaluation mode. `tick` is called before each batch, as a sign of life."""
        self.set_training(False)
        scores = []
        for images in batches:
            tick()
            scores.append(self.scores(images))
        return torch.cat(scores, 1)

    def close(self) -> None:  # noqa: B027  (most models hold nothing that must go at a known time)
        """Called before another model takes over the trials."""


def cross_entropy(scores: Tensor, targets: Tensor) -> Tensor:
    """The sum of the trials' mean losses. One trial's NaN in this sum does not reach another's gradient."""
    return (scores * (targets / -len(targets))).sum()
