"""Times a cohort for a dry run, by putting a few of its batches through the real training loop. Nothing is kept."""

import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from poolbench.datasets.splits import Indices, Parts
from poolbench.fast.backbone.feature_cache import BLOCK
from poolbench.fast.backbone.front import front_for
from poolbench.fast.cuda.interleave import interleave
from poolbench.fast.fallback import model_maker, reads_features
from poolbench.fast.paths import COMPILE, PATHS, PathFailure
from poolbench.recipe.sections import Setting
from poolbench.training.batches import Batches
from poolbench.training.cohort import Cohort, SaveOptions, WorkerContext
from poolbench.training.loop import TrialResult, train
from poolbench.training.trial_state import TrialState

Batch = TypeVar("Batch")

_EPOCHS = 2


@dataclass(frozen=True)
class Rehearsal:
    cohort: Cohort
    steps: int
    """In each epoch, at most."""
    keeps_weights: bool


@dataclass(frozen=True)
class Pace:
    """Seconds and bytes."""

    trial_count: int
    """How many trials were timed together."""
    once: float
    """For each worker, mostly to compile kernels."""
    per_cohort: float
    per_epoch: float
    per_training_image: float
    per_evaluated_image: float
    per_feature: float
    """To compute one image's features, where they are cached."""
    record: int
    """One trial's, in the store, without its history and predictions."""
    weights: int
    memory: int | None
    gpu_memory: int | None
    retires_worker: bool


@dataclass
class _Log:
    """Filled in while the loop runs. Of two passes over the same batches, the later counts."""

    device: torch.device
    steps: dict[int, list[float]] = field(default_factory=dict)
    ends: dict[int, float] = field(default_factory=dict)
    """By epoch: the seconds of each step, and the time of the last one's end."""
    evaluations: list[list[float]] = field(default_factory=list)
    evaluation_batch: int = 0
    sizes: tuple[int, ...] = ()

    def now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()

    def timed(self, batches: Iterable[Batch], seconds: list[float]) -> Iterator[Batch]:
        """A batch's time runs until the loop asks for the next."""
        last = self.now()
        for batch in batches:
            yield batch
            seconds.append((now := self.now()) - last)
            last = now


def rehearse(rehearsal: Rehearsal, context: WorkerContext) -> Pace:
    cohort = rehearsal.cohort.without([COMPILE], "it would take longer than the rehearsal")
    try:
        return _pace(replace(rehearsal, cohort=_with_epochs(cohort)), context)
    except PathFailure as failure:  # as it will in the real run
        alone = cohort.of(list(failure.keys)[:1]).without(PATHS, failure.reason)
        return _pace(replace(rehearsal, cohort=_with_epochs(alone)), context)


def _with_epochs(cohort: Cohort) -> Cohort:
    def shortened(setting: Setting) -> Setting:
        training = setting.training.model_copy(update={"epochs": _EPOCHS, "early_stopping": None})
        return setting.model_copy(update={"training": training})

    trials = {key: replace(trial, setting=shortened(trial.setting)) for key, trial in cohort.trials.items()}
    return replace(cohort, trials=trials)


def _pace(rehearsal: Rehearsal, context: WorkerContext) -> Pace:
    cohort = rehearsal.cohort
    features = _FewFeatures(cohort, context) if reads_features(cohort) else None
    cold = _run(replace(rehearsal, steps=1), features, context)[0]  # compiles kernels and takes memory
    total, log, results = _run(rehearsal, features, context)
    if len(log.ends) < _EPOCHS or not log.evaluations:
        raise FloatingPointError("its trials diverged")
    train_size, validation_size, test_size = log.sizes
    # The audit takes longest, and comes once an epoch. It may also come in an evaluation's first batch.
    steps = [seconds for own in log.steps.values() for seconds in sorted(own)[: max(len(own) - 1, 1)]]
    per_image = float(np.mean(steps)) * len(log.steps[0]) / train_size
    whole_batches = [seconds for own in log.evaluations for seconds in own[1:]]
    per_evaluated = float(np.median(whole_batches)) / log.evaluation_batch
    epoch = log.ends[1] - log.ends[0]
    per_cohort = max(total - _EPOCHS * epoch - (validation_size + test_size) * per_evaluated, 0)
    per_epoch = max(epoch - train_size * per_image - validation_size * per_evaluated, 0)
    result = next(iter(results.values()))
    return Pace(
        trial_count=len(cohort.trials),
        once=max(cold - per_cohort - _EPOCHS * per_epoch, 0),
        per_cohort=per_cohort,
        per_epoch=per_epoch,
        per_training_image=per_image,
        per_evaluated_image=per_evaluated,
        per_feature=features.seconds_each if features else 0,
        record=len(result.outcome.model_dump_json(exclude={"history", "predictions"})),
        weights=len(result.weights or b""),
        memory=peak_memory(with_shared=False),
        gpu_memory=torch.cuda.max_memory_reserved(context.device) if context.device.type == "cuda" else None,
        retires_worker=cohort.own_process,
    )


