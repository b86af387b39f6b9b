"""Checks a fast model against ordinary PyTorch, before it trains and again in every epoch.

Each trial has a twin: the same network as a `PlainModel`. For an audited step the twin takes the trial's weights,
buffers and random streams, and computes the same batch. The fast model's own step is the real one, so an audit
changes no number.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

from poolbench.fast.agreement import Disagreement, Observed, Rounding, disagreement, observe
from poolbench.fast.effects import keeps_state
from poolbench.fast.paths import PATHS, FastModel, PathFailure
from poolbench.network.random_streams import RandomState, generator
from poolbench.training.batches import Batches
from poolbench.training.cohort_model import CohortModel
from poolbench.training.plain_model import PlainModel
from poolbench.training.trial_state import TrialState

STRIKES = 3
"""A disagreement that could be chance is a mismatch once it has occurred in this many batches in a row."""

_MOST_DRAWS = 2**18
_SAMPLE_IMAGES = 2
_STEPS_BETWEEN_FULL_AUDITS = 128
"""Where a twin's step is slow, audits between these take only a few images of their batch."""


class Twin:
    """A trial's network once more, run as it was written."""

    def __init__(self, trial: TrialState, device: torch.device | None = None) -> None:
        self.trial = TrialState(trial.spec, trial.training, trial.seed, device or trial.device)
        self._model, self._network = PlainModel(self.trial), self.trial.network
        self.rounding = Rounding.of(trial.training, trial.device)
        self.noise: dict[bool, dict[str, float]] = {True: {}, False: {}}
        """In training and in evaluation, how far rounding has been seen to move each result."""

    def follow(self, trial: TrialState) -> None:
        """Take the trial's state, and that of the random generators, as the start of each `run`."""
        self._network.load(trial.network.tensors())
        self._buffers = {name: buffer.clone() for name, buffer in self._network.model.named_buffers()}
        self._random = RandomState.now(self.trial.device)
        self._streams = _stream_states(trial) if trial.device == self.trial.device else []

    def run(self, images: Tensor, targets: Tensor | None, training: bool, nudge: bool = False) -> Observed:
        """With `targets`, gradients are taken too. A nudge lasts until the next `follow`."""
        device = self.trial.device
        for name, buffer in self._network.model.named_buffers():
            buffer.copy_(self._buffers[name])
        for stream, state in zip(self._network.own_streams(), self._streams, strict=False):
            stream.source(device).set_state(state)
        if nudge:
            _scatter(self.trial, self.rounding.nudge, 0, "nudge")
        self._random.restore(device)
        self._model.set_training(training)
        if targets is None:
            scores, gradients = self._model.scores(images)[0], {}
        else:
            scores, gradients = self._model.backward(images, targets)[0], self._model.gradients(0)
        return observe(scores, gradients, {name: each.clone() for name, each in self._network.model.named_buffers()})

    def drew_random_numbers(self) -> bool:
        """Whether the last `run` did."""
        streams = zip(_stream_states(self.trial), self._streams, strict=False)
        return RandomState.now(self.trial.device) != self._random or not all(itertools.starmap(torch.equal, streams))


