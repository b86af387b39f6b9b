"""A report's leaderboard, comparisons and ranks, computed from its trials."""

from collections import defaultdict
from statistics import fmean

import numpy as np

from poolbench.analysis.samples import Results, gather
from poolbench.analysis.verdicts import judge
from poolbench.results.metrics import METRICS, MetricName
from poolbench.results.report import Rank, Report, Standing


def analyse(report: Report, metric: MetricName | None = None, margin: float | None = None) -> Report:
    """The report with its analysis done afresh, by default with the recipe's metric and margin."""
    metric, margin = metric or report.metric, report.margin if margin is None else margin
    settings = gather(report).values()
    pairs = [
        (ours, theirs)
        for results in settings
        for baselines in [[each for each in results if each.operator.role == "baseline"]]
        for ours in results
        if ours.operator.role == "candidate"
        for theirs in baselines
    ]
    analysed = report.model_copy(
        update={
            "metric": metric,
            "margin": margin,
            "leaderboard": [standing for results in settings for standing in _standings(results, metric)],
            "comparisons": [each.comparison for each in judge(pairs, metric, margin)],
        }
    )
    return analysed.model_copy(update={"ranks": _ranks(analysed)})


def _standings(results: list[Results], metric: MetricName) -> list[Standing]:
    sign, passed_over = METRICS[metric].sign, _passed_over(results, metric)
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
            entry=each.operator.label not in passed_over,
            cost=each.operator.cost,
        )
        for each in results
    ]
    return sorted(standings, key=lambda each: (each.mean is None, -sign * (each.mean or 0)))


def _passed_over(results: list[Results], metric: MetricName) -> set[str]:
    """The variants that lost on validation data. Without such data none is chosen, and each stands for itself."""
    sweeps = defaultdict(list)
    for each in results:
        if each.operator.sweep:
            sweeps[each.operator.role, each.operator.sweep].append(each)
    losers = set()
    for variants in sweeps.values():
        scores = {
            each.operator.label: (not each.shortfall, METRICS[metric].sign * mean)
            for each in variants
            if (mean := each.validation_mean(metric)) is not None
        }
        if scores:
            losers |= {each.operator.label for each in variants} - {max(scores, key=scores.__getitem__)}
    return losers


def entry_names(report: Report) -> dict[tuple[str, str], str]:
    """By setting and label, for each entry: the name that it goes by across settings."""
    sweeps = {(s.name, o.label): o.sweep for s in report.settings if s.sizes.get("validation") for o in s.operators}
    entries = [(each.setting, each.label) for each in report.leaderboard if each.entry]
    return {key: sweeps.get(key) or key[1] for key in entries}


def _ranks(report: Report) -> list[Rank]:
    if len(report.settings) < 2:
        return []
    names, sign = entry_names(report), METRICS[report.metric].sign
    scores: dict[str, dict[str, float]] = defaultdict(dict)
    for each in report.leaderboard:
        if each.entry:  # a failed trial ranks its operator last
            score = -np.inf if each.mean is None or each.failed else round(sign * each.mean, 12)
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
