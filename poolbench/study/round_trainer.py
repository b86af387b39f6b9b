"""Trains a study's rounds, and keeps count of the time that they took in this run and in earlier ones."""

import threading
import time
from collections.abc import Callable, Sequence

from pydantic import BaseModel

from poolbench.files import digest
from poolbench.recipe.plan import Trial
from poolbench.recipe.sections import Study
from poolbench.results.outcome import Outcome
from poolbench.results.store import Store
from poolbench.study.options import Options
from poolbench.study.runner import TrialRunner

ROUNDS = "rounds"
"""The store's name for the time that each round took."""


class _Duration(BaseModel):
    seconds: float


class RoundTrainer:
    def __init__(
        self,
        study: Study,
        runner: TrialRunner,
        store: Store,
        options: Options,
        slots: int,
        meanwhile: Callable[[], None],
    ) -> None:
        """`meanwhile` runs on a thread once there is training to wait for."""
        self._runner, self._store, self._options, self._meanwhile = runner, store, options, meanwhile
        self._minutes = study.stopping.minutes if study.seeds == "auto" else None
        self._seconds = 0.0
        self.seeds_at_once = slots if self._minutes else None
        """How many seeds to train between two readings of the clock. None if there is no time limit."""
        self.has_trained = False

    @property
    def is_out_of_time(self) -> bool:
        return self._minutes is not None and self._seconds >= 60 * self._minutes

    def train(self, trials: Sequence[Trial], tuning: bool) -> dict[Trial, Outcome] | None:
        """None if the study must end here: a dry run has reached what is not stored, or `fail_fast` applies."""
        started, outcomes = time.monotonic(), self._runner.known(trials)
        if len(outcomes) < len(trials) and not self._options.dry_run:
            if not self.has_trained:
                threading.Thread(target=self._meanwhile).start()
            self.has_trained = True
            outcomes = self._runner.run(trials, may_diverge=tuning)
        if len(outcomes) < len(trials) or self._runner.must_stop(outcomes.values(), may_diverge=tuning):
            return None
        if self._minutes:
            self._seconds += self._first_duration(trials, time.monotonic() - started)
        return outcomes

    def _first_duration(self, trials: Sequence[Trial], seconds: float) -> float:
        """How long the round took when it was trained, so that running a study again gives it no more time."""
        key = digest(sorted(map(self._runner.key, trials)))
        if earlier := self._store.get(ROUNDS, key, _Duration):
            return earlier.seconds
        if not self._options.dry_run:
            self._store.put(ROUNDS, {key: _Duration(seconds=seconds)})
        return seconds
