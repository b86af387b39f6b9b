"""A cohort whose trials share a frozen backbone. Each trains its own tail, so their shapes may differ."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from poolbench.datasets.splits import Indices
from poolbench.fast.audit import STRIKES, Audit
from poolbench.fast.backbone.features import Features
from poolbench.fast.backbone.tail_model import TailModel
from poolbench.network.random_streams import RandomState, generator
from poolbench.training.batches import Batches
from poolbench.training.cohort_model import CohortModel
from poolbench.training.trial_state import TrialState

_AUDITED_IMAGES = 2


class SharedBackboneModel(CohortModel):
    """An audit runs the whole network, which is the very cost to be saved, so it takes few images.

    A process audits each operator when it first meets it, and the first of them on a full batch. In every cohort, one
    trial is then audited before each epoch, and the trials take turns.
    """

    def __init__(self, trials: Sequence[TrialState], batches: Batches, features: Features, kernels: bool) -> None:
        super().__init__(trials)
        self._batches, self._features = batches, features
        self._tails = [TailModel(trial, features, kernels, len(batches.labels)) for trial in trials]
        self._audits: dict[TailModel, Audit] = {}
        self._random = [RandomState.now(self.device)] * len(trials)

    def start_epoch(self, steps_taken: int) -> None:
        epoch = steps_taken // self._batches.steps + 1
        turn = (self.trials[0].seed + epoch) % len(self._tails)
        parts = self._batches.parts
        evaluated = parts.validation if len(parts.validation) else parts.train
        for number, tail in enumerate(self._tails):
            tail.start_epoch(steps_taken)
            admitted, operator = tail.front.admitted, tail.trials[0].spec.operator
            variant, full = (type(operator), repr(operator)), self.training.batch_size
            if number == turn or variant not in admitted or full not in admitted:
                audit = self._audits[tail] = self._audits.get(tail) or Audit(tail)
                audit.admit(self._samples(parts.train, _AUDITED_IMAGES if full in admitted else full, epoch))
                audit.admit_evaluation(images for images, _ in self._samples(evaluated, 1, epoch))
                admitted.update([variant, full])
                tail.start_epoch(steps_taken)

    def set_training(self, training: bool) -> None:
        super().set_training(training)
        for tail in self._tails if not training else ():  # by now its kernels have served, if they ever will
            tail.trials[0].progress.note_paths(tail.paths(0))

    def reseed(self, *names: object) -> None:
        super().reseed(*names)
        self._random = [RandomState.now(self.device)] * len(self.trials)

    def step(self, images: Tensor, targets: Tensor) -> Tensor:
        return torch.cat([tail.step(images, targets) for tail in self._each_tail()])

    def logits(self, images: Tensor) -> Tensor:
        return torch.cat([tail.logits(images) for tail in self._each_tail()])

    def set_rates(self, share: float) -> None:
        for tail in self._tails:
            tail.set_rates(share)

    def gradients(self, number: int) -> dict[str, Tensor | None]:
        return self._tails[number].gradients(0)

    def _each_tail(self) -> Iterator[TailModel]:
        """Each draws the random numbers that it would draw alone."""
        if len(self._tails) == 1 or not any(tail.may_draw for tail in self._tails):
            yield from self._tails
            return
        present = None
        for number, tail in enumerate(self._tails):
            if self._random[number] != present:
                self._random[number].restore(self.device)
            yield tail
            present = self._random[number] = RandomState.now(self.device)

    def _samples(self, part: Indices, count: int, epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Batches of images as they are, with their targets."""
        batches, source = self._batches, generator("audited", epoch)
        for _ in range(STRIKES):
            numbers = torch.from_numpy(part)[torch.randperm(len(part), generator=source)[:count]]
            images = batches.normalize(batches.pixels(numbers))
            if part is not batches.parts.train or not batches.is_augmented:
                self._features.label(images, numbers)
            yield images, batches.targets(batches.labels[numbers])
