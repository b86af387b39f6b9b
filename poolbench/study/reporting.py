"""Puts a plan and its outcomes together as a report."""

from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

from poolbench.analysis.leaderboard import analyse
from poolbench.recipe.plan import Plan, Trial, Variant
from poolbench.render.answer import answer
from poolbench.results.outcome import Outcome
from poolbench.results.predictions import unpack_all
from poolbench.results.report import Environment, OperatorRecord, Report, SettingRecord, TrialRecord
from poolbench.study.costs import Costs
from poolbench.study.fast_paths import combined_paths, path_notes
from poolbench.study.inspection import NetworkInfo
from poolbench.study.preflight import Preflight


def build_report(
    plan: Plan,
    preflight: Preflight,
    trials: Mapping[Trial, str],
    outcomes: Mapping[Trial, Outcome],
    costs: Costs,
    environment: Environment,
) -> Report:
    """`trials` gives the key of each trial that the study asked for."""
    by_variant = defaultdict(list)
    for trial, finished in outcomes.items():
        by_variant[trial.setting_name, trial.variant.label].append(finished)
    settings = {name: _setting(plan, preflight, name, costs, by_variant) for name in plan.settings}
    unpictured = {(name, operator.label): operator for name, each in settings.items() for operator in each.operators}
    operators, records = dict(unpictured), list[TrialRecord]()
    packed = {}
    for trial, key in trials.items():
        if outcome := outcomes.get(trial):
            operator = operators[trial.setting_name, trial.variant.label]
            first = outcome.preview and unpictured.pop((trial.setting_name, operator.label), None)
            kept = plan.study.execution.keep_weights and outcome.status == "ok"
            fields: dict[str, Any] = dict(outcome) | {"preview": outcome.preview if first else None, "fast_paths": {}}
            if predictions := fields.pop("predictions"):
                packed[len(records)] = predictions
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
        notes=[*preflight.notes, *path_notes(preflight, outcomes)],
        settings=list(settings.values()),
        trials=records,
    )
    analysed = analyse(report)
    analysed.answer = answer(analysed)
    return analysed.attach_predictions(partial(unpack_all, packed))


def _setting(
    plan: Plan, preflight: Preflight, name: str, costs: Costs, outcomes: Mapping[tuple[str, str], list[Outcome]]
) -> SettingRecord:
    setting, data, networks = plan.settings[name], preflight.data[name], preflight.networks[name]
    return SettingRecord(
        name=name,
        config=plan.written(setting),
        data=data.digest,
        classes=list(data.classes),
        sizes=preflight.summaries[name].sizes,
        data_summary=preflight.summaries[name],
        folds=setting.split.folds if setting.split.method == "k-fold" else None,
        sites=list(dict.fromkeys(swap.site for network in networks.values() for swap in network.swaps)),
        pools=next((network.pools for network in networks.values() if network.pools), []),
        operators=[
            OperatorRecord(
                label=variant.label,
                operator=variant.operator.name,
                params=_params(plan, variant, networks[variant.label]),
                role=variant.role,
                sweep=variant.sweep,
                cost=costs.get((name, variant.label)),
                fast_paths=combined_paths(outcomes.get((name, variant.label), [])),
            )
            for variant in plan.variants
        ],
    )


def _params(plan: Plan, variant: Variant, network: NetworkInfo) -> dict[str, Any]:
    """With defaults such as K filled in, where every swapped site has windows of one size."""
    windows = {swap.geometry.side(swap.before[1]) * swap.geometry.side(swap.before[2]) for swap in network.swaps}
    operator = variant.operator.settled(*windows) if len(windows) == 1 else variant.operator
    return {key: value for key, value in plan.written(operator).items() if key != "name"}
