"""Trains cohorts on the fast paths that are open to them, and again without any path that fails."""

from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from poolbench.errors import CaptureError, StorageError, describe_briefly
from poolbench.fast.audit import AuditedModel
from poolbench.fast.backbone.feature_cache import FeatureCache
from poolbench.fast.backbone.features import Features, NumberedBatches
from poolbench.fast.backbone.shared_model import SharedBackboneModel
from poolbench.fast.buffered_model import BufferedModel
from poolbench.fast.cuda.cpu_check import check_against_cpu
from poolbench.fast.cuda.interleave import interleave
from poolbench.fast.effects import keeps_state
from poolbench.fast.kernel_model import KernelModel
from poolbench.fast.kernels.launching import KernelError
from poolbench.fast.paths import BACKBONE, COMPILE, CONVOLUTIONS, GRAPH, KERNELS, PATHS, STACKING, PathFailure
from poolbench.network.python_state import Snapshot
from poolbench.training.batches import Batches
from poolbench.training.cohort import Cohort, SaveOptions, WorkerContext
from poolbench.training.cohort_model import CohortModel
from poolbench.training.loop import MakeModel, TrialResult, train
from poolbench.training.plain_model import PlainModel
from poolbench.training.trial_state import TrialState

Results = dict[str, TrialResult]

_HEAVY_STEP = 5e7
"""Multiply-adds in the forward passes of a cohort's step. Below this, auditing a whole batch costs next to nothing."""


@dataclass(frozen=True)
class SharedStateFound:
    """Some trials changed state that other trials can see, so none of the job's results counts."""

    reasons: dict[str, str]
    """By the keys of those trials."""
    retires_worker = True


def train_cohorts(
    cohorts: Sequence[Cohort], options: SaveOptions, context: WorkerContext
) -> Results | SharedStateFound:
    """Train and test some cohorts side by side. No cohort's numbers depend on the others."""
    if options.checkpoints and not options.checkpoints.parent.is_dir():  # a cluster's worker may not see the store
        options = replace(options, checkpoints=None)
    snapshots = {
        key: partial(Snapshot, architecture=trial.setting.architecture, operator=trial.variant.operator)
        for cohort in cohorts
        if not cohort.own_process
        for key, trial in cohort.trials.items()
    }
    before = {key: snapshot() for key, snapshot in snapshots.items()}
    results = interleave([_train(cohort, options, context) for cohort in cohorts], context.device)
    changes = {key: snapshot().changed_since(before[key], but_new_keys=True) for key, snapshot in snapshots.items()}
    if reasons := {key: keeps_state(changed) for key, changed in changes.items() if changed}:
        return SharedStateFound(reasons)
    return {key: result for own in results for key, result in own.items()}


def _train(cohort: Cohort, options: SaveOptions, context: WorkerContext) -> Generator[None, None, Results]:
    is_plain, failure = cohort.ruled_out.keys() >= set(PATHS), None
    try:
        results = yield from _train_on_open_paths(cohort, options, context)
    except PathFailure as error:
        failure = error.with_traceback(None)
    except KernelError as error:
        failure = PathFailure(cohort.trials, [KERNELS, CONVOLUTIONS], f"a kernel could not run here ({error})")
    except Exception as error:
        # The driver divides a cohort that raises, and replaces a worker whose capture failed.
        if is_plain or len(cohort.trials) > 1 or isinstance(error, CaptureError | StorageError):
            raise
        failure = PathFailure(cohort.trials, PATHS, f"with it, training raised {describe_briefly(error)}")

    if options.checkpoints:  # those of the smaller cohorts go when this cohort's does
        options = replace(options, checkpoints=options.checkpoints / cohort.key)
    if failure:
        return (yield from _train_again(cohort, failure, options, context))
    results = {key: _with_reasons(result, cohort) for key, result in results.items()}
    for key in [key for key, result in results.items() if result.outcome.status == "diverged" and not is_plain]:
        # NaN weights hide which step made them, so only ordinary PyTorch may call a trial diverged.
        reason = "the trial diverged on it, and was trained again"
        result = (yield from _train(cohort.of([key]).without(PATHS, reason), options, context))[key]
        results[key] = result if result.outcome.status == "diverged" else _with_note(result, PATHS, reason)
    return results


