"""A report's trials, gathered by setting and operator."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

from poolbench.analysis.statistics import Sample
from poolbench.errors import InputError
from poolbench.results.metrics import MetricName
from poolbench.results.report import OperatorRecord, Report, SettingRecord, TrialRecord


@dataclass(frozen=True)
class Results:
    """One operator's trials in one setting."""

    setting: SettingRecord
    operator: OperatorRecord
    trials: list[TrialRecord]
    planned: int

    @property
    def sound(self) -> list[TrialRecord]:
        return [trial for trial in self.trials if trial.status == "ok"]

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

    def sample(self, metric: MetricName) -> Sample:
        if any(metric not in trial.metrics for trial in self.sound):
            raise InputError(f"the report's trials have no metric {metric}")
        return {(trial.seed, trial.fold): trial.metrics[metric] for trial in self.sound}

    def mean(self, metric: MetricName) -> float | None:
        return fmean(values) if (values := self.sample(metric).values()) else None

    def validation_mean(self, metric: MetricName) -> float | None:
        values = [trial.validation[metric] for trial in self.sound if metric in trial.validation]
        return fmean(values) if values else None


def gather(report: Report) -> dict[str, list[Results]]:
    """By the name of each setting, in the recipe's order."""
    trials = defaultdict(list)
    for trial in report.trials:
        trials[trial.setting, trial.label].append(trial)
    return {
        setting.name: [
            Results(setting, operator, trials[setting.name, operator.label], len(report.seeds) * (setting.folds or 1))
            for operator in setting.operators
        ]
        for setting in report.settings
    }
