"""Which trials train together.

Cohorts follow from the whole plan and the machine, not from `--workers` or from what is already stored, so an
interrupted run, a run on a cluster and an unbroken local run all round alike.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

from poolbench.recipe.plan import Plan, Trial
from poolbench.study.keys import StoreKeys
from poolbench.study.preflight import Survey
from poolbench.training.cohort import Cohort, Entrant

_MOST = {"cpu": 16, "cuda": 32}
_VALUES_IN_A_STEP = {"cpu": 6e6, "cuda": 5e7}
"""Past this many maps' values and weights, a cohort outgrows the CPU's cache or fills the GPU, and gains nothing."""
_ABREAST = {"cpu": 1, "cuda": 8}
"""The most cohorts that one worker trains side by side."""
_VALUES_ABREAST = 4e8
_WORTH_THREADS = 2e8
"""Multiply-adds in a batch."""


@dataclass(frozen=True)
class Assignment:
    """A cohort, with what the scheduler needs to know about it."""

    cohort: Cohort
    multiply_adds: float
    """In the forward passes of one entrant's training."""
    values: float
    """In one entrant's step."""

    @property
    def work(self) -> float:
        return self.multiply_adds * len(self.cohort.entrants)

    def of(self, entrants: Sequence[Entrant]) -> "Assignment":
        return replace(self, cohort=replace(self.cohort, entrants=tuple(entrants)))

    def divided(self, pieces: int) -> list["Assignment"]:
        entrants = self.cohort.entrants
        pieces = min(pieces, len(entrants))
        ends = [len(entrants) * piece // pieces for piece in range(pieces + 1)]
        return [self.of(entrants[start:stop]) for start, stop in itertools.pairwise(ends)]


def group(
    plan: Plan, survey: Survey, keys: StoreKeys, trials: dict[Trial, str], device: str, slots: int
) -> list[Assignment]:
    """`trials` gives each trial's key, and `slots` is the number of cores or GPUs. The longest come first."""
    shared = {name: keys.setting(s, survey.data[name], but_learning_rate=True) for name, s in plan.settings.items()}
    batches: dict[object, dict[str, Trial]] = defaultdict(dict)
    for trial, key in trials.items():
        outline = survey.outline(trial)
        if not outline.fault:
            network = outline.shapes, outline.unstackable, outline.uncapturable is None
            alike = shared[trial.setting_name], trial.seed, trial.fold, network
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
            Entrant(key, t.variant.operator, t.setting.training.learning_rate, survey.outline(t).pooled * images)
            for key, t in order
        )
        cohort = Cohort(first.setting, survey.data[name], first.seed, first.fold, entrants, not outlines[0].unstackable)
        cohort = replace(cohort, capture=plan.study.execution.capture and not outlines[0].uncapturable)
        values = max(each.values * training.batch_size + each.weights for each in outlines)
        whole = Assignment(cohort, max(multiply_adds, 1) * images, values)
        assignments += whole.divided(math.ceil(len(entrants) / _room(plan, whole, device)))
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


def convoys(assignments: Sequence[Assignment], device: str, workers: int) -> list[list[Assignment]]:
    """Cohorts that one worker trains side by side, since one small cohort leaves most of a GPU idle.

    A compiled cohort goes alone, because compiling one drops the code of another.
    """
    rounds = workers * math.ceil(len(assignments) / workers / _ABREAST[device])
    found: list[list[Assignment]] = []
    for assignment in assignments:
        joined = [*(found[-1] if found else []), assignment]
        values = sum(each.values * len(each.cohort.entrants) for each in joined)
        fits = values <= _VALUES_ABREAST and not any(each.cohort.compile for each in joined)
        if fits and 1 < len(joined) <= math.ceil(len(assignments) / rounds):
            found[-1] = joined
        else:
            found.append([assignment])
    return found


def _place(trial: Trial, survey: Survey) -> tuple[object, ...]:
    outline = survey.outline(trial)
    return trial.setting.training.learning_rate, outline.function is None, str(trial.variant.operator.entry())


def _room(plan: Plan, whole: Assignment, device: str) -> int:
    if not whole.cohort.stackable or plan.study.metric == "seconds":  # time is never read off a cohort
        return 1
    fits = int(_VALUES_IN_A_STEP[device] // whole.values)
    return plan.study.execution.cohort_size or max(min(fits, _MOST[device]), 1)
