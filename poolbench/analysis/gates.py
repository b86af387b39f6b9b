"""Pass or fail: a report's candidates against its baselines, or a newer report against an older one."""

from typing import Literal

from poolbench.analysis.entries import gather
from poolbench.analysis.leaderboard import analyse, require_measured
from poolbench.analysis.matching import changes, counterpart, match_settings
from poolbench.analysis.samples import Results
from poolbench.analysis.statistics import FEWEST
from poolbench.analysis.verdicts import Pair, judge
from poolbench.errors import InputError
from poolbench.results.metrics import METRICS, MetricName
from poolbench.results.outcome import Record
from poolbench.results.report import Comparison, Report

Requirement = Literal["better", "not-worse"]

UNCHANGED = "unchanged"


class Check(Record):
    setting: str
    name: str
    passed: bool
    reason: str


class Ruling(Record):
    answer: str = ""
    """The finding, in one or two sentences."""
    name: str
    gate: Requirement | Literal["no-regression"] | None
    metric: MetricName
    margin: float
    passed: bool
    checks: list[Check]
    comparisons: list[Comparison]
    notes: list[str]


def against_baselines(report: Report, require: Requirement | None) -> Ruling:
    """`report` is analysed, so its comparisons are those of the entries."""
    checks = _completeness(report)
    if require:
        if not report.comparisons:
            raise InputError(f"--require {require} needs a candidate and a baseline, and the report has no such pair")
        checks += [
            _check(pair, f"{pair.candidate} vs {pair.baseline}", *_meets(pair, require, report.margin))
            for pair in report.comparisons
        ]
    return _ruling(report, require, checks, report.comparisons, report.notes)


def against_older(
    older: Report, newer: Report, require: Requirement | None, metric: MetricName | None, margin: float | None
) -> Ruling:
    """The older report sets the metric and the margin, so that a change cannot loosen its own gate."""
    require_measured(older, metric or older.metric)
    newer = analyse(newer, metric or older.metric, older.margin if margin is None else margin)
    pairs, missing = _pair_up(older, newer)
    checks = [*_completeness(newer), *_completeness(older, " in the older report"), *missing]
    comparisons = judge(pairs, newer.metric, newer.margin, sequential=bool(older.stopped or newer.stopped))
    for (after, before), pair in zip(pairs, comparisons, strict=True):
        if pair.verdict == "nothing-learned" and not after.learning.bars_verdict(newer.metric):
            pair.note = f"in the older report, {pair.note}"
        # Only a loss matters here, so an operator whose results are as they were needs no test.
        unchanged = require != "better" and _is_unchanged(after, before, newer.metric)
        outcome = (True, UNCHANGED) if unchanged else _meets(pair, require or "not-worse", newer.margin)
        checks.append(_check(pair, after.operator.label, *outcome))
    return _ruling(newer, require or "no-regression", checks, comparisons, changes(older, newer, pairs))


def _pair_up(older: Report, newer: Report) -> tuple[list[Pair], list[Check]]:
    """Each newer result with the older one that it continues, and a failed check for whatever work was dropped."""
    matches, current = match_settings(older, newer), gather(newer)
    tuned = {(trial.setting, trial.label) for trial in newer.tuning}
    pairs, missing = [], []
    for name, results in gather(older).items():
        for before in results:
            after = counterpart(before, current[matches[name]]) if name in matches else None
            only_tuned = after is None and (matches.get(name), before.operator.label) in tuned
            if not before.entry and (only_tuned or before.learning.nothing):
                continue
            # With `seeds: auto` the results, and not the author of a change, decide how many seeds there are.
            if after is None or (after.planned < before.planned and not newer.stopped):
                lost = before.planned - (after.planned if after else 0)
                reason = f"{lost} of its trials are missing from the newer report"
                missing.append(Check(setting=name, name=before.operator.label, passed=False, reason=reason))
            if after:
                pairs.append((after, before))
    return pairs, missing


def _is_unchanged(after: Results, before: Results, metric: MetricName) -> bool:
    """On all the seeds of whichever has fewer. Networks that still learn nothing pass no gate."""
    if after.shortfall or after.learning.nothing or not before.sound:
        return False
    if len(after.seeds) < min(len(before.seeds), FEWEST):
        return False
    fewer, more = sorted((after.sample(metric).items(), before.sample(metric).items()), key=len)
    # Some metrics stay as they were when a network stops learning, as the number of parameters does.
    collapses = [each.on_seeds(after.seeds & before.seeds).learning.collapsed for each in (after, before)]
    return set(fewer) <= set(more) and collapses[0] <= collapses[1]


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
    crashed = dict.fromkeys((trial.setting, trial.label) for trial in report.tuning if trial.status == "failed")
    shortfalls += [(name, f"{label} failed during tuning") for name, label in crashed]
    checks = [Check(setting=name, name="trials", passed=False, reason=f"{why}{where}") for name, why in shortfalls]
    whole = not report.partial and bool(report.trials)
    reason = f"all {len(report.trials)} trials finished{where}" if whole else f"the run is unfinished{where}"
    return checks or [Check(setting=report.name, name=f"trials{where}", passed=whole, reason=reason)]


def _meets(pair: Comparison, require: Requirement, margin: float) -> tuple[bool, str]:
    if pair.interval is None:
        return False, pair.note or "no test"
    remedy = "; deciding needs more test data" * pair.needs_test_data
    if require == "better" or pair.verdict in ("better", "equivalent"):
        return require != "better" or pair.verdict == "better", pair.verdict + remedy
    if min(METRICS[pair.metric].sign * end for end in pair.interval) >= -margin:
        return True, "the whole interval is within the margin or better"
    return False, "worse" if pair.verdict == "worse" else f"a loss beyond the margin is not ruled out{remedy}"
