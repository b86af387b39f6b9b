"""Estimates a study's time, memory and disk for a dry run."""

import heapq
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from poolbench.fast.paths import COMPILE
from poolbench.recipe.sections import Study
from poolbench.results.estimate import Estimate
from poolbench.study.cohorts import side_by_side
from poolbench.study.dispatch import START_SECONDS
from poolbench.study.features import caches_of
from poolbench.study.paces import Paces
from poolbench.study.preflight import Preflight
from poolbench.study.rehearsal import peak_memory
from poolbench.study.rounds_ahead import Round, RoundsAhead
from poolbench.study.runner import Workers
from poolbench.training.cohort import Cohort

_SECONDS_AROUND = START_SECONDS + 6
"""To start the driver and its workers, time the operators and draw the page."""
_BYTES_AN_EPOCH = 200
_BYTES_A_PREDICTION = 4
_BYTES_OF_A_PAGE = 500_000
_COPIES_IN_A_CHECKPOINT = 4
"""The weights, the best epoch's weights and Adam's two moments."""


def estimate(study: Study, ahead: RoundsAhead, preflight: Preflight, workers: Workers) -> Estimate | str | None:
    """None if nothing is left to train. Text says why there is no estimate."""
    if not (cohorts := _cohorts_in(ahead.all)):
        return None
    work = sum(cohort.work for cohort in _cohorts_in(ahead.certain))
    paces = Paces(cohorts, work, preflight, workers, study.execution.keep_weights)
    if not paces.measured:
        return f"there is no estimate, since a few steps of training failed: {paces.failures[0]}"
    forecast = _Forecast(study, preflight, workers, paces)
    least, most = forecast.seconds(ahead.certain, at_best=True), forecast.seconds(ahead.all, at_best=False)
    if study.seeds == "auto" and study.stopping.minutes:
        first_round = forecast.seconds(ahead.certain + ahead.more_tuning, at_best=False)
        most = min(most, max(60 * study.stopping.minutes + _SECONDS_AROUND, first_round))
    jobs = [forecast.jobs(each) for each in ahead.all]
    busy, together = min(workers.count(), max(map(len, jobs))), max(len(job) for own in jobs for job in own)
    decoded = sum(data.images().nbytes for data in {each.data.digest: each.data for each in cohorts}.values())
    driver, measured = peak_memory(with_shared=True), paces.measured.values()
    open_ends = {
        "how many seeds are needed": ahead.more_seeds,
        "how far tuning goes": ahead.more_tuning,
        "early stopping": any(cohort.setting.training.early_stopping for cohort in cohorts),
        "how well cohorts share a GPU": together > 1,
    }
    compiles = any(COMPILE not in cohort.ruled_out for cohort in cohorts)
    return Estimate(
        seconds=(least, most),
        workers=busy,
        memory=driver and driver + busy * max(pace.memory or 0 for pace in measured) + decoded,
        gpu_memory=together * max(pace.gpu_memory or 0 for pace in measured) or None,
        disk=(forecast.disk(ahead.certain, busy), forecast.disk(ahead.all, busy)),
        decoded=decoded,
        open_ends=[text for text, is_open in open_ends.items() if is_open],
        notes=[
            *["Some cohorts will be compiled, and were timed without that"] * compiles,
            *(f"A few steps of training failed: {cause}" for cause in paces.failures),
        ],
    )


def _cohorts_in(rounds: Iterable[Round]) -> list[Cohort]:
    return [cohort for each in rounds for cohort in each]


@dataclass(frozen=True)
class _Forecast:
    study: Study
    preflight: Preflight
    workers: Workers
    paces: Paces

    def jobs(self, cohorts: Round) -> list[list[Cohort]]:
        if self.study.metric == "seconds":
            return [[cohort] for cohort in cohorts]
        return side_by_side(cohorts, self.workers.machine.device, self.workers.count())

    def seconds(self, rounds: Sequence[Round], at_best: bool) -> float:
        """At best, early stopping comes as soon as it can, and the cohorts on one GPU cost no more than one."""
        count, cohorts = self.workers.count(), _cohorts_in(rounds)
        total = _SECONDS_AROUND + sum(pace.once for pace in self.paces.measured.values())
        for cache in caches_of(cohorts):
            total += len(cache.missing()) * self.paces.of(cache.cohort).per_feature / count
        for each in rounds:
            busy_until = [0.0] * count
            for job in self.jobs(each):
                seconds = [self._cohort_seconds(cohort, at_best) for cohort in job]
                heapq.heapreplace(busy_until, busy_until[0] + (max(seconds) if at_best else sum(seconds)))
            total += max(busy_until)
        return total

    def disk(self, rounds: Sequence[Round], busy: int) -> float:
        cohorts, total, checkpoint = _cohorts_in(rounds), float(_BYTES_OF_A_PAGE), 0
        for cohort in cohorts:
            pace, sizes = self.paces.of(cohort), self.preflight.summaries[cohort.first.setting_name].sizes
            record = pace.record + _BYTES_AN_EPOCH * cohort.setting.training.epochs
            # The store and the report each hold a trial's record and its predictions.
            total += len(cohort.trials) * (2 * (record + _BYTES_A_PREDICTION * sizes["test"]) + pace.weights)
            if self._cohort_seconds(cohort, at_best=False) > self.study.execution.checkpoint_seconds:
                weights = sum(self.preflight.network(trial).weights for trial in cohort.trials.values())
                checkpoint = max(checkpoint, 4 * weights * _COPIES_IN_A_CHECKPOINT)
        return total + busy * checkpoint + sum(len(each.missing()) * each.row_bytes for each in caches_of(cohorts))

    def _cohort_seconds(self, cohort: Cohort, at_best: bool) -> float:
        pace, sizes = self.paces.of(cohort), self.preflight.summaries[cohort.first.setting_name].sizes
        training, evaluation = cohort.setting.training, cohort.setting.evaluation
        epochs = (
            min(training.epochs, training.early_stopping + 1)
            if at_best and training.early_stopping
            else training.epochs
        )
        epoch = (
            pace.per_epoch + sizes["train"] * pace.per_training_image + sizes["validation"] * pace.per_evaluated_image
        )
        passes = 1 + bool(evaluation.noise) + bool(evaluation.shift)
        testing = passes * (sizes["test"] + sizes["validation"]) * pace.per_evaluated_image
        return cohort.own_process * (START_SECONDS + pace.once) + pace.per_cohort + epochs * epoch + testing
