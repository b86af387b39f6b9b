"""Which trials train together, and which fast paths each cohort may try.

Cohorts follow from the trials that a round asks for and from the machine, not from `--workers` or from what is already
stored. So an interrupted run, a run on a cluster and an unbroken local run all round alike.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from poolbench.fast import compilation
from poolbench.fast.cuda import capture
from poolbench.fast.paths import COMPILE, CONVOLUTIONS, GRAPH, PATHS, STACKING
from poolbench.recipe.plan import Plan, Trial
from poolbench.study.machine import Machine
from poolbench.study.preflight import Preflight
from poolbench.training.cohort import Cohort

_MOST_TRIALS = {"cpu": 16, "cuda": 32}
_VALUES_IN_A_STEP = {"cpu": 6e6, "cuda": 5e7}
"""Past this many values in maps and weights, a cohort outgrows the CPU's cache or fills the GPU, and gains nothing."""
_MOST_SIDE_BY_SIDE = {"cpu": 1, "cuda": 8}
"""The most cohorts that one worker trains at a time."""
_VALUES_SIDE_BY_SIDE = 4e8
_WORTH_THREADS = 2e8
"""Multiply-adds in a batch."""


@dataclass(frozen=True)
class CohortPlanner:
    plan: Plan
    preflight: Preflight
    setting_keys: Mapping[str, str]
    """By name. Equal for settings that differ in nothing but the learning rate."""
    machine: Machine
    plain: bool

    def cohorts(self, trials: Mapping[Trial, str]) -> list[Cohort]:
        """`trials` gives each trial's key. The longest cohorts come first."""
        alike: dict[object, dict[str, Trial]] = defaultdict(dict)
        for trial, key in trials.items():
            network = self.preflight.network(trial)
            if not network.fault:
                shared = self.setting_keys[trial.setting_name], trial.seed, trial.fold
                # Settings with the same data can share a trial.
                alike[*shared, network.shapes, *sorted(network.ruled_out.items())].setdefault(key, trial)
        cohorts = [
            part
            for whole in map(self._whole_cohort, alike.values())
            for part in whole.divided(math.ceil(len(whole.trials) / self._most_trials(whole)))
        ]
        cohorts.sort(key=lambda cohort: -cohort.work)
        slots = self.machine.slots
        if last := len(cohorts) % slots:  # divide the cohorts that would train last, so that no core idles
            cohorts[-last:] = [part for cohort in cohorts[-last:] for part in cohort.divided(slots // last)]
        threads = max(slots // max(len(cohorts), 1), 1) if self.machine.device == "cpu" else 1
        return [self._with_paths(self._with_threads(cohort, threads)) for cohort in cohorts]

    def _whole_cohort(self, trials: Mapping[str, Trial]) -> Cohort:
        ordered = dict(sorted(trials.items(), key=lambda item: self._place(item[1])))
        first, networks = next(iter(ordered.values())), list(map(self.preflight.network, ordered.values()))
        return Cohort(
            ordered,
            self.preflight.data[first.setting_name],
            dict.fromkeys(PATHS, "the run is plain") if self.plain else networks[0].ruled_out,
            own_process=networks[0].has_shared_state,
            multiply_adds=max(1, *(each.multiply_adds for each in networks)) * self._images_seen(first),
            values=max(each.values * first.setting.training.batch_size + each.weights for each in networks),
        )

    def _place(self, trial: Trial) -> tuple[object, ...]:
        """A fixed order makes results independent of the recipe's order, and puts the `RankPool`s side by side."""
        is_rank_pool = self.preflight.network(trial).function is not None
        return trial.learning_rate, not is_rank_pool, str(trial.variant.operator.entry())

    def _images_seen(self, trial: Trial) -> int:
        return self.preflight.summaries[trial.setting_name].sizes["train"] * trial.setting.training.epochs

    def _most_trials(self, whole: Cohort) -> int:
        if STACKING in whole.ruled_out or self.plan.study.metric == "seconds":  # a cohort's time is no one trial's
            return 1
        device = self.machine.device
        fitting = int(_VALUES_IN_A_STEP[device] // whole.values)
        return self.plan.study.execution.cohort_size or max(min(fitting, _MOST_TRIALS[device]), 1)

    def _with_threads(self, cohort: Cohort, threads: int) -> Cohort:
        """Cores that no cohort needs go to the cohorts whose steps are large enough to use them."""
        batches = self._images_seen(cohort.first) / cohort.setting.training.batch_size
        if threads == 1 or cohort.multiply_adds / batches < _WORTH_THREADS:
            return cohort
        reason = f"they run on one thread, and the trial had {threads} cores to itself"
        return replace(cohort, threads=threads).without([CONVOLUTIONS], reason)

    def _with_paths(self, cohort: Cohort) -> Cohort:
        """Rule out the paths that the machine lacks, that the recipe switches off, or that would not pay."""
        device, execution = self.machine.device, self.plan.study.execution
        pooled = [
            self.preflight.network(trial).pooled_without_kernel * self._images_seen(trial)
            for trial in cohort.trials.values()
        ]
        pays = execution.compile != "auto" or compilation.pays(cohort.multiply_adds, pooled, device)
        for path, is_open, reason in [
            (CONVOLUTIONS, device == "cpu", "they are for CPUs"),
            (GRAPH, capture.can_capture(device), "it needs a GPU"),
            (GRAPH, execution.capture, "execution.capture is false"),
            (COMPILE, execution.compile, "execution.compile is false"),
            (COMPILE, pays, "it would cost more time than it saves"),
            (COMPILE, compilation.can_compile(device), "no compiler is installed"),
        ]:
            if not is_open:
                cohort = cohort.without([path], reason)
        return cohort


def side_by_side(cohorts: Sequence[Cohort], device: str, workers: int) -> list[list[Cohort]]:
    """The cohorts of each job. One small cohort leaves most of a GPU idle, so a worker there trains several at once.

    A compiled cohort goes alone, because compiling one drops the code of another.
    """
    job_count = workers * math.ceil(len(cohorts) / workers / _MOST_SIDE_BY_SIDE[device])
    jobs: list[list[Cohort]] = []
    for cohort in cohorts:
        joined = [*(jobs[-1] if jobs else []), cohort]
        fits = sum(each.values * len(each.trials) for each in joined) <= _VALUES_SIDE_BY_SIDE
        can_share = all(COMPILE in each.ruled_out and not each.own_process for each in joined)
        if fits and can_share and 1 < len(joined) <= math.ceil(len(cohorts) / job_count):
            jobs[-1] = joined
        else:
            jobs.append([cohort])
    return jobs
