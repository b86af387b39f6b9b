"""Puts a plan and its outcomes together as a report."""

from collections.abc import Mapping
from typing import Any

from poolbench.analysis.leaderboard import analyse
from poolbench.recipe.plan import Plan, Trial, Variant
from poolbench.results.outcome import Outcome
from poolbench.results.report import Environment, OperatorRecord, Report, SettingRecord, TrialRecord
from poolbench.study.costs import Costs
from poolbench.study.inspection import NetworkInfo
from poolbench.study.preflight import Survey


def build_report(
    plan: Plan,
    survey: Survey,
    trials: Mapping[Trial, str],
    outcomes: Mapping[str, Outcome],
    costs: Costs,
    environment: Environment,
) -> Report:
    settings = {name: _setting(plan, survey, name, costs) for name in plan.settings}
    unpictured = {(name, operator.label): operator for name, each in settings.items() for operator in each.operators}
    operators, records = dict(unpictured), []
    for trial, key in trials.items():
        if outcome := outcomes.get(key):
            operator = operators[trial.setting_name, trial.variant.label]
            first = outcome.preview and unpictured.pop((trial.setting_name, operator.label), None)
            kept = plan.study.execution.keep_weights and outcome.status == "ok"
            fields: dict[str, Any] = dict(outcome) | {"preview": outcome.preview if first else None}
            records.append(
                TrialRecord(
                    **fields,
                    setting=trial.setting_name,
                    operator=operator.operator,
                    label=operator.label,
                    params=operator.params,
                    seed=trial.seed,
                    fold=trial.fold,
                    weights=f"weights/{key}.npz" if kept else None,
                )
            )
    report = Report(
        recipe=plan.resolved(),
        environment=environment,
        metric=plan.study.metric,
        margin=plan.study.margin,
        seeds=list(plan.study.seeds),
        partial=len(records) < len(trials),
        notes=list(survey.notes),
        settings=list(settings.values()),
        trials=records,
    )
    return analyse(report)


def _setting(plan: Plan, survey: Survey, name: str, costs: Costs) -> SettingRecord:
    setting, data, outlines = plan.settings[name], survey.data[name], survey.outlines[name]
    return SettingRecord(
        name=name,
        config=plan.written(setting),
        data=data.digest,
        classes=list(data.classes),
        sizes=survey.sizes[name].model_dump(),
        folds=setting.split.folds if setting.split.method == "k-fold" else None,
        sites=list(dict.fromkeys(swap.site for outline in outlines.values() for swap in outline.swaps)),
        operators=[
            OperatorRecord(
                label=variant.label,
                operator=variant.operator.name,
                params=_params(plan, variant, outline),
                role=variant.role,
                sweep=variant.sweep,
                cost=costs.get((name, variant)),
            )
            for variant, outline in outlines.items()
        ],
    )


def _params(plan: Plan, variant: Variant, outline: NetworkInfo) -> dict[str, Any]:
    """With defaults such as K filled in, where every swapped site has windows of one size."""
    windows = {swap.geometry.side(swap.before[1]) * swap.geometry.side(swap.before[2]) for swap in outline.swaps}
    operator = variant.operator.settled(*windows) if len(windows) == 1 else variant.operator
    return {key: value for key, value in plan.written(operator).items() if key != "name"}
