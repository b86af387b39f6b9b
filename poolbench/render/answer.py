"""The answer that opens every format: a sentence for the finding, and one for what qualifies it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from poolbench.analysis.entries import entry_names
from poolbench.render.blocks import counted, listed
from poolbench.results.metrics import METRICS
from poolbench.results.report import Comparison, Report, SettingRecord, Verdict

_PHRASES: dict[Verdict, str] = {
    "better": "better than",
    "worse": "worse than",
    "equivalent": "equivalent to",
    "inconclusive": "inconclusive against",
}
_MOST_NAMED = 4


def answer(report: Report) -> str:
    start = "Partial result: " if report.partial else ""
    pairs = report.comparisons
    causes = list(dict.fromkeys(pair.note for pair in pairs if pair.verdict not in _PHRASES and pair.note))
    if causes and all(pair.verdict not in _PHRASES for pair in pairs):
        return f"{start}No verdict: {_first_cause(causes)}."
    qualifications = [*([f"there is no verdict where {_first_cause(causes)}"] if causes else []), *_limits(report)]
    if untuned := list(dict.fromkeys(label for each in report.settings for label in _untuned_baselines(report, each))):
        qualifications.append(f"the candidate's parameters were swept, while {_some(untuned)} went untuned")
    second = "; ".join(qualifications)
    return f"{start}{_finding(report)}." + (f" {second[0].upper()}{second[1:]}." if second else "")


def _finding(report: Report) -> str:
    metric, names = METRICS[report.metric], entry_names(report)
    leader = next((each for each in report.leaderboard if each.n and each.entry), None)
    if not leader:
        return "No trial finished"
    if not report.comparisons:
        if not leader.learned:
            return f"No operator learned anything in {leader.setting}"
        score = metric.show(leader.mean) + "%" * metric.fraction
        return f"{leader.label} leads in {leader.setting}, with {metric.title} {score}"
    by_candidate = defaultdict(list)
    for pair in report.comparisons:
        by_candidate[names[pair.setting, pair.candidate]].append(pair)
    if len(by_candidate) > 1:
        return f"On {metric.title}, {_of_several(by_candidate)}" + " in every setting" * (len(report.settings) > 1)
    ((name, pairs),) = by_candidate.items()
    if len(report.settings) > 1:
        counts = Counter(pair.verdict for pair in pairs)
        parts = [f"{verdict} in {counts[verdict]}" for verdict in _PHRASES if counts[verdict]]
        scope = f"{len(pairs)} comparisons over {len(report.settings)} settings"
        return f"On {metric.title}, {name} is {listed(parts)} of its {scope}"
    verdicts = {verdict: [pair.baseline for pair in pairs if pair.verdict == verdict] for verdict in _PHRASES}
    within = {"equivalent": f", to within {metric.show_margin(report.margin)}"}
    parts = [f"{_PHRASES[each]} {listed(labels)}{within.get(each, '')}" for each, labels in verdicts.items() if labels]
    return f"On {metric.title}, {pairs[0].candidate} is {'; '.join(parts)}"


def _of_several(by_candidate: dict[str, list[Comparison]]) -> str:
    winners = [name for name, own in by_candidate.items() if all(pair.verdict == "better" for pair in own)]
    if winners:
        return f"{_some(winners)} {'is' if len(winners) == 1 else 'are'} better than every baseline"
    ruled_out = all(any(pair.verdict in ("worse", "equivalent") for pair in own) for own in by_candidate.values())
    return (
        f"none of the {len(by_candidate)} candidates is {'' if ruled_out else 'shown to be '}better than every baseline"
    )


def _limits(report: Report) -> Iterator[str]:
    """Why some comparisons are inconclusive."""
    undecided = [pair for pair in report.comparisons if pair.verdict == "inconclusive"]
    short_of_data = sum(pair.needs_test_data for pair in undecided)
    stopping = report.recipe.get("stopping", {})
    if report.stopped in ("max_seeds", "minutes"):
        limit = f"{report.stopped}: {stopping[report.stopped]:g}" if report.stopped in stopping else report.stopped
        yield f"the study stopped at its limit ({limit}), with {counted(len(undecided), 'comparison')} undecided"
    elif report.stopped == "answered" and undecided:
        yield "the study stopped once each candidate either beat every baseline or was unlikely to"
        return
    elif not report.partial and (note := next((pair.note for pair in undecided if pair.note), None)):
        yield note
    if short_of_data:
        which = "what is inconclusive" if short_of_data == len(undecided) else counted(short_of_data, "comparison")
        yield f"deciding {which} needs more test data, not more seeds"


def _untuned_baselines(report: Report, setting: SettingRecord) -> list[str]:
    """Those that had less of a search than a swept candidate. One without parameters can only have its rate tuned."""
    if not any(each.sweep for each in setting.operators if each.role == "candidate"):
        return []
    baselines = [each for each in setting.operators if each.role == "baseline"]
    any_tuning = bool(report.recipe.get("tune")) or any(each.sweep for each in baselines)
    return [each.label for each in baselines if not each.sweep and (each.params or not any_tuning)]


def _first_cause(causes: Sequence[str]) -> str:
    return causes[0] + (f", and likewise for {counted(len(causes) - 1, 'other operator')}" if causes[1:] else "")


def _some(labels: list[str]) -> str:
    if len(labels) <= _MOST_NAMED:
        return listed(labels)
    return listed([*labels[: _MOST_NAMED - 1], f"{len(labels) - _MOST_NAMED + 1} others"])