class Audit:
    """Raises `PathFailure` at a mismatch."""

    def __init__(self, model: FastModel) -> None:
        self._model, self._twins = model, [Twin(trial) for trial in model.trials]
        self._strikes = {True: Counter[int](), False: Counter[int]()}  # in training and in evaluation, by trial

    def is_undecided(self, training: bool) -> bool:
        """Whether the last batch gave a disagreement that the next must confirm or clear."""
        return bool(self._strikes[training])

    def admit(self, batches: Iterable[tuple[Tensor, Tensor]], steps: int = 1) -> None:
        """Audit training steps in which every trial has other weights, and undo them.

        A cohort's trials start alike, and many weights start at 0 or 1. Both would hide a mix-up.
        """
        with undone(self._model.trials):
            for number, trial in enumerate(self._model.trials):
                _scatter(trial, 0.1, 0.01, "admission", number)
            self._model.reseed("admission")
            for step, batch in enumerate(batches):
                if step >= steps and not self.is_undecided(training=True):
                    break
                self.step(*batch)

    @torch.no_grad()
    def admit_evaluation(self, batches: Iterable[Tensor]) -> None:
        """Audit the first batch in evaluation mode, and as many more as it takes to decide."""
        self._model.set_training(False)
        for images in batches:
            self.evaluate(images)
            if not self.is_undecided(training=False):
                break

    def step(self, images: Tensor, targets: Tensor) -> Tensor:
        return self._check(partial(self._model.step, images, targets), images, targets)

    def evaluate(self, images: Tensor) -> Tensor:
        return self._check(partial(self._model.scores, images), images, None)

    def sample(self, images: Tensor, targets: Tensor | None) -> None:
        """Audit a pass over the first few images of a batch, and undo it. With `targets`, it is a training step's."""
        model, images = self._model, images[:_SAMPLE_IMAGES]
        with _buffers_and_streams_undone(model.trials):
            if targets is None:
                self.evaluate(images)
            else:
                targets = targets[:_SAMPLE_IMAGES]
                self._check(partial(model.backward, images, targets), images, targets)

    def _check(self, compute: Callable[[], Tensor], images: Tensor, targets: Tensor | None) -> Tensor:
        model, training = self._model, targets is not None
        for twin, trial in zip(self._twins, model.trials, strict=True):
            twin.follow(trial)
        scores = compute()
        random_state, mismatches = RandomState.now(model.device), dict[int, str]()
        for number, (twin, trial) in enumerate(zip(self._twins, model.trials, strict=True)):
            buffers = dict(trial.network.model.named_buffers())
            found = observe(scores[number], model.gradients(number) if training else {}, buffers)
            expected = twin.run(images, targets, training)
            if changed := twin.trial.python_state.changed() or trial.python_state.changed():
                raise PathFailure([trial.key], PATHS, keeps_state(changed))
            streams = zip(_stream_states(trial), _stream_states(twin.trial), strict=True)
            if RandomState.now(model.device) != random_state or not all(itertools.starmap(torch.equal, streams)):
                problem: Disagreement | None = Disagreement("other random numbers were drawn", is_certain=True)
            else:
                nudged = partial(twin.run, images, targets, training, nudge=True)
                problem = disagreement(found, expected, nudged, twin.rounding, twin.noise[training])
            strikes = self._strikes[training]
            if not problem:
                del strikes[number]
                continue
            strikes[number] += 1
            if problem.is_certain or strikes[number] >= STRIKES:
                mismatches[number] = problem.description
        random_state.restore(model.device)
        if mismatches:
            raise self._failure(mismatches, "training" if training else "evaluation")
        return scores

    def _failure(self, mismatches: dict[int, str], mode: str) -> PathFailure:
        served = {path for number in mismatches for path in self._model.served(number)}
        paths = [path for path in PATHS if path in served][:1] or PATHS
        reason = f"in {mode} it differed from ordinary PyTorch: {next(iter(mismatches.values()))}"
        return PathFailure([self._model.trials[number].key for number in mismatches], paths, reason)


