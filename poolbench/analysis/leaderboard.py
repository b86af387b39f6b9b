"""A report's leaderboard, comparisons and ranks, computed from its trials."""

from collections import defaultdict
from statistics import fmean

import numpy as np

from poolbench.analysis.entries import entry_names, gather
from poolbench.analysis.notes import findings
from poolbench.analysis.samples import Results
from poolbench.analysis.verdicts import judge
from poolbench.errors import InputError
from poolbench.results.metrics import METRICS, MetricName
from poolbench.results.report import Rank, Report, Standing


def analyse(report: Report, metric: MetricName | None = None, margin: float | None = None) -> Report:
    """The report with its analysis done afresh, by default with the recipe's metric and margin."""
    metric, margin = metric or report.metric, report.margin if margin is None else margin
    require_measured(report, metric)
    report = report.model_copy(update={"metric": metric, "margin": margin, "answer": ""})
    settings = gather(report)
    pairs = [
        (ours, theirs)
        for results in settings.values()
        for baselines in [[each for each in results if each.entry and each.operator.role == "baseline"]]
        for ours in results
        if ours.entry and ours.operator.role == "candidate"
        for theirs in baselines
    ]
    found = [
        f"in {name}, {note}" if len(settings) > 1 else note for name in settings for note in findings(settings[name])
    ]
    analysed = report.model_copy(
        update={
            "notes": list(dict.fromkeys([*report.notes, *found])),
            "leaderboard": [standing for results in settings.values() for standing in _standings(results, metric)],
            "comparisons": judge(pairs, metric, margin, sequential=report.stopped is not None),
        }
    )
    return analysed.model_copy(update={"ranks": _ranks(analysed)})


def require_measured(report: Report, metric: MetricName) -> None:
    """Trials that train together share their time equally, however slow one of them is."""
    if metric == "seconds" and report.recipe.get("metric", report.metric) != "seconds":
        raise InputError(
            f"the trials of {report.name} were not timed alone, so their seconds say little about the operators:"
            " run it with --set metric=seconds, or use `poolbench speed`"
        )


def _standings(results: list[Results], metric: MetricName) -> list[Standing]:
    """Best first. An operator that learned nothing comes after those that did, whatever its score."""
    sign = METRICS[metric].sign
    standings = [
        Standing(
            setting=each.setting.name,
            label=each.operator.label,
            operator=each.operator.operator,
            role=each.operator.role,
            mean=each.mean(metric),
            std=float(np.std(list(each.sample(metric).values()), ddof=1)) if len(each.sound) > 1 else None,
            n=len(each.sound),
            failed=each.failed,
            missing=each.missing,
            entry=each.entry,
            cost=each.operator.cost,
            learning_rate=each.learning_rate,
            learned=not each.learning.bars_verdict(metric),
        )
        for each in results
    ]
    return sorted(standings, key=lambda each: (each.mean is None, not each.learned, -sign * (each.mean or 0)))


def _ranks(report: Report) -> list[Rank]:
    if len(report.settings) < 2:
        return []
    names, sign = entry_names(report), METRICS[report.metric].sign
    scores: dict[str, dict[str, float]] = defaultdict(dict)
    for each in report.leaderboard:
        if each.entry:  # an operator that failed or learned nothing ranks last
            score = -np.inf if each.mean is None or each.failed or not each.learned else round(sign * each.mean, 12)
            scores[each.setting][names[each.setting, each.label]] = score
    unfinished = {each.setting for each in report.leaderboard if each.missing}
    places = defaultdict(list)
    for own in (own for setting, own in scores.items() if setting not in unfinished):
        values = np.array(list(own.values()))
        for name, score in own.items():
            places[name].append((values > score).sum() + ((values == score).sum() + 1) / 2)
    records: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(lambda: [0, 0, 0]))
    for pair in report.comparisons:
        ours, theirs = names.get((pair.setting, pair.candidate)), names.get((pair.setting, pair.baseline))
        if ours and theirs and pair.setting not in unfinished:
            records[ours][theirs][{"better": 0, "worse": 2}.get(pair.verdict, 1)] += 1
    ranks = [
        Rank.model_validate({"label": name, "mean_rank": fmean(own), "settings": len(own), "against": records[name]})
        for name, own in places.items()
    ]
    return sorted(ranks, key=lambda rank: rank.mean_rank)
