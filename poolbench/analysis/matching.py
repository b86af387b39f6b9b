"""Finds what in a newer report continues each setting and operator of an older one."""

from collections.abc import Sequence
from typing import Any

from poolbench.analysis.samples import Results
from poolbench.errors import InputError
from poolbench.results.metrics import METRICS, MetricName
from poolbench.results.report import Report, SettingRecord, flatten

Facts = dict[str, Any]

_WHEN_UNSTATED = {
    **dict.fromkeys(["training.nesterov", "architecture.pretrained", "architecture.freeze"], False),
    "training.label_smoothing": 0.0,
}
"""What holds for a report from a release that lacked these options."""


def match_settings(older: Report, newer: Report) -> dict[str, str]:
    """The newer name of each older setting. One that is just absent counts as missing; one that changed is refused."""
    unmatched = {each.name: _facts(each, newer.metric) for each in newer.settings}
    matches, lost = {}, []
    for setting in older.settings:
        facts = _facts(setting, newer.metric)
        namesake_first = sorted(unmatched, key=lambda name: name != setting.name)
        if name := next((name for name in namesake_first if not _differences(facts, unmatched[name])), None):
            matches[setting.name] = name
            del unmatched[name]
        else:
            lost.append(facts)
    if lost and unmatched:
        nearest = min((_differences(lost[0], facts) for facts in unmatched.values()), key=len)
        raise InputError(f"the reports cannot be compared: {'; '.join(nearest)}. Run one again to match")
    return matches


def counterpart(before: Results, current: Sequence[Results]) -> Results | None:
    """The same operator and parameters; else the same label, as when a default has changed; else its sweep's entry."""
    old = before.operator

    def likeness(after: Results) -> tuple[bool, bool, bool]:
        new = after.operator
        same_sweep = before.entry and after.entry and old.sweep is not None and new.sweep == old.sweep
        return (new.operator, new.params) == (old.operator, old.params), new.label == old.label, same_sweep

    # A sweep can pass through a baseline's parameters, so an operator in the same role is preferred.
    alike = [each for each in current if any(likeness(each))]
    return max(alike, key=lambda each: (each.operator.role == old.role, likeness(each)), default=None)


def changes(older: Report, newer: Report, pairs: Sequence[tuple[Results, Results]]) -> list[str]:
    """What else differs between the reports, and may explain a difference in results."""
    before, after = (flatten(report.environment.model_dump()) for report in (older, newer))
    notes = [
        f"{key} was {before.get(key, 'absent')} and is {after.get(key, 'absent')}"
        for key in before | after
        if before.get(key) != after.get(key)
    ]
    for new, old in pairs:
        if new.operator.params != old.operator.params:
            notes.append(f"{new.operator.label} had the parameters {old.operator.params} and has {new.operator.params}")
        if new.learning_rate != old.learning_rate:
            notes.append(f"{new.operator.label} had the learning rate {old.learning_rate} and has {new.learning_rate}")
        if new.setting.sizes != old.setting.sizes:
            notes.append(f"{new.setting.name} was split into {old.setting.sizes} and is {new.setting.sizes}")
    return list(dict.fromkeys(notes))


def _facts(setting: SettingRecord, metric: MetricName) -> Facts:
    """What must agree. Data is known by its content, wherever it lies; extra metrics change no training."""
    facts: Facts = {"the data": setting.data[:12], **_WHEN_UNSTATED}
    for section, values in setting.config.items():
        if section not in ("dataset", "evaluation"):
            is_section = isinstance(values, dict)
            facts |= {f"{section}.{key}": value for key, value in values.items()} if is_section else {section: values}
    # Groups too are known by their content: two ways to name them may agree, and `auto` may find others.
    groups = setting.data_summary and setting.data_summary.groups
    facts["split.group"] = f"{groups.total} groups ({groups.digest[:8]})" if groups else "none"
    if needs := METRICS[metric].needs:
        facts[f"evaluation.{needs}"] = setting.config.get("evaluation", {}).get(needs)
    return facts


def _differences(old: Facts, new: Facts) -> list[str]:
    """A key that only one side has is an option that a release or a plugin has added or removed."""
    return [f"{key} was {old[key]} and is {new[key]}" for key in old if key in new and old[key] != new[key]]
