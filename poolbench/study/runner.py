"""Gets trials trained and stored, a round at a time, and keeps a failure to the trial that caused it."""

import shutil
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import NamedTuple

from poolbench.datasets.splits import draw
from poolbench.errors import InputError
from poolbench.fast.fallback import SharedStateFound, train_cohorts
from poolbench.fast.paths import COMPILE, GRAPH, PATHS
from poolbench.files import digest
from poolbench.recipe.plan import Plan, Trial
from poolbench.render.blocks import counted
from poolbench.render.progress import Progress
from poolbench.results.outcome import Outcome
from poolbench.results.store import Store
from poolbench.study.cohorts import CohortPlanner, side_by_side
from poolbench.study.dispatch import START_SECONDS, Dispatcher
from poolbench.study.features import caches_of, compute_features, hold, size_notice
from poolbench.study.keys import StoreKeys
from poolbench.study.machine import Machine
from poolbench.study.options import Options
from poolbench.study.positive_class import with_positive_class
from poolbench.study.preflight import Preflight
from poolbench.training.cohort import Cohort, SaveOptions
from poolbench.training.loop import TrialResult
from poolbench.workers.process import Job, JobFailure

_COMPILE_SECONDS = 1800
SHORT_WORK = 1.5e10
"""Multiply-adds that one core trains in about the time that another worker takes to start."""


@dataclass(frozen=True)
class Workers:
    dispatcher: Dispatcher
    machine: Machine
    count: Callable[[], int]
    """How many there are to share a round. A cluster may grow or shrink."""


class TrialRunner:
    """A study asks it for any trials, as often as it likes. Workers and their kernels last from round to round."""

    def __init__(
        self,
        plan: Plan,
        preflight: Preflight,
        keys: StoreKeys,
        store: Store,
        workers: Workers,
        options: Options,
        progress: Progress,
    ) -> None:
        self._preflight, self._keys, self._store, self._workers = preflight, keys, store, workers
        self._options, self._progress, self._execution = options, progress, plan.study.execution
        self._is_timed = plan.study.metric == "seconds"
        self._setting_keys = {
            name: keys.setting(setting, preflight.data[name]) for name, setting in plan.settings.items()
        }
        architectures = {name: keys.component(setting.architecture) for name, setting in plan.settings.items()}
        self._planner = CohortPlanner(
            plan, preflight, self._setting_keys, architectures, workers.machine, options.plain
        )
        self._draw = lru_cache(maxsize=8)(draw)
        self._trial_keys: dict[Trial, str] = {}
        self._outcomes: dict[str, Outcome] = {}
        """By key: what was stored, and what has finished since."""

    def key(self, trial: Trial) -> str:
        """The trial's key in the store. A plain run checks the fast paths, so it never reuses their results."""
        if trial not in self._trial_keys:
            variant = self._keys.component(trial.variant.operator), trial.learning_rate
            how = self._workers.machine.device, self._is_timed, self._options.plain
            setting = self._setting_keys[trial.setting_name]
            self._trial_keys[trial] = digest([setting, variant, trial.seed, trial.fold, how])
        return self._trial_keys[trial]

    def known(self, trials: Iterable[Trial]) -> dict[Trial, Outcome]:
        """The outcomes that need no training: those in the store, of this run, and of networks that cannot be built."""
        keys = {trial: self.key(trial) for trial in trials}
        self._recall(keys.values())
        for trial, key in keys.items():
            if fault := self._preflight.network(trial).fault:
                self._outcomes[key] = Outcome(status="failed", error=fault)
        return {
            trial: with_positive_class(self._outcomes[key], trial.setting, self._preflight.data[trial.setting_name])
            for trial, key in keys.items()
            if key in self._outcomes
        }

    def run(self, trials: Iterable[Trial], may_diverge: bool = False) -> dict[Trial, Outcome]:
        """Train the trials that have no outcome yet. Some are missing from the result only after `fail_fast`."""
        keys = {trial: self.key(trial) for trial in trials}
        known = self.known(keys)
        if self.must_stop(known.values(), may_diverge):
            return known
        if pending := self.pending(keys):
            self._store.require_writable()
        for cache in caches_of(pending):
            if not self._options.scheduler:
                hold(cache, self)
            compute_features(cache, self._workers.dispatcher, self._workers.count(), self._progress)
        stored = len({keys[trial] for trial, outcome in known.items() if outcome.status == "ok"})
        count, work = sum(len(cohort.trials) for cohort in pending), sum(cohort.work for cohort in pending)
        with self._progress.showing(count, stored, work, self._workers.machine.device):
            self._train(pending, may_diverge)
        return self.known(keys)

    def pending(self, trials: Iterable[Trial]) -> list[Cohort]:
        """The cohorts that `run` would train."""
        keys = {trial: self.key(trial) for trial in trials}
        self._recall(keys.values())
        return [rest for cohort in self._planner.cohorts(keys) if (rest := self._unfinished(cohort)).trials]

    def say_feature_sizes(self, trials: Iterable[Trial]) -> None:
        for cache in caches_of(self._planner.cohorts({trial: self.key(trial) for trial in trials})):
            self._progress.say(size_notice(cache))

    def must_stop(self, outcomes: Iterable[Outcome], may_diverge: bool) -> bool:
        """For `fail_fast`. A search for a learning rate expects some of its trials to diverge."""
        faults = ("failed",) if may_diverge else ("failed", "diverged")
        return self._options.fail_fast and any(outcome.status in faults for outcome in outcomes)

    def _recall(self, keys: Iterable[str]) -> None:
        for key in keys:
            if key in self._outcomes or (self._execution.keep_weights and not self._store.weights(key).exists()):
                continue
            if outcome := self._store.get("trials", key, Outcome):
                self._outcomes[key] = outcome

    def _unfinished(self, cohort: Cohort) -> Cohort:
        return cohort.of(key for key in cohort.trials if key not in self._outcomes)

    def _train(self, pending: list[Cohort], may_diverge: bool) -> None:
        progress, dispatcher, device = self._progress, self._workers.dispatcher, self._workers.machine.device
        jobs = (
            [[cohort] for cohort in pending] if self._is_timed else side_by_side(pending, device, self._workers.count())
        )
        waiting = deque(jobs)

        def advance(cohorts: list[Cohort], done: float) -> None:
            for cohort in cohorts:
                progress.advance(cohort.key, done * cohort.work)

        delay = START_SECONDS if sum(cohort.work for cohort in pending) < SHORT_WORK else 0
        for cohorts, result in dispatcher.results(waiting, self._job, advance, delay=delay):
            if retry := _retry(cohorts, result):
                trials = counted(sum(len(cohort.trials) for cohort in cohorts), "trial")
                progress.say(f"A job of {trials} is tried again {retry.how}: {retry.cause}")
                for cohort in cohorts:
                    progress.finish(cohort.key, 0, 0)
                waiting.extendleft([cohort] for cohort in reversed(retry.cohorts))
                continue
            if isinstance(result, JobFailure):
                result = dict.fromkeys(cohorts[0].trials, TrialResult(Outcome(status="failed", error=result.cause)))
            for cohort in cohorts:
                self._keep(cohort, {key: result[key] for key in cohort.trials})
                progress.finish(cohort.key, cohort.work, len(cohort.trials))
            if self.must_stop((each.outcome for each in result.values()), may_diverge):
                return

    def _job(self, cohorts: list[Cohort]) -> Job | None:
        """First takes out of `cohorts` those that another run on the same store has finished meanwhile."""
        for cohort in [each for each in cohorts if self._store.has("trials", next(iter(each.trials)))]:
            self._recall(cohort.trials)
            if not self._unfinished(cohort).trials:
                self._progress.finish(cohort.key, cohort.work, len(cohort.trials))
                cohorts.remove(cohort)
        if not cohorts:
            return None
        checkpoints = self._store.checkpoint(cohorts[0].key).parent
        saving = SaveOptions(checkpoints, self._execution.checkpoint_seconds, self._execution.keep_weights)
        compiles = any(COMPILE not in cohort.ruled_out for cohort in cohorts)
        call = partial(train_cohorts, list(map(self._with_split, cohorts)), saving)
        job = self._workers.dispatcher.job(call, _COMPILE_SECONDS if compiles else 0)
        return replace(job, own_process=cohorts[0].own_process)

    def _with_split(self, cohort: Cohort) -> Cohort:
        setting, seed, fold = cohort.setting, cohort.first.seed, cohort.first.fold
        try:
            return replace(cohort, parts=self._draw(cohort.data, setting.split, setting.validation, seed, fold))
        except InputError:  # the worker meets it again, and it fails this seed's trials alone
            return cohort

    def _keep(self, cohort: Cohort, results: Mapping[str, TrialResult]) -> None:
        for key, result in results.items():
            if result.weights:
                self._store.put_weights(key, result.weights)
        outcomes = {key: result.outcome for key, result in results.items()}
        self._store.put("trials", {key: outcome for key, outcome in outcomes.items() if outcome.status == "ok"})
        self._outcomes |= outcomes
        if all(outcome.status != "failed" for outcome in outcomes.values()):
            checkpoint = self._store.checkpoint(cohort.key)
            checkpoint.unlink(missing_ok=True)
            shutil.rmtree(checkpoint.with_suffix(""), ignore_errors=True)  # those of its trials that started again


