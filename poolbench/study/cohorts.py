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
from poolbench.fast.eligibility import FrontInfo
from poolbench.fast.paths import BUFFERED_PATHS, COMPILE, CONVOLUTIONS, GRAPH, PATHS, STACKING
from poolbench.files import digest
from poolbench.recipe.plan import Plan, Trial
from poolbench.recipe.sections import Augment
from poolbench.study.machine import Machine
from poolbench.study.preflight import Preflight
from poolbench.training.cohort import Cohort, SharedBackbone

_MOST_TRIALS = {"cpu": 16, "cuda": 32}
_VALUES_IN_A_STEP = {"cpu": 6e6, "cuda": 5e7}
"""Past this many values in maps and weights, a cohort outgrows the CPU's cache or fills the GPU, and gains nothing."""
_MOST_SIDE_BY_SIDE = {"cpu": 1, "cuda": 8}
"""The most cohorts that one worker trains at a time."""
_VALUES_SIDE_BY_SIDE = 4e8
_WORTH_THREADS = 2e8
"""Multiply-adds in a batch."""
_MOST_SHARING_A_BACKBONE = 32
_WORTH_STORING = 500
"""Multiply-adds for each value of a feature."""
_FEW_VALUES = 2**28
_POOLING_WORK = 50
"""The multiply-adds that take about as long as reading and pooling one value."""


@dataclass(frozen=True)
class CohortPlanner:
    plan: Plan
    preflight: Preflight
    setting_keys: Mapping[str, str]
    """By name. Equal for settings that differ in nothing but the learning rate."""
    architecture_keys: Mapping[str, str]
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
                shapes = (network.front.signature,) if network.front else network.shapes
                alike[*shared, *shapes, *sorted(network.ruled_out.items())].setdefault(key, trial)
        cohorts = [
            part
            for whole in map(self._whole_cohort, alike.values())
            for part in whole.divided(math.ceil(len(whole.trials) / self._most_trials(whole)))
        ]
        cohorts.sort(key=lambda cohort: -cohort.work)
        slots = self.machine.slots
        if last := len(cohorts) % slots:  # divide the cohorts that would train last, so that no core idles
            cohorts[-last:] = [
                part for each in cohorts[-last:] for part in each.divided(1 if _runs_backbone(each) else slots // last)
            ]
        threads = max(slots // max(len(cohorts), 1), 1) if self.machine.device == "cpu" else 1
        return [self._with_paths(self._with_threads(cohort, threads)) for cohort in cohorts]

    def _whole_cohort(self, trials: Mapping[str, Trial]) -> Cohort:
        ordered = dict(sorted(trials.items(), key=lambda item: self._place(item[1])))
        first, networks = next(iter(ordered.values())), list(map(self.preflight.network, ordered.values()))
        cohort = Cohort(
            ordered,
            self.preflight.data[first.setting_name],
            dict.fromkeys(PATHS, "the run is plain") if self.plain else networks[0].ruled_out,
            own_process=networks[0].has_shared_state,
            multiply_adds=max(1, *(each.multiply_adds for each in networks)) * self._images_seen(first),
            values=max(each.values * first.setting.training.batch_size + each.weights for each in networks),
        )
        if (front := networks[0].front) and not self.plain:
            return self._with_backbone(cohort, front)
        if any(trial.training.backbone_share(networks[0].is_pretrained) != 1 for trial in ordered.values()):
            return cohort.without([STACKING, CONVOLUTIONS], "its backbone has a learning rate of its own")
        return cohort

    def _with_backbone(self, cohort: Cohort, front: FrontInfo) -> Cohort:
        setting, data = cohort.setting, cohort.data
        architecture = self.architecture_keys[cohort.first.setting_name]
        how = setting.normalize, setting.training.precision, self.machine.device
        key = digest([architecture, front.signature, data.digest, how])
        # Each split has its own statistics, and large features of a few layers are computed as fast as they are read.
        is_cheap = front.multiply_adds < _WORTH_STORING * front.values
        is_large = sum(self.preflight.summaries[cohort.first.setting_name].sizes.values()) * front.values > _FEW_VALUES
        is_cached = setting.normalize != "channel" and not (is_cheap and is_large)
        cohort = replace(cohort, backbone=SharedBackbone(key, front.values, is_cached))
        each_step = front.multiply_adds / len(cohort.trials) if _runs_backbone(cohort) else 0
        change = (each_step + _POOLING_WORK * front.values - front.multiply_adds) * self._images_seen(cohort.first)
        cohort = replace(cohort, multiply_adds=cohort.multiply_adds + change)
        return cohort.without(BUFFERED_PATHS, "its trials share a frozen backbone instead")

    def _place(self, trial: Trial) -> tuple[object, ...]:
        """A fixed order makes results independent of the recipe's order, and puts the `RankPool`s side by side."""
        is_rank_pool = self.preflight.network(trial).function is not None
        return trial.learning_rate, not is_rank_pool, str(trial.variant.operator.entry())

    def _images_seen(self, trial: Trial) -> int:
        return self.preflight.summaries[trial.setting_name].sizes["train"] * trial.setting.training.epochs

    def _most_trials(self, whole: Cohort) -> int:
        if self.plan.study.metric == "seconds":  # a cohort's time is no one trial's
            return 1
        if whole.backbone:
            return self.plan.study.execution.cohort_size or _MOST_SHARING_A_BACKBONE
        if STACKING in whole.ruled_out:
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
        pays = execution.compile != "auto" or compilation.pays(cohort.work, device)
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


def _runs_backbone(cohort: Cohort) -> bool:
    """Whether it computes a shared backbone in every step, which each of its parts would have to repeat."""
    return cohort.backbone is not None and not (cohort.backbone.is_cached and cohort.setting.augment == Augment())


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
