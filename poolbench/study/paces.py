"""Rehearses a few of a study's cohorts, and scales their pace to all the others."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from poolbench.fast.paths import COMPILE
from poolbench.study.preflight import Preflight
from poolbench.study.rehearsal import Pace, Rehearsal, rehearse
from poolbench.study.runner import SHORT_WORK, Workers
from poolbench.training.cohort import Cohort, WorkerContext
from poolbench.workers.process import Job, JobFailure

_MOST_REHEARSALS = 6
_MOST_WORKERS = 4
"""Rehearsals run side by side, as the real cohorts will, but a dry run starts no more workers than this."""
_FEWEST_STEPS, _MOST_STEPS = 4, 300
_WORK_OF_AN_EPOCH = {"cpu": 6e9, "cuda": 6e11}
"""The most multiply-adds in a rehearsed epoch's forward passes: about a second."""
_SHARE_OF_THE_STUDY = 0.02


class _Kind(NamedTuple):
    """Cohorts of one kind go at one pace. The fields that matter most to it come first."""

    network: tuple[object, ...]
    batch_size: int
    paths: tuple[object, ...]
    size: int
    operators: tuple[str, ...]
    rest: str

    @classmethod
    def of(cls, cohort: Cohort) -> "_Kind":
        setting, training = cohort.setting, cohort.setting.training
        return cls(
            (setting.architecture.name, getattr(setting.architecture, "model", None), cohort.data.shape),
            training.batch_size,
            (*sorted(cohort.ruled_out.keys() - {COMPILE}), cohort.threads, training.precision),
            len(cohort.trials),
            tuple(trial.variant.operator.name for trial in cohort.trials.values()),
            repr([setting.architecture, setting.pool, setting.augment, training.optimizer]),
        )


class Paces:
    def __init__(
        self, cohorts: Sequence[Cohort], work: float, preflight: Preflight, workers: Workers, keeps_weights: bool
    ) -> None:
        """`work` is the least that the study will do."""
        self._preflight = preflight
        self._cohorts: dict[_Kind, list[Cohort]] = defaultdict(list)
        for cohort in cohorts:
            self._cohorts[_Kind.of(cohort)].append(cohort)
        dispatcher, machine, count = workers.dispatcher, workers.machine, workers.count
        chosen, width = self._chosen(), 1 if work < SHORT_WORK else min(count(), len(cohorts), _MOST_WORKERS)
        budget = min(_WORK_OF_AN_EPOCH[machine.device], work * _SHARE_OF_THE_STUDY)

        def job(kind: _Kind) -> Job:
            cohort = self._cohorts[kind][0]
            steps = budget / (self._work_an_image(cohort) * len(cohort.trials) * kind.batch_size)
            rehearsal = Rehearsal(cohort, min(max(int(steps), _FEWEST_STEPS), _MOST_STEPS), keeps_weights)
            return replace(dispatcher.job(partial(rehearse, rehearsal)), own_process=cohort.own_process)

        list(dispatcher.results(deque(range(width)), lambda _: dispatcher.job(partial(_start)), width=width))
        waiting = deque(chosen[each % len(chosen)] for each in range(width * math.ceil(len(chosen) / width)))
        results = list(dispatcher.results(waiting, job, width=width))
        self.measured: dict[_Kind, Pace] = {kind: pace for kind, pace in results if isinstance(pace, Pace)}
        self.failures = list(dict.fromkeys(each.cause for _, each in results if isinstance(each, JobFailure)))

    def of(self, cohort: Cohort) -> Pace:
        """The pace of the most similar cohort that was rehearsed, scaled by the work."""
        kind = _Kind.of(cohort)
        nearest = max(self.measured, key=lambda other: [a == b for a, b in zip(kind, other, strict=True)])
        pace = self.measured[nearest]
        trials = len(cohort.trials) / pace.trial_count
        work = trials * self._work_an_image(cohort) / self._work_an_image(self._cohorts[nearest][0])
        return replace(
            pace,
            per_cohort=pace.per_cohort * trials,
            per_epoch=pace.per_epoch * work,
            per_training_image=pace.per_training_image * work,
            per_evaluated_image=pace.per_evaluated_image * work,
        )

    def _chosen(self) -> list[_Kind]:
        """Those with the most work, and among them first one for each network and batch size.

        A kind is passed over if its setting and all its operators are rehearsed already, since it scales well.
        """
        by_work = sorted(self._cohorts, key=lambda kind: -sum(cohort.work for cohort in self._cohorts[kind]))
        firsts = [{kind[:length]: kind for kind in reversed(by_work)}.values() for length in (1, 2)]
        chosen, covered = list[_Kind](), set[object]()
        for kind in sorted(by_work, key=lambda kind: [kind not in each for each in firsts]):
            if not (parts := {(kind[:3], kind.rest, operator) for operator in kind.operators}) <= covered:
                chosen.append(kind)
                covered |= parts
        return chosen[:_MOST_REHEARSALS]

    def _work_an_image(self, cohort: Cohort) -> float:
        """For one trial."""
        images = self._preflight.summaries[cohort.first.setting_name].sizes["train"] * cohort.setting.training.epochs
        return cohort.multiply_adds / images


def _start(context: WorkerContext) -> None:
    """Returns once a worker has started, so that no rehearsal is timed beside another worker's imports."""
