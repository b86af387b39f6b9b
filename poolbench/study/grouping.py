"""Which trials train together.

Cohorts follow from the whole plan and the machine, not from `--workers` or from what is already stored, so an
interrupted run, a run on a cluster and an unbroken local run all round alike.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from poolbench.engine.cohort import Cohort, Entrant
from poolbench.engine.probe import Outline
from poolbench.recipe.plan import Plan, Trial
from poolbench.study.keys import Keys
from poolbench.study.survey import Survey

_MOST = {"cpu": 16, "cuda": 32}
_VALUES_IN_A_STEP = {"cpu": 6e6, "cuda": 2e8}
"""Past this many maps' values and weights, a cohort outgrows the CPU's cache or crowds the GPU, and gains nothing."""
_WORTH_THREADS = 2e8
"""Multiply-adds in a batch."""


@dataclass(frozen=True)
class Assignment:
    """A cohort, with what the scheduler needs to know about it."""

    cohort: Cohort
    multiply_adds: float
    """In the forward passes of one entrant's training."""

    @property
    def work(self) -> float:
        return self.multiply_adds * len(self.cohort.entrants)

    def of(self, entrants: Sequence[Entrant]) -> "Assignment":
        return Assignment(replace(self.cohort, entrants=tuple(entrants)), self.multiply_adds)

    def divided(self, pieces: int) -> list["Assignment"]:
        entrants = self.cohort.entrants
        pieces = min(pieces, len(entrants))
        ends = [len(entrants) * piece // pieces for piece in range(pieces + 1)]
        return [self.of(entrants[start:stop]) for start, stop in itertools.pairwise(ends)]


def group(
    plan: Plan, survey: Survey, keys: Keys, trials: dict[Trial, str], device: str, slots: int
) -> list[Assignment]:
    """`trials` gives each trial's key, and `slots` is the number of cores or GPUs. The longest come first."""
    shared = {name: keys.setting(s, survey.data[name], but_learning_rate=True) for name, s in plan.settings.items()}
    batches: dict[object, dict[str, Trial]] = defaultdict(dict)
    for trial, key in trials.items():
        outline = survey.outline(trial)
        if not outline.fault:
            alike = shared[trial.setting_name], trial.seed, trial.fold, outline.shapes, outline.unstackable
            batches[alike].setdefault(key, trial)  # settings with the same data can share a trial

    assignments, wide = list[Assignment](), set[str]()
    for members in batches.values():
        first = next(iter(members.values()))
        name, training = first.setting_name, first.setting.training
        outlines = list(map(survey.outline, members.values()))
        multiply_adds = max(each.multiply_adds for each in outlines)
        # A fixed order makes results independent of the recipe's order, and puts the rank family side by side.
        order = sorted(members.items(), key=lambda item: _place(item[1], survey))
        images = survey.sizes[name].train * training.epochs
        entrants = tuple(
            Entrant(key, t.contender.operator, t.setting.training.learning_rate, survey.outline(t).pooled * images)
            for key, t in order
        )
        cohort = Cohort(first.setting, survey.data[name], first.seed, first.fold, entrants, not outlines[0].unstackable)
        whole = Assignment(cohort, max(multiply_adds, 1) * images)
        room = min(_room(plan, each, training.batch_size, device) for each in outlines)
        assignments += whole.divided(math.ceil(len(entrants) / room))
        if multiply_adds * training.batch_size >= _WORTH_THREADS:
            wide.update(members)
    assignments.sort(key=lambda each: -each.work)

    if spare := len(assignments) % slots:  # divide the last round's cohorts, so that no core idles
        assignments[-spare:] = [piece for each in assignments[-spare:] for piece in each.divided(slots // spare)]
    threads = max(slots // max(len(assignments), 1), 1) if device == "cpu" else 1
    return [
        replace(each, cohort=replace(each.cohort, threads=threads)) if each.cohort.entrants[0].key in wide else each
        for each in assignments
    ]


def _place(trial: Trial, survey: Survey) -> tuple[object, ...]:
    outline = survey.outline(trial)
    return trial.setting.training.learning_rate, outline.function is None, str(trial.contender.operator.entry())


def _room(plan: Plan, outline: Outline, batch_size: int, device: str) -> int:
    if outline.unstackable or plan.study.metric == "seconds":  # time is never read off a cohort
        return 1
    fits = int(_VALUES_IN_A_STEP[device] // (outline.values * batch_size + outline.weights))
    return plan.study.execution.cohort_size or max(min(fits, _MOST[device]), 1)