class _Retry(NamedTuple):
    cohorts: list[Cohort]
    """Each is a job of its own."""
    how: str
    cause: str


def _retry(cohorts: list[Cohort], result: object) -> _Retry | None:
    """How to go on after a job without results. None if it has them, or if the failure is one trial's own."""
    if isinstance(result, SharedStateFound):
        parts = [part for cohort in cohorts for part in _isolated(cohort, result.reasons)]
        return _Retry(parts, "in separate processes", next(iter(result.reasons.values())))
    if not isinstance(result, JobFailure):
        return None
    if len(cohorts) > 1:
        return _Retry(cohorts, f"as {len(cohorts)} jobs", result.cause)
    cohort, size = cohorts[0], len(cohorts[0].trials)
    if result.kind == "capture" and GRAPH not in cohort.ruled_out:
        without_graph = cohort.without([GRAPH], f"capturing it failed ({result.cause})")
        return _Retry([without_graph], "without a CUDA graph", result.cause)
    if size > 1:
        parts = cohort.divided(2 if result.kind == "memory" else size)
        return _Retry(parts, f"as {len(parts)} jobs", result.cause)
    if result.kind == "died" and cohort.ruled_out.keys() < set(PATHS):  # a kernel may have crashed it
        return _Retry([cohort.without(PATHS, f"with it, {result.cause}")], "with ordinary PyTorch", result.cause)
    return None


def _isolated(cohort: Cohort, reasons: Mapping[str, str]) -> list[Cohort]:
    """A cohort with its own process for each trial that `reasons` names, and one cohort of the rest."""
    rest = cohort.of(key for key in cohort.trials if key not in reasons)
    alone = [cohort.of([key]).without(PATHS, reasons[key]) for key in cohort.trials if key in reasons]
    return [*(replace(each, own_process=True) for each in alone), *([rest] if rest.trials else [])]
