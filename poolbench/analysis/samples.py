"""One operator's trials in one setting."""

from dataclasses import dataclass, replace
from functools import cached_property
from statistics import fmean
from typing import Self

from poolbench.analysis.learning import Learning, assess
from poolbench.analysis.statistics import Sample
from poolbench.errors import InputError
from poolbench.results.metrics import MetricName
from poolbench.results.report import OperatorRecord, SettingRecord, TrialRecord


@dataclass(frozen=True)
class Results:
    setting: SettingRecord
    operator: OperatorRecord
    trials: list[TrialRecord]
    planned: int
    entry: bool = True
    """False for the variants of a sweep that validation data did not choose."""
    contenders: int = 1
    """For a variant chosen on the very seeds that it is tested on: how many had a real chance to be chosen."""

    @cached_property
    def sound(self) -> list[TrialRecord]:
        return [trial for trial in self.trials if trial.status == "ok"]

    @cached_property
    def seeds(self) -> frozenset[int]:
        return frozenset(trial.seed for trial in self.trials)

    @cached_property
    def learning(self) -> Learning:
        return assess(self.operator.label, self.sound)

    @property
    def learning_rate(self) -> float | None:
        return self.operator.learning_rate or self.setting.config.get("training", {}).get("learning_rate")

    @property
    def failed(self) -> int:
        return len(self.trials) - len(self.sound)

    @property
    def missing(self) -> int:
        return max(self.planned - len(self.trials), 0)

    @property
    def shortfall(self) -> str | None:
        """Why these results cannot be trusted: the trials that are left may be the lucky ones."""
        counts = [f"{count} {word}" for count, word in ((self.failed, "failed"), (self.missing, "missing")) if count]
        return f"{self.operator.label} has {' and '.join(counts)} of {self.planned} trials" if counts else None

    def on_seeds(self, seeds: frozenset[int]) -> Self:
        if seeds == self.seeds:
            return self
        trials = [trial for trial in self.trials if trial.seed in seeds]
        return replace(self, trials=trials, planned=len(trials))

    def sample(self, metric: MetricName) -> Sample:
        try:
            return {(trial.seed, trial.fold): trial.metrics[metric] for trial in self.sound}
        except KeyError:
            raise InputError(f"the report's trials have no metric {metric}") from None

    def mean(self, metric: MetricName) -> float | None:
        return fmean(values) if (values := self.sample(metric).values()) else None
