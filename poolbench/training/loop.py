"""The one training loop."""

import time
from collections.abc import Callable, Generator
from typing import NamedTuple

import torch
from torch import Tensor

from poolbench.results.outcome import Outcome
from poolbench.training import checkpoint
from poolbench.training.batches import Batches
from poolbench.training.cohort import Cohort, SaveOptions, WorkerContext
from poolbench.training.cohort_model import CohortModel
from poolbench.training.scoring import score
from poolbench.training.trial_state import TrialState
from poolbench.training.weights import weights_archive

_TALLY_STEPS = 64
"""Scores are summed this many steps at a time, which is cheaper than after each."""
_TURN_STEPS = 16
"""The loop pauses after this many steps, so that other cohorts on the same GPU can hand it work too."""

MakeModel = Callable[[list[TrialState], Batches], CohortModel]
_Figures = dict[str, list[float]]


class TrialResult(NamedTuple):
    outcome: Outcome
    weights: bytes | None = None


def train(
    cohort: Cohort,
    make_model: MakeModel,
    options: SaveOptions,
    context: WorkerContext,
    batches_class: type[Batches] = Batches,
) -> Generator[None, None, dict[str, TrialResult]]:
    """Train and test a cohort's trials. The generator's value is each trial's result, by key."""
    torch.set_num_threads(cohort.threads)
    seed, fold, epochs = cohort.first.seed, cohort.first.fold, cohort.setting.training.epochs
    batches = batches_class(cohort.setting, cohort.data, seed, fold, context.device, cohort.parts)
    trials = [TrialState.start(key, trial, cohort.data, context.device) for key, trial in cohort.trials.items()]
    path = options.checkpoints and options.checkpoints / f"{cohort.key}.npz"
    if path:
        checkpoint.restore(path, trials)
    model: CohortModel | None = None
    last_saved = time.monotonic()

    def model_of(wanted: list[TrialState]) -> CohortModel:
        if model and model.trials == wanted:
            return model
        if model:
            model.close()
        return make_model(wanted, batches)

    try:
        while running := [trial for trial in trials if trial.is_running]:
            model, epoch = model_of(running), len(running[0].progress.history)
            model.start_epoch(epoch * batches.steps)
            model.reseed(seed, fold, epoch)
            started = time.monotonic()
            figures = yield from _train_epoch(model, batches, epoch, lambda done: context.tick(done / epochs))
            now = time.monotonic()
            for number, trial in enumerate(running):
                trial.progress.seconds += (now - started) / len(running)
                trial.end_epoch({name: values[number] for name, values in figures.items()})
            if path and (now - last_saved) + (now - started) >= options.checkpoint_seconds:
                checkpoint.save(path, trials)
                last_saved = now

        results = {trial: TrialResult(_diverged(trial)) for trial in trials if trial.progress.diverged}
        if finished := [trial for trial in trials if trial not in results]:
            tested_epochs = [trial.restore_best() for trial in finished]
            model = model_of(finished)
            model.reseed(seed, fold, "test")
            outcomes = score(model, batches, cohort, context)
            for trial, epoch, outcome in zip(finished, tested_epochs, outcomes, strict=True):
                course = {"history": trial.progress.history, "fast_paths": trial.progress.fast_paths}
                outcome = outcome.model_copy(update={**course, "tested_epoch": epoch})
                weights = weights_archive(trial, batches.channel_statistics()) if options.weights else None
                results[trial] = TrialResult(outcome, weights)
    finally:
        if model:
            model.close()
    return {trial.key: results[trial] for trial in trials}


def _train_epoch(
    model: CohortModel, batches: Batches, epoch: int, tick: Callable[[float], None]
) -> Generator[None, None, _Figures]:
    """Train for one epoch and validate. Returns each figure for each trial."""
    totals, scores, targets = [], [], []
    for step, (images, target) in enumerate(batches.training(epoch), 1):
        if model.training.schedule == "one-cycle":
            model.set_rates((step - 0.5) / batches.steps)
        scores.append(model.step(images, target))
        targets.append(target)
        if step % _TALLY_STEPS == 0 or step == batches.steps:
            totals.append(_tally(torch.cat(scores, 1), torch.cat(targets).argmax(1)))
            scores, targets = [], []
        tick(epoch + step / batches.steps)
        if step % _TURN_STEPS == 0 or step == batches.steps:
            yield
    loss, accuracy = (torch.stack(totals).sum(0) / len(batches.parts.train)).tolist()
    figures = {"train_loss": loss, "train_accuracy": accuracy}
    if count := len(batches.parts.validation):
        held_out = model.predict(batches.evaluation(batches.parts.validation), lambda: tick(epoch + 1))
        loss, accuracy = (_tally(held_out, batches.labels[batches.parts.validation]) / count).tolist()
        figures |= {"validation_loss": loss, "validation_accuracy": accuracy}
    return figures


def _tally(scores: Tensor, labels: Tensor) -> Tensor:
    """From M×N×K log-probabilities, a 2×M tensor: each trial's summed loss, and its number of right answers."""
    loss = -scores.gather(2, labels.expand(len(scores), -1)[..., None]).sum((1, 2), dtype=torch.float64)
    return torch.stack([loss, (scores.argmax(2) == labels).sum(1)])


def _diverged(trial: TrialState) -> Outcome:
    history = trial.progress.history
    error = f"the loss became NaN or infinite in epoch {len(history) + 1}"
    return Outcome(status="diverged", error=error, history=history)