def _run(
    rehearsal: Rehearsal, features: "_FewFeatures | None", context: WorkerContext
) -> tuple[float, _Log, dict[str, TrialResult]]:
    cohort, log = rehearsal.cohort, _Log(context.device)
    make_model, batches_class = model_maker(cohort, features, context.device)
    shortened = _shortened(batches_class, rehearsal.steps, features.images if features else None, log)
    start = log.now()
    training = train(cohort, make_model, SaveOptions(weights=rehearsal.keeps_weights), context, shortened)
    (results,) = interleave([training], context.device)
    return log.now() - start, log, results


def _shortened(batches_class: type[Batches], steps: int, images: Indices | None, log: _Log) -> type[Batches]:
    """Batches with short epochs. Training images, or just `images`, stand in for every part of the data."""

    class Shortened(batches_class):  # type: ignore[valid-type, misc]
        parts: Parts

        def __init__(self, setting: Setting, *arguments: Any) -> None:
            super().__init__(setting, *arguments)
            train, validation, _ = self.parts
            if (count := steps * setting.training.batch_size) < len(train):
                self.steps, self.full_steps, self._lone = steps, steps, 0
            evaluated = self._evaluation_batch * min(max(steps // 4, 2), 16)
            log.sizes = min(count, len(train)), evaluated if len(validation) else 0, evaluated
            log.evaluation_batch = self._evaluation_batch
            self.parts = Parts(*(np.resize(train if images is None else images, size) for size in log.sizes))

        def training(self, epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
            log.steps[epoch] = []
            yield from log.timed(super().training(epoch), log.steps[epoch])
            log.ends[epoch] = log.now()

        def evaluation(self, part: Indices, change: Callable[[Tensor], Tensor] | None = None) -> Iterator[Tensor]:
            log.evaluations.append([])
            return log.timed(super().evaluation(part, change), log.evaluations[-1])

    return Shortened


class _FewFeatures:
    """Stands in for the cache of a frozen backbone's features, with one block of images."""

    def __init__(self, cohort: Cohort, context: WorkerContext) -> None:
        torch.set_num_threads(1)
        key, trial = next(iter(cohort.trials.items()))
        front = front_for(TrialState.start(key, trial, cohort.data, context.device))
        batches = Batches(cohort.setting, cohort.data, trial.seed, trial.fold, context.device)
        self.images = np.sort(batches.parts.train[:BLOCK])
        pixels = batches.normalize(batches.pixels(torch.from_numpy(self.images)))
        front(pixels[:2])  # the first call is slower
        start = time.perf_counter()
        self._rows = front(pixels).cpu()
        self.seconds_each = (time.perf_counter() - start) / len(self.images)

    def __call__(self, numbers: Tensor) -> Tensor:
        return self._rows[np.searchsorted(self.images, numbers.numpy())]


def peak_memory(with_shared: bool) -> int | None:
    """The most bytes that this process has held. Only Linux can leave out the files that processes share."""
    with suppress(OSError, KeyError):
        status = dict(re.findall(r"(\w+):\s+(\d+) kB", Path("/proc/self/status").read_text(encoding="utf-8")))
        return 1024 * (int(status["VmHWM"]) - (0 if with_shared else int(status["RssFile"])))
    if sys.platform == "win32":
        return None
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
