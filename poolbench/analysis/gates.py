"""Pass or fail: a report's candidates against its baselines, or a newer report against an older one."""

import json
from typing import Literal

from poolbench.analysis.leaderboard import analyse
from poolbench.analysis.samples import Results, gather
from poolbench.analysis.verdicts import Judged, judge
from poolbench.errors import InputError
from poolbench.results.metrics import METRICS, MetricName
from poolbench.results.outcome import Record
from poolbench.results.report import Comparison, Report, SettingRecord, flatten

Requirement = Literal["better", "not-worse"]


class Check(Record):
    setting: str
    name: str
    passed: bool
    reason: str


class Ruling(Record):
    name: str
    gate: Requirement | Literal["no-regression"] | None
    metric: MetricName
    margin: float
    passed: bool
    checks: list[Check]
    comparisons: list[Comparison]
    notes: list[str]


def against_baselines(report: Report, require: Requirement | None) -> Ruling:
    """`report` is analysed. Of a sweep, only the variant chosen on validation data is held to the gate."""
    entries = {(each.setting, each.label) for each in report.leaderboard if each.entry}
    checks = _completeness(report)
    if require:
        if not report.comparisons:
            raise InputError(f"--require {require} needs a candidate and a baseline, and the report has no such pair")
        checks += [
            _check(pair, f"{pair.candidate} vs {pair.baseline}", *_meets(pair, require, report.margin))
            for pair in report.comparisons
            if {(pair.setting, pair.candidate), (pair.setting, pair.baseline)} <= entries
        ]
    return _ruling(report, require, checks, report.comparisons, report.notes)


def against_older(
    older: Report, newer: Report, require: Requirement | None, metric: MetricName | None, margin: float | None
) -> Ruling:
    """The older report sets the metric and the margin, so that a change cannot loosen its own gate."""
    newer = analyse(newer, metric or older.metric, older.margin if margin is None else margin)
    matches, current = _match_settings(older, newer), gather(newer)
    pairs, checks = [], _completeness(newer) + _completeness(older, " in the older report")
    for name, results in gather(older).items():
        for before in results:
            after = _counterpart(before, current[matches[name]]) if name in matches else None
            if after is None or after.planned < before.planned:
                lost = before.planned - (after.planned if after else 0)
                reason = f"{lost} of its trials are missing from the newer report"
                checks.append(Check(setting=name, name=before.operator.label, passed=False, reason=reason))
            if after:
                pairs.append((after, before))
    judged = judge(pairs, newer.metric, newer.margin)
    for (after, before), each in zip(pairs, judged, strict=True):
        unchanged = not after.shortfall and after.sample(newer.metric) == before.sample(newer.metric)
        outcome = _meets(each.comparison, require, newer.margin) if require else _holds(each, unchanged)
        checks.append(_check(each.comparison, after.operator.label, *outcome))
    notes = _changes(older, newer, pairs)
    return _ruling(newer, require or "no-regression", checks, [each.comparison for each in judged], notes)


def _ruling(
    report: Report,
    gate: Requirement | Literal["no-regression"] | None,
    checks: list[Check],
    comparisons: list[Comparison],
    notes: list[str],
) -> Ruling:
    return Ruling(
        name=report.name,
        gate=gate,
        metric=report.metric,
        margin=report.margin,
        passed=all(check.passed for check in checks),
        checks=checks,
        comparisons=comparisons,
        notes=notes,
    )


def _check(pair: Comparison, name: str, passed: bool, reason: str) -> Check:
    return Check(setting=pair.setting, name=name, passed=passed, reason=reason)


def _completeness(report: Report, where: str = "") -> list[Check]:
    shortfalls = [(name, each.shortfall) for name, own in gather(report).items() for each in own if each.shortfall]
    checks = [Check(setting=name, name="trials", passed=False, reason=f"{why}{where}") for name, why in shortfalls]
    whole = not report.partial and bool(report.trials)
    reason = f"all {len(report.trials)} trials finished{where}" if whole else f"the run is unfinished{where}"
    return checks or [Check(setting=report.name, name=f"trials{where}", passed=whole, reason=reason)]


def _meets(pair: Comparison, require: Requirement, margin: float) -> tuple[bool, str]:
    if pair.interval is None:
        return False, pair.note or "no test"
    more = f"; about {pair.seeds_needed} seeds would decide" if pair.seeds_needed else ""
    if require == "better" or pair.verdict in ("better", "equivalent"):
        return require != "better" or pair.verdict == "better", pair.verdict + more
    if min(METRICS[pair.metric].sign * end for end in pair.interval) >= -margin:
        return True, "the whole interval is within the margin or better"
    return False, "worse" if pair.verdict == "worse" else f"a loss beyond the margin is not ruled out{more}"


def _holds(judged: Judged, unchanged: bool) -> tuple[bool, str]:
    if unchanged:
        return True, "unchanged"
    if judged.comparison.interval is None:
        return False, judged.comparison.note or "no test"
    return not judged.drops, f"{'a' if judged.drops else 'no'} significant drop beyond the margin"


_WHEN_UNSTATED = {"training.nesterov": False, "training.label_smoothing": 0.0}
"""What holds for a report from a release that lacked these options."""


def _facts(setting: SettingRecord) -> dict[str, object]:
    """What must agree. Data is known by its content, wherever it lies; extra metrics change no training."""
    config = {key: value for key, value in setting.config.items() if key not in ("dataset", "evaluation")}
    return {"the data": setting.data[:12], **_WHEN_UNSTATED, **flatten(config)}


def _match_settings(older: Report, newer: Report) -> dict[str, str]:
    """The newer name of each older setting. One that is just absent counts as missing; one that changed is refused."""
    needs = METRICS[newer.metric].needs

    def facts(setting: SettingRecord) -> dict[str, object]:
        extra = {f"evaluation.{needs}": setting.config.get("evaluation", {}).get(needs)} if needs else {}
        return _facts(setting) | extra

    current = {json.dumps(facts(each), sort_keys=True): each.name for each in newer.settings}
    matches = {
        each.name: name for each in older.settings if (name := current.get(json.dumps(facts(each), sort_keys=True)))
    }
    taken = set(matches.values())
    lost = next((facts(each) for each in older.settings if each.name not in matches), None)
    if lost and (others := [facts(each) for each in newer.settings if each.name not in taken]):
        differences = [
            [f"{key} was {lost.get(key)} and is {new.get(key)}" for key in lost | new if lost.get(key) != new.get(key)]
            for new in others
        ]
        nearest = min(differences, key=len)
        raise InputError(f"the reports cannot be compared: {'; '.join(nearest)}. Run one again to match")
    return matches


def _counterpart(before: Results, current: list[Results]) -> Results | None:
    """The same operator and parameters; failing that, the same label, as when a default has changed."""
    own = before.operator
    same = (each for each in current if (each.operator.operator, each.operator.params) == (own.operator, own.params))
    return next(same, None) or next((each for each in current if each.operator.label == own.label), None)


def _changes(older: Report, newer: Report, pairs: list[tuple[Results, Results]]) -> list[str]:
    before, after = (flatten(report.environment.model_dump()) for report in (older, newer))
    notes = [
        f"{key} was {before.get(key, 'absent')} and is {after.get(key, 'absent')}"
        for key in before | after
        if before.get(key) != after.get(key)
    ]
    notes += [
        f"{new.operator.label} had the parameters {old.operator.params} and has {new.operator.params}"
        for new, old in pairs
        if new.operator.params != old.operator.params
    ]
    return list(dict.fromkeys(notes))
