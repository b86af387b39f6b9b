"""Gets every pending cohort trained and stored, and keeps a fault to the trial that caused it."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import partial

from poolbench.engine import compilation
from poolbench.engine.cohort import Cohort, Context, Keeping
from poolbench.engine.loop import Trained, train
from poolbench.recipe.sections import Execution
from poolbench.render.progress import Progress
from poolbench.results.outcome import Outcome
from poolbench.results.store import Store
from poolbench.study.dispatch import START_SECONDS, Dispatcher
from poolbench.study.grouping import Assignment
from poolbench.workers.process import Fault, Job

_COMPILE_SECONDS = 1800
_SHORT_WORK = 1.5e10
"""Multiply-adds that one core trains in about the time that another worker takes to start."""


def _train_here(cohort: Cohort, keeping: Keeping, context: Context) -> list[Trained]:
    """A cluster's worker checkpoints only if it can see the store."""
    if keeping.checkpoint and not keeping.checkpoint.parents[1].is_dir():
        keeping = replace(keeping, checkpoint=None)
    return train(cohort, keeping, context)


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

    def train(self, assignments: list[Assignment], dispatcher: Dispatcher, progress: Progress, fail_fast: bool) -> None:
        waiting = deque(assignments)

        def job(assignment: Assignment) -> Job | None:
            keys = [entrant.key for entrant in assignment.cohort.entrants]
            if self.store.has("trials", keys[0]):  # another run that shares the store may have got there first
                self.recall(keys)
            if all(key in self.outcomes for key in keys):
                progress.finish(assignment.cohort.key, assignment.work, len(keys))
                return None
            cohort = replace(assignment.cohort, compile=self._compiles(assignment))
            checkpoint = self.store.checkpoint(cohort.key)
            keeping = Keeping(checkpoint, self.execution.checkpoint_seconds, self.execution.keep_weights)
            return dispatcher.job(partial(_train_here, cohort, keeping), _COMPILE_SECONDS * cohort.compile)

        def advance(assignment: Assignment, done: float) -> None:
            progress.advance(assignment.cohort.key, done * assignment.work)

        delay = START_SECONDS * (sum(each.work for each in assignments) < _SHORT_WORK)
        for assignment, result in dispatcher.results(waiting, job, advance, delay=delay):
            cohort = assignment.cohort
            if isinstance(result, Fault) and (again := _retries(assignment, result)):
                progress.say(
                    f"A cohort of {len(cohort.entrants)} stopped, and is tried again as {len(again)}: {result.cause}"
                )
                progress.finish(cohort.key, 0, 0)
                waiting.extendleft(reversed(again))
                continue
            results = [Trained(Outcome(status="failed", error=result.cause))] if isinstance(result, Fault) else result
            self._keep(cohort, results)
            progress.finish(cohort.key, assignment.work, len(results))
            if fail_fast and any(each.outcome.status != "ok" for each in results):
                return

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


def _retries(assignment: Assignment, fault: Fault) -> list[Assignment]:
    """What to try next; nothing once the fault is known to be one trial's own."""
    size = len(assignment.cohort.entrants)
    return assignment.divided(2 if fault.kind == "memory" else size) if size > 1 else []
