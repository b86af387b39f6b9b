"""Gets every pending cohort trained and stored, and keeps a fault to the trial that caused it."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial

from poolbench.fast import compilation
from poolbench.recipe.sections import Execution
from poolbench.render.progress import Progress
from poolbench.results.outcome import Outcome
from poolbench.results.store import Store
from poolbench.study.cohorts import Assignment, convoys
from poolbench.study.dispatch import START_SECONDS, Dispatcher
from poolbench.training.cohort import Cohort, SaveOptions, WorkerContext
from poolbench.training.loop import Trained, train
from poolbench.workers.process import Job, JobFailure

_COMPILE_SECONDS = 1800
_SHORT_WORK = 1.5e10
"""Multiply-adds that one core trains in about the time that another worker takes to start."""

Convoy = list[Assignment]


def _train_here(cohorts: list[Cohort], keepings: list[SaveOptions], context: WorkerContext) -> list[list[Trained]]:
    """A cluster's worker checkpoints only if it can see the store."""
    if (path := keepings[0].checkpoint) and not path.parents[1].is_dir():
        keepings = [replace(keeping, checkpoint=None) for keeping in keepings]
    return train(cohorts, keepings, context)


@dataclass
class Trainer:
    store: Store
    execution: Execution
    device: str
    outcomes: dict[str, Outcome] = field(default_factory=dict)
    """By key: what was stored, and what has finished since."""

    def recall(self, keys: Iterable[str]) -> None:
        for key in keys:
            usable = key not in self.outcomes and (self.store.weights(key).exists() or not self.execution.keep_weights)
            if usable and (outcome := self.store.get("trials", key, Outcome)):
                self.outcomes[key] = outcome

    def pending(self, assignments: Iterable[Assignment]) -> list[Assignment]:
        """Without the entrants that have an outcome."""
        left = ((each, [e for e in each.cohort.entrants if e.key not in self.outcomes]) for each in assignments)
        return [each.of(entrants) for each, entrants in left if entrants]

    def train(
        self,
        pending: list[Assignment],
        workers: int | None,
        dispatcher: Dispatcher,
        progress: Progress,
        fail_fast: bool,
    ) -> None:
        """`workers` is how many share the convoys. With None, no cohort has company."""
        assignments = [replace(each, cohort=replace(each.cohort, compile=self._compiles(each))) for each in pending]
        waiting = deque(convoys(assignments, self.device, workers) if workers else ([each] for each in assignments))

        def job(convoy: Convoy) -> Job | None:
            for assignment in [each for each in convoy if self._is_done(each.cohort)]:
                progress.finish(assignment.cohort.key, assignment.work, len(assignment.cohort.entrants))
                convoy.remove(assignment)
            cohorts, execution = [each.cohort for each in convoy], self.execution
            keepings = [
                SaveOptions(self.store.checkpoint(each.key), execution.checkpoint_seconds, execution.keep_weights)
                for each in cohorts
            ]
            patience = _COMPILE_SECONDS * any(each.compile for each in cohorts)
            return dispatcher.job(partial(_train_here, cohorts, keepings), patience) if convoy else None

        def advance(convoy: Convoy, done: float) -> None:
            for assignment in convoy:
                progress.advance(assignment.cohort.key, done * assignment.work)

        delay = START_SECONDS * (sum(each.work for each in assignments) < _SHORT_WORK)
        for convoy, result in dispatcher.results(waiting, job, advance, delay=delay):
            if isinstance(result, JobFailure) and (retry := _retry(convoy, result)):
                trials = sum(len(each.cohort.entrants) for each in convoy)
                progress.say(f"A cohort of {trials} stopped, and is tried again {retry[0]}: {result.cause}")
                for assignment in convoy:
                    progress.finish(assignment.cohort.key, 0, 0)
                waiting.extendleft([each] for each in reversed(retry[1]))
                continue
            results = (
                [[Trained(Outcome(status="failed", error=result.cause))]] if isinstance(result, JobFailure) else result
            )
            for assignment, own in zip(convoy, results, strict=True):
                self._keep(assignment.cohort, own)
                progress.finish(assignment.cohort.key, assignment.work, len(own))
            if fail_fast and any(each.outcome.status != "ok" for own in results for each in own):
                return

    def _is_done(self, cohort: Cohort) -> bool:
        keys = [entrant.key for entrant in cohort.entrants]
        if self.store.has("trials", keys[0]):  # another run that shares the store may have got there first
            self.recall(keys)
        return all(key in self.outcomes for key in keys)

    def _compiles(self, assignment: Assignment) -> bool:
        wanted, pooled = self.execution.compile, [entrant.pooled for entrant in assignment.cohort.entrants]
        pays = compilation.pays(assignment.multiply_adds, pooled, self.device) if wanted == "auto" else wanted
        return pays and compilation.can_compile(self.device)

    def _keep(self, cohort: Cohort, results: list[Trained]) -> None:
        by_key = {entrant.key: result for entrant, result in zip(cohort.entrants, results, strict=True)}
        for key, result in by_key.items():
            if result.weights:
                self.store.put_weights(key, result.weights)
        self.store.put("trials", {key: each.outcome for key, each in by_key.items() if each.outcome.status == "ok"})
        self.outcomes |= {key: result.outcome for key, result in by_key.items()}
        if all(result.outcome.status != "failed" for result in results):
            self.store.checkpoint(cohort.key).unlink(missing_ok=True)


def _retry(convoy: Convoy, fault: JobFailure) -> tuple[str, list[Assignment]] | None:
    """How to go on, and with what; None once the fault is known to be one trial's own."""
    first, size = convoy[0], len(convoy[0].cohort.entrants)
    if len(convoy) > 1:
        return f"as {len(convoy)}", convoy
    if fault.kind == "capture":
        return "without a CUDA graph", [replace(first, cohort=replace(first.cohort, capture=False))]
    pieces = first.divided(2 if fault.kind == "memory" else size)
    return (f"as {len(pieces)}", pieces) if size > 1 else None
