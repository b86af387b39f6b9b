"""Puts a study's rounds and their outcomes together as a report."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from poolbench.analysis.leaderboard import analyse
from poolbench.plugin import Operator
from poolbench.plugin.component import nested_values
from poolbench.recipe.plan import Plan, Trial, Variant
from poolbench.render.answer import answer
from poolbench.results.outcome import Outcome
from poolbench.results.predictions import unpack_all
from poolbench.results.report import (
    Comparison,
    Environment,
    OperatorRecord,
    Report,
    SettingRecord,
    TrialRecord,
    TuningRecord,
)
from poolbench.study.costs import Costs
from poolbench.study.entries import Entry
from poolbench.study.fast_paths import combined_paths, path_notes
from poolbench.study.preflight import Preflight
from poolbench.study.rounds import Rounds
from poolbench.study.runner import TrialRunner


@dataclass(frozen=True)
class Reporter:
    plan: Plan
    preflight: Preflight
    rounds: Rounds
    runner: TrialRunner
    environment: Environment
    _known_params: dict[tuple[str, Variant], dict[str, Any]] = field(default_factory=dict)

    def report(self, costs: Costs) -> Report:
        """Of the study as it stands."""
        plan, rounds = self.plan, self.rounds
        outcomes = self.runner.known(rounds.tested())
        operators = defaultdict(list)
        for entry in rounds.entries:
            operators[entry.setting_name].append(self._operator(entry, outcomes, costs))
        report = Report(
            recipe=plan.resolved(),
            environment=self.environment,
            metric=plan.study.metric,
            margin=plan.study.margin,
            seeds=list(rounds.seeds),
            partial=not rounds.is_finished,
            stopped=rounds.stopped,
            notes=[*self.preflight.notes, *rounds.notes, *path_notes(self.preflight, outcomes)],
            citations=_citations(plan),
            settings=[self._setting(name, own) for name, own in operators.items()],
            trials=self._tested(outcomes),
            tuning=self._tuning(outcomes),
        )
        analysed = analyse(report)
        analysed.answer = answer(analysed)
        packed = {place: each.predictions for place, each in enumerate(outcomes.values()) if each.predictions}
        return analysed.attach_predictions(partial(unpack_all, packed))

    def comparisons(self) -> list[Comparison]:
        return self.report({}).comparisons

    def _tested(self, outcomes: Mapping[Trial, Outcome]) -> list[TrialRecord]:
        labels = {
            trial: label for entry in self.rounds.entries for label in [entry.label] for trial in entry.trials.values()
        }
        pictured, records = set(), []
        for trial, outcome in outcomes.items():
            fields: dict[str, Any] = dict(outcome) | self._identity(trial) | {"label": labels[trial], "fast_paths": {}}
            if (trial.setting_name, labels[trial]) in pictured:
                fields["preview"] = None
            elif outcome.preview:
                pictured.add((trial.setting_name, labels[trial]))
            if self.plan.study.execution.keep_weights and outcome.status == "ok":
                fields["weights"] = f"weights/{self.runner.key(trial)}.npz"
            records.append(TrialRecord(**fields))
        return records

    def _tuning(self, tested: Mapping[Trial, Outcome]) -> list[TuningRecord]:
        labels, tuning = {entry: entry.label for entry in self.rounds.entries}, self.rounds.tuning
        return [
            TuningRecord(
                **self._identity(trial),
                **outcome.model_dump(include={"status", "error", "validation", "tested_epoch"}),
                entry=labels[tuning[trial]],
            )
            for trial, outcome in self.runner.known(trial for trial in tuning if trial not in tested).items()
        ]

    def _identity(self, trial: Trial) -> dict[str, Any]:
        return {
            "setting": trial.setting_name,
            "operator": trial.variant.operator.name,
            "label": trial.variant.label,
            "params": self._params(trial.setting_name, trial.variant),
            "learning_rate": trial.learning_rate,
            "seed": trial.seed,
            "fold": trial.fold,
        }

    def _setting(self, name: str, operators: list[OperatorRecord]) -> SettingRecord:
        setting, data, networks = self.plan.settings[name], self.preflight.data[name], self.preflight.networks[name]
        return SettingRecord(
            name=name,
            config=self.plan.written(setting),
            data=data.digest,
            classes=list(data.classes),
            sizes=self.preflight.summaries[name].sizes,
            data_summary=self.preflight.summaries[name],
            folds=setting.split.folds if setting.split.method == "k-fold" else None,
            sites=list(dict.fromkeys(swap.site for network in networks.values() for swap in network.swaps)),
            pools=next((network.pools for network in networks.values() if network.pools), []),
            operators=operators,
        )

    def _operator(self, entry: Entry, outcomes: Mapping[Trial, Outcome], costs: Costs) -> OperatorRecord:
        variant = entry.variant
        return OperatorRecord(
            label=entry.label,
            operator=variant.operator.name,
            params=self._params(entry.setting_name, variant),
            role=variant.role,
            sweep=entry.sweep,
            **costs.get((entry.setting_name, variant.label), {}),
            fast_paths=combined_paths(outcomes[trial] for trial in entry.trials.values() if trial in outcomes),
            learning_rate=variant.learning_rate,
            seeds=entry.seeds if self.plan.study.seeds == "auto" else None,
        )

    def _params(self, setting_name: str, variant: Variant) -> dict[str, Any]:
        """With defaults such as K filled in, where every swapped site has windows of one size."""
        if (setting_name, variant) not in self._known_params:
            windows = self.preflight.networks[setting_name][variant.label].windows
            operator = variant.operator.settled(*windows) if len(windows) == 1 else variant.operator
            written = self.plan.written(operator)
            self._known_params[setting_name, variant] = {key: value for key, value in written.items() if key != "name"}
        return self._known_params[setting_name, variant]


def _citations(plan: Plan) -> dict[str, str]:
    used = (each for variant in plan.variants for each in nested_values(variant.operator) if isinstance(each, Operator))
    return {each.name: text for each in used if (text := each.bibtex or each.citation)}