def _train_again(
    cohort: Cohort, failure: PathFailure, options: SaveOptions, context: WorkerContext
) -> Generator[None, None, Results]:
    """The other trials start again too, so that their numbers do not depend on when the failure came."""
    failed, results = cohort.of(failure.keys).without(failure.paths, failure.reason), Results()
    if STACKING in failure.paths:
        failed = failed.without([CONVOLUTIONS], failure.reason)
    if others := [key for key in cohort.trials if key not in failed.trials]:
        results |= yield from _train(cohort.of(others), options, context)
    for part in failed.divided(len(failed.trials) if STACKING in failed.ruled_out else 1):
        for key, result in (yield from _train(part, options, context)).items():
            results[key] = _with_note(result, failure.paths, failure.reason)
    return results


def _train_on_open_paths(
    cohort: Cohort, options: SaveOptions, context: WorkerContext
) -> Generator[None, None, Results]:
    cached = FeatureCache(cohort).open(context) if reads_features(cohort) else None
    make_model, batches_class = model_maker(cohort, cached, context.device)
    return train(cohort, make_model, options, context, batches_class)


def reads_features(cohort: Cohort) -> bool:
    """Whether it trains on a frozen backbone's cached features."""
    return cohort.backbone is not None and cohort.backbone.is_cached and BACKBONE not in cohort.ruled_out


def model_maker(
    cohort: Cohort, cached: Callable[[Tensor], Tensor] | None, device: torch.device
) -> tuple[MakeModel, type[Batches]]:
    """The model and the batches for the cohort's open paths. `cached` gives the features of images by number."""
    if not cohort.backbone or BACKBONE in cohort.ruled_out:
        return partial(_make_model, cohort), Batches
    features, kernels = Features(cached, device), KERNELS not in cohort.ruled_out
    return partial(SharedBackboneModel, features=features, kernels=kernels), NumberedBatches if cached else Batches


def _make_model(cohort: Cohort, trials: list[TrialState], batches: Batches) -> CohortModel:
    paths = {path for path in PATHS if path not in cohort.ruled_out} - {BACKBONE}
    if trials[0].device.type == "cuda" and not cohort.own_process:
        for trial in trials:
            check_against_cpu(trial, batches)
    if not paths:
        return PlainModel(*trials)
    if paths.isdisjoint({STACKING, GRAPH, COMPILE}):
        return AuditedModel(KernelModel(*trials), batches)
    model = BufferedModel(trials, paths)
    if GRAPH in paths and batches.full_steps and trials[0].is_running:
        model.capture(next(batches.training(0)))
    is_heavy = cohort.work / (batches.steps * cohort.setting.training.epochs) >= _HEAVY_STEP
    # Only a batch of the recipe's size goes through a graph or compiled code.
    return AuditedModel(model, batches, may_sample=is_heavy and paths.isdisjoint({GRAPH, COMPILE}))


def _with_reasons(result: TrialResult, cohort: Cohort) -> TrialResult:
    """Add the paths that were never tried to those that the model accounted for."""
    known = {**result.outcome.fast_paths, **cohort.ruled_out}
    paths = {path: known[path] for path in reversed(PATHS) if path in known}
    return result._replace(outcome=result.outcome.model_copy(update={"fast_paths": paths}))


def _with_note(result: TrialResult, paths: Collection[str], reason: str) -> TrialResult:
    given_up = dict.fromkeys(paths, reason) | result.outcome.paths_given_up
    return result._replace(outcome=result.outcome.model_copy(update={"paths_given_up": given_up}))
