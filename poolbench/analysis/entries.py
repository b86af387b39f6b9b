"""Gathers a report's trials by setting and operator, and finds the entry that stands for each sweep."""

import json
from collections import Counter, defaultdict
from dataclasses import replace

from poolbench.analysis.choice import choose, is_contender
from poolbench.analysis.samples import Results
from poolbench.results.metrics import MetricName
from poolbench.results.report import Report


def gather(report: Report) -> dict[str, list[Results]]:
    """By the name of each setting, in the recipe's order."""
    trials = defaultdict(list)
    for trial in report.trials:
        trials[trial.setting, trial.label].append(trial)
    gathered = {}
    for setting in report.settings:
        sweeps = defaultdict(list)
        for operator in setting.operators:
            planned = (operator.seeds or len(report.seeds)) * (setting.folds or 1)
            results = Results(setting, operator, trials[setting.name, operator.label], planned)
            sweeps[operator.role, operator.sweep or operator.label].append(results)
        gathered[setting.name] = [each for variants in sweeps.values() for each in _with_entry(variants, report.metric)]
    return gathered


def gather_tuning(report: Report) -> dict[str, list[Results]]:
    """By the name of a setting: each variant and rate that was tried, with validation metrics in place of test ones.

    The `sweep` of each is the label of the entry that it competed for.
    """
    searched = {(trial.setting, trial.entry) for trial in report.tuning}
    folded = {setting.name for setting in report.settings if setting.folds}
    # With k folds, each fold's winner is a tested trial.
    winners = [(t, t.label) for t in report.trials if t.setting in folded and (t.setting, t.label) in searched]
    trials = defaultdict(list)
    for trial, entry in [*((trial, trial.entry) for trial in report.tuning), *winners]:
        validated = trial.model_copy(update={"metrics": trial.validation})
        trials[trial.setting, entry, json.dumps(trial.params), trial.learning_rate].append(validated)
    entries = {(setting.name, each.label): (setting, each) for setting in report.settings for each in setting.operators}
    gathered = defaultdict(list)
    for (name, entry, _, rate), own in trials.items():
        setting, operator = entries[name, entry]
        variant = operator.model_copy(update={"params": own[0].params, "learning_rate": rate, "sweep": entry})
        gathered[name].append(Results(setting, variant, own, len(own), entry=False))
    return gathered


def entry_names(report: Report) -> dict[tuple[str, str], str]:
    """By setting and label, for each entry of an analysed report: the name that it goes by across settings."""
    sweeps = {(s.name, o.label): o.sweep for s in report.settings if s.sizes.get("validation") for o in s.operators}
    entries = [(each.setting, each.label) for each in report.leaderboard if each.entry]
    return {key: sweeps.get(key) or key[1] for key in entries}


def _with_entry(variants: list[Results], metric: MetricName) -> list[Results]:
    """Without validation data none is chosen, and each variant stands for itself."""
    if len(variants) == 1 or not any(metric in trial.validation for each in variants for trial in each.sound):
        return variants
    rejected = [replace(each, entry=False) for each in variants]
    setting = variants[0].setting
    if setting.folds:
        return [*rejected, _chosen_in_each_fold(variants, metric)]
    complete = {index: each.trials for index, each in enumerate(variants) if not each.missing}
    index = choose(complete or dict(enumerate(each.trials for each in variants)), metric)
    chosen = variants[index]
    contenders = 1 + sum(is_contender(each.trials, chosen.trials, metric) for each in variants if each is not chosen)
    return [*rejected[:index], replace(chosen, contenders=contenders), *rejected[index + 1 :]]


def _chosen_in_each_fold(variants: list[Results], metric: MetricName) -> Results:
    """One fold's validation images are other folds' test images, so each fold of each seed chooses for itself."""
    first, folds = variants[0], defaultdict(list)
    for trial in (trial for each in variants for trial in each.trials):
        folds[trial.seed, trial.fold].append(trial)
    trials = [
        own[choose({index: [trial] for index, trial in enumerate(own)}, metric)]
        for own in folds.values()
        if len(own) == len(variants)
    ]
    label = first.operator.sweep if first.operator.role == "candidate" else f"baseline {first.operator.sweep}"
    usual = Counter(trial.label for trial in trials).most_common(1)[0][0] if trials else first.operator.label
    operator = next(each.operator for each in variants if each.operator.label == usual)
    return replace(first, operator=operator.model_copy(update={"label": label}), trials=trials)