class AuditedModel(CohortModel):
    """Audits a fast model on admission, at the end of every epoch, and in its first validation and its tests."""

    def __init__(self, model: FastModel, batches: Batches, may_sample: bool = False) -> None:
        """With `may_sample`, an audit soon after one of a whole batch takes only a few images of its batch."""
        super().__init__(model.trials)
        self._model, self._batches, self._audit = model, batches, Audit(model)
        self._is_admitted, self._has_validated, self._step = False, False, 0
        self._may_sample, self._steps_unaudited = may_sample, 0

    def start_epoch(self, steps_taken: int) -> None:
        if not self._is_admitted:
            self._model.start_epoch(steps_taken)
            self._audit.admit(itertools.islice(self._batches.training(0), STRIKES))
            self._is_admitted = True
        self._model.start_epoch(steps_taken)
        self._step = 0

    def step(self, images: Tensor, targets: Tensor) -> Tensor:
        self._step, self._steps_unaudited = self._step + 1, self._steps_unaudited + 1
        # A short last batch bypasses the graph and the compiled code, so the last full one is audited.
        is_due = self._step == max(self._batches.full_steps, 1)
        is_recent = self._steps_unaudited < _STEPS_BETWEEN_FULL_AUDITS
        # A few images must not clear a disagreement that a whole batch has shown.
        is_sampled = is_due and self._may_sample and is_recent and not self._audit.is_undecided(training=True)
        if is_sampled:
            self._audit.sample(images, targets)
        if (is_due and not is_sampled) or self._audit.is_undecided(training=True):
            scores, self._steps_unaudited = self._audit.step(images, targets), 0
        else:
            scores = self._model.step(images, targets)
        for number, trial in enumerate(self.trials if is_due else []):
            trial.progress.note_paths(self._model.paths(number))
        return scores

    @torch.no_grad()
    def predict(self, batches: Iterable[Tensor], tick: Callable[[], None] = lambda: None) -> Tensor:
        self.set_training(False)
        scores, is_due = list[Tensor](), not (self._has_validated and self.trials[0].is_running)
        is_sampled = self._may_sample and self._has_validated and not self._audit.is_undecided(training=False)
        self._has_validated = True
        for images in batches:
            tick()
            if is_due and is_sampled and not scores:
                self._audit.sample(images, None)
            is_audited = (is_due and not is_sampled and not scores) or self._audit.is_undecided(training=False)
            scores.append(self._audit.evaluate(images) if is_audited else self._model.scores(images))
        return torch.cat(scores, 1)

    def logits(self, images: Tensor) -> Tensor:
        return self._model.logits(images)

    def set_rates(self, share: float) -> None:
        self._model.set_rates(share)

    def set_training(self, training: bool) -> None:
        self._model.set_training(training)

    def gradients(self, number: int) -> dict[str, Tensor | None]:
        return self._model.gradients(number)

    def close(self) -> None:
        self._model.close()


@contextmanager
def undone(trials: Sequence[TrialState]) -> Iterator[Callable[[], None]]:
    """After the block, the trials' weights, buffers and optimiser state are as before. Yields what puts them back."""
    states = [state for trial in trials for state in trial.optimizer_state.values()]
    tensors = [tensor for trial in trials for tensor in trial.network.tensors().values()]
    saved = [(tensor, tensor.clone()) for tensor in (*tensors, *(each for state in states for each in state.values()))]
    empty_states = [state for state in states if not state]

    def undo() -> None:
        for tensor, before in saved:
            tensor.copy_(before)
        for state in empty_states:
            state.clear()

    try:
        yield undo
    finally:
        undo()


@contextmanager
def _buffers_and_streams_undone(trials: Sequence[TrialState]) -> Iterator[None]:
    device = trials[0].device
    buffers = [(buffer, buffer.clone()) for trial in trials for buffer in trial.network.model.buffers()]
    sources = [stream.source(device) for trial in trials for stream in trial.network.own_streams()]
    random_state, states = RandomState.now(device), [source.get_state() for source in sources]
    yield
    for buffer, before in buffers:
        buffer.detach().copy_(before)
    for source, state in zip(sources, states, strict=True):
        source.set_state(state)
    random_state.restore(device)


@torch.no_grad()
def _scatter(trial: TrialState, relative: float, absolute: float, *stream: object) -> None:
    """Move each weight at random, by about `relative` times its size and by about `absolute`."""
    source, frozen = generator(*stream), trial.network.frozen()
    for weight in trial.network.model.parameters():
        if weight.is_floating_point() and weight not in frozen:
            # Drawing is slow, so a large weight's rows go in blocks that share their random numbers.
            rows = torch.atleast_1d(weight)
            blocks = rows.split(max(_MOST_DRAWS * len(rows) // max(rows.numel(), 1), 1))
            noise = torch.empty(blocks[0].shape).uniform_(-2, 2, generator=source).to(weight)
            for block in blocks:
                block.addcmul_(noise[: len(block)], block.abs().mul_(relative).add_(absolute))


def _stream_states(trial: TrialState) -> list[Tensor]:
    return [stream.source(trial.device).get_state() for stream in trial.network.own_streams()]
