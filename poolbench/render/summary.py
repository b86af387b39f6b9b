"""What a report says, as sentences and tables."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import TypeVar

from poolbench.analysis.leaderboard import entry_names
from poolbench.render.blocks import Block, Table, counted, listed
from poolbench.results.metrics import METRICS, Metric, MetricName
from poolbench.results.report import Comparison, Report, SettingRecord, Standing, TrialRecord

Row = TypeVar("Row", Standing, Comparison, TrialRecord)

MOST_IN_FULL = 8
"""With more settings than this, the terminal shows a line for each."""
_MOST_FAULTS = 10
_PHRASES = {
    "better": "better than",
    "worse": "worse than",
    "equivalent": "equivalent to",
    "inconclusive": "inconclusive against",
}


def by_setting(rows: Iterable[Row]) -> dict[str, list[Row]]:
    grouped = defaultdict(list)
    for row in rows:
        grouped[row.setting].append(row)
    return grouped


def summary(report: Report, brief: bool = False) -> list[Block]:
    blocks: list[Block] = []
    if brief and len(report.settings) > MOST_IN_FULL:
        blocks += overview(report)
    else:
        for tables in setting_tables(report, narrow=brief).values():
            blocks += tables
    return [*blocks, *ranks(report), *faults(report), *footnotes(report), answer(report)]


def answer(report: Report) -> str:
    """The finding, in a sentence."""
    names, title = entry_names(report), METRICS[report.metric].title
    start = "Partial result: " if report.partial else ""
    pairs = [
        pair
        for pair in report.comparisons
        if {(pair.setting, pair.candidate), (pair.setting, pair.baseline)} <= names.keys()
    ]
    leader = next((each for each in report.leaderboard if each.n and each.entry), None)
    if not leader:
        return f"{start}No trial finished."
    if not pairs:
        metric = METRICS[report.metric]
        score = metric.show(leader.mean) + "%" * metric.fraction
        return f"{start}{leader.label} leads in {leader.setting}, with {title} {score}."
    by_candidate = defaultdict(list)
    for pair in pairs:
        by_candidate[names[pair.setting, pair.candidate]].append(pair)
    if len(by_candidate) == len(report.settings) == 1:
        verdicts = {verdict: [pair.baseline for pair in pairs if pair.verdict == verdict] for verdict in _PHRASES}
        parts = [f"{_PHRASES[verdict]} {listed(labels)}" for verdict, labels in verdicts.items() if labels]
        return f"{start}On {title}, {pairs[0].candidate} is {'; '.join(parts)}."
    if len(by_candidate) == 1:
        counts = Counter(pair.verdict for pair in pairs)
        parts = [f"{verdict} in {counts[verdict]}" for verdict in _PHRASES if counts[verdict]]  # type: ignore[index]
        scope = f"{len(pairs)} comparisons over {len(report.settings)} settings"
        return f"{start}On {title}, {next(iter(by_candidate))} is {listed(parts)} of its {scope}."
    winners = [name for name, own in by_candidate.items() if all(pair.verdict == "better" for pair in own)]
    who = (
        f"{listed(winners)} {'is' if len(winners) == 1 else 'are'}"
        if winners
        else f"none of the {len(by_candidate)} candidates is"
    )
    where = " in every setting" * (len(report.settings) > 1)
    return f"{start}On {title}, {who} shown to be better than every baseline{where}."


def setting_tables(report: Report, narrow: bool = False) -> dict[str, list[Table]]:
    standings, comparisons = by_setting(report.leaderboard), by_setting(report.comparisons)
    return {
        setting.name: [
            _leaderboard(setting, standings[setting.name], METRICS[report.metric]),
            *([differences("", pairs, narrow=narrow)] if (pairs := comparisons[setting.name]) else []),
        ]
        for setting in report.settings
    }


def _score(standing: Standing, metric: Metric) -> str:
    return metric.show(standing.mean) + ("" if standing.std is None else f" ± {metric.show(standing.std)}")


def _count(standing: Standing) -> str:
    lost = [f"{count} {word}" for count, word in ((standing.failed, "failed"), (standing.missing, "missing")) if count]
    return f"{standing.n} ({', '.join(lost)})" if lost else str(standing.n)


def _leaderboard(setting: SettingRecord, standings: list[Standing], metric: Metric) -> Table:
    swept = {each.label for each in setting.operators if each.sweep and setting.sizes.get("validation")}
    chosen = {each.label for each in standings if each.entry and each.n and each.label in swept}
    rows = [
        [
            each.label + " *" * (each.label in chosen),
            each.role,
            _score(each, metric),
            _count(each),
            "–" if each.cost is None else f"{each.cost:.1f}×",
        ]
        for each in standings
    ]
    notes = ["* the variant chosen on validation data"] if chosen else []
    unstated = [
        f"{each.label}: {', '.join(hidden)}"
        for each in setting.operators
        if not each.sweep or each.label in chosen
        if (
            hidden := [
                f"{key}={value}"
                for key, value in each.params.items()
                if key in ("k", "threshold", "condition") and value is not None and f"{key}=" not in each.label
            ]
        )
    ]
    headers = ["operator", "role", metric.heading, "trials" if setting.folds else "seeds", "cost"]
    return Table(setting.name, headers, rows, "llrrr", 0 if standings[0].n else None, notes + unstated)


def _interval(pair: Comparison) -> str:
    metric = METRICS[pair.metric]
    bounds = f" [{metric.show(pair.interval[0], '+')}, {metric.show(pair.interval[1], '+')}]" if pair.interval else ""
    return metric.show(pair.difference, "+") + bounds


def _verdict(pair: Comparison) -> str:
    if pair.verdict != "inconclusive" or pair.interval is None:
        return pair.verdict
    return f"inconclusive ({pair.seeds_needed or '>1k'})"


def differences(title: str, pairs: Sequence[Comparison], versions: bool = False, narrow: bool = True) -> Table:
    """With `versions`, each pair is one operator in two reports. A narrow table leaves out the effect size."""
    rows = []
    for index, pair in enumerate(pairs):
        p = "–" if pair.p_adjusted is None else "<.001" if pair.p_adjusted < 0.001 else f"{pair.p_adjusted:.3f}"
        repeated = index and pairs[index - 1].candidate == pair.candidate
        labels = [pair.candidate] if versions else ["" if repeated else pair.candidate, pair.baseline]
        effect = [] if narrow else ["–" if pair.effect_size is None else f"{pair.effect_size:+z.1f}"]
        rows.append([*labels, _interval(pair), *effect, p, _verdict(pair)])
    headers = ["operator", "new − old [95%]"] if versions else ["candidate", "against", "difference [95%]"]
    notes = list(dict.fromkeys(f"No test: {pair.note}." for pair in pairs if pair.note))
    headers += ["p"] if narrow else ["effect d", "p"]
    return Table(
        title, [*headers, "verdict"], rows, ("l" if versions else "ll").ljust(len(headers), "r") + "l", notes=notes
    )


def overview(report: Report) -> list[Table]:
    """For each candidate, a line for each setting: how it stands against the strongest baseline there."""
    metric, names = METRICS[report.metric], entry_names(report)
    pairs = {(pair.setting, pair.candidate, pair.baseline): pair for pair in report.comparisons}
    heading, short = _short_names([setting.name for setting in report.settings])
    rows = defaultdict(list)
    for setting, standings in by_setting(each for each in report.leaderboard if each.entry).items():
        rival = next((each.label for each in standings if each.role == "baseline"), "")
        for each in (each for each in standings if each.role == "candidate"):
            pair = pairs.get((setting, each.label, rival))
            outcome = [rival, _interval(pair), pair.verdict] if pair else ["–"] * 3
            rows[names[setting, each.label]].append([short[setting], _score(each, metric), *outcome])
    headers = [heading, metric.heading, "against", "difference [95%]", "verdict"]
    return [Table(f"{name} against the strongest baseline", headers, own, "lrlrl") for name, own in rows.items()]


def _short_names(names: list[str]) -> tuple[str, dict[str, str]]:
    """Move what all the names share into a heading: `mnist lenet5 a=1 b=2` becomes `1 2` under `a b`."""
    words = [name.split(" ") for name in names]
    if len({len(each) for each in words}) > 1:
        return "setting", dict(zip(names, names, strict=True))
    heading, kept = list[str](), []
    for column in (column for column in zip(*words, strict=True) if len(set(column)) > 1):
        keys = {word.partition("=")[0] for word in column}
        heading += keys if len(keys) == 1 else []
        kept.append([word.partition("=")[2] if len(keys) == 1 else word for word in column])
    padded = [[word.ljust(max(map(len, set(column)))) for word in column] for column in kept]
    return " ".join(heading) or "setting", {
        name: " ".join(row).rstrip() for name, *row in zip(names, *padded, strict=True)
    }


def ranks(report: Report) -> list[Table]:
    if not report.ranks:
        return []
    rows = []
    for rank in report.ranks:
        records = [(name, "-".join(map(str, record))) for name, record in rank.against.items()] or [("", "")]
        rows += [[rank.label, f"{rank.mean_rank:.2f}", *records[0]], *(["", "", *record] for record in records[1:])]
    title = f"Over {counted(report.ranks[0].settings, 'setting')}"
    return [Table(title, ["operator", "mean rank", "against", "wins-ties-losses"], rows, "lrlr", 0)]


def faults(report: Report) -> list[str]:
    causes = Counter((trial.label, trial.status, trial.error) for trial in report.trials if trial.status != "ok")
    lines = [
        f"{label}: {counted(count, 'trial')} {status}: {cause}" for (label, status, cause), count in causes.items()
    ]
    rest = len(lines) - _MOST_FAULTS
    return lines[:_MOST_FAULTS] + [f"… and {counted(rest, 'more cause')}, in report.json"] * (rest > 0)


def method(pairs: Sequence[Comparison], metric: MetricName, margin: float) -> list[str]:
    tested, shown = [pair for pair in pairs if pair.interval], METRICS[metric]
    if not tested:
        return []
    kinds = {"paired": "paired t", "welch": "Welch's t", "nadeau-bengio": "Nadeau–Bengio corrected t"}
    tests = listed(sorted({kinds[pair.test] for pair in tested}))
    text = (
        f"p is from the {tests} test, Holm-adjusted over {counted(len(tested), 'comparison')}."
        f" Equivalent means within ±{margin * shown.scale:g}{' points' * shown.fraction}."
    )
    if any(pair.verdict == "inconclusive" for pair in tested):
        text += " In brackets: about how many seeds would decide."
    return [text + " Lower is better." * (not shown.fraction)]


def footnotes(report: Report) -> list[str]:
    costed = any(each.cost is not None for each in report.leaderboard)
    cost = ["Cost is the operator's time alone, as a ratio to torch's max pooling."] * costed
    explained = " ".join(method(report.comparisons, report.metric, report.margin) + cost)
    return [*(f"Note: {note}." for note in report.notes), *([explained] if explained else [])]


def plan_summary(report: Report) -> list[Block]:
    """What a run would train. `report` holds what is already stored."""
    stored = Counter(trial.setting for trial in report.trials if trial.status == "ok")
    planned = {each.name: len(each.operators) * len(report.seeds) * (each.folds or 1) for each in report.settings}
    rows = [
        [
            each.name,
            ", ".join(each.sites),
            "/".join(map(str, each.sizes.values())),
            str(planned[each.name]),
            str(stored[each.name]),
        ]
        for each in report.settings
    ]
    operators = report.settings[0].operators
    roles = [
        f"{role.capitalize()}s: {', '.join(labels)}"
        for role in ("candidate", "baseline")
        if (labels := [each.label for each in operators if each.role == role])
    ]
    total = sum(planned.values())
    return [
        Table(report.name, ["setting", "sites", "train/val/test", "trials", "stored"], rows, "llrrr", notes=roles),
        *faults(report),
        *footnotes(report.model_copy(update={"comparisons": []})),
        f"{counted(total, 'trial')} over {counted(len(report.seeds), 'seed')}; {total - stored.total():,} to train.",
    ]
