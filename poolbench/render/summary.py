"""What a report says, as sentences and tables."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

from poolbench.analysis.entries import entry_names
from poolbench.render.answer import answer
from poolbench.render.blocks import Aside, Block, Headline, Table, counted, listed
from poolbench.render.data import data_of, data_tables
from poolbench.render.estimate import estimate_table
from poolbench.render.pools import pool_tables
from poolbench.results.metrics import METRICS, Metric, MetricName
from poolbench.results.report import Comparison, Report, SettingRecord, Standing, StopReason, TrialRecord

Row = TypeVar("Row", Standing, Comparison, TrialRecord)

MOST_IN_FULL = 8
"""With more settings than this, the terminal shows a line for each."""
TESTS = {"paired": "paired t", "welch": "Welch's t", "nadeau-bengio": "Nadeau–Bengio corrected t"}
_MOST_FAULTS = 10
_DIFFERENCE = "difference [interval]"
_ENDINGS: dict[StopReason, str] = {
    "decided": "every comparison is decided",
    "answered": "the question is answered",
    "test-data": "what is left open needs more test data",
    "no-verdict": "more seeds cannot help operators that failed or learned nothing",
    "max_seeds": "stopping.max_seeds was reached. With a higher limit, the study goes on from the store",
    "minutes": "stopping.minutes was reached. With a higher limit, the study goes on from the store",
    "unfinished": "the run was cut short. The same command goes on from the store",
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
    blocks += [*ranks(report), *faults(report)]
    if brief:
        return [Headline(answer(report)), *_method_line(report), *blocks, *_remarks(report), *_legend(report)]
    return [Headline(answer(report)), *blocks, *footnotes(report)]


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
    tuned = any(each.learning_rate for each in setting.operators)
    rows = [
        [
            each.label + " *" * (each.label in chosen),
            each.role,
            *([f"{each.learning_rate:g}"] if tuned else []),
            _score(each, metric),
            _count(each),
            "–" if each.cost is None else f"{each.cost:.1f}×",
        ]
        for each in standings
    ]
    notes = ["* the variant chosen on validation data"] if chosen else []
    if setting.folds and (tuned or swept):
        notes.append("Each fold chose for itself; parameters and rates are the commonest")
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
    headers = ["operator", "role", *["rate"] * tuned, metric.heading, "trials" if setting.folds else "seeds", "cost"]
    leader = 0 if standings[0].n and standings[0].learned else None
    return Table(setting.name, headers, rows, "ll".ljust(len(headers), "r"), leader, notes + unstated)


def _interval(pair: Comparison) -> str:
    """A bound that rounds to zero keeps its sign, on which the verdict depends."""
    metric = METRICS[pair.metric]
    bounds = [f"{bound * metric.scale:+.{metric.digits}f}" for bound in pair.interval or ()]
    return metric.show(pair.difference, "+") + (f" [{', '.join(bounds)}]" if bounds else "")


def _verdict(pair: Comparison) -> str:
    if pair.needs_test_data:
        return f"{pair.verdict} †"
    return f"{pair.verdict} ({pair.seeds_needed})" if pair.seeds_needed else pair.verdict


def differences(title: str, pairs: Sequence[Comparison], versions: bool = False, narrow: bool = True) -> Table:
    """With `versions`, each pair is one operator in two reports. A narrow table leaves out the effect size."""
    rows, seeds_differ = [], len({pair.seeds for pair in pairs}) > 1
    for index, pair in enumerate(pairs):
        p = "–" if pair.p_adjusted is None else "<.001" if pair.p_adjusted < 0.001 else f"{pair.p_adjusted:.3f}"
        repeated = index and pairs[index - 1].candidate == pair.candidate
        labels = [pair.candidate] if versions else ["" if repeated else pair.candidate, pair.baseline]
        effect = [] if narrow else ["–" if pair.effect_size is None else f"{pair.effect_size:+z.1f}"]
        rows.append([*labels, _interval(pair), *[str(pair.seeds)] * seeds_differ, *effect, p, _verdict(pair)])
    headers = ["operator", "new − old [interval]"] if versions else ["candidate", "against", _DIFFERENCE]
    notes = list(dict.fromkeys(f"No test: {pair.note}." for pair in pairs if pair.note))
    headers += ["seeds"] * seeds_differ + (["p"] if narrow else ["effect d", "p"])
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
    headers = [heading, metric.heading, "against", _DIFFERENCE, "verdict"]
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
    causes = Counter((trial.label, trial.status, trial.error) for trial in report.faulty)
    lines = [
        f"{label}: {counted(count, 'trial')} {status}: {cause}" for (label, status, cause), count in causes.items()
    ]
    rest = len(lines) - _MOST_FAULTS
    return lines[:_MOST_FAULTS] + [f"… and {counted(rest, 'more cause')}, in report.json"] * (rest > 0)


def method(pairs: Sequence[Comparison], metric: MetricName, margin: float, also: Sequence[str] = ()) -> list[str]:
    """`also` names what the intervals allow for, beside the size of the family."""
    tested, shown = [pair for pair in pairs if pair.interval], METRICS[metric]
    if not tested:
        return []
    tests = listed(sorted({TESTS[pair.test] for pair in tested}))
    text = (
        f"p and the 95% intervals are from the {tests} test, adjusted for"
        f" {listed([counted(len(tested), 'comparison'), *also])}."
        f" Equivalent means within ±{shown.show_margin(margin)}."
    )
    return [" ".join([text, *_brackets(tested)]) + " Lower is better." * (not shown.fraction)]


def _brackets(pairs: Sequence[Comparison]) -> Iterator[str]:
    if any(pair.needs_test_data for pair in pairs):
        yield "† Deciding needs more test data."
    if any(pair.seeds_needed for pair in pairs):
        yield "A number in brackets: about how many seeds would decide."


def allowances(report: Report) -> list[str]:
    """What the intervals allow for, beside the size of the family."""
    sampled = any(trial.sampling for trial in report.trials) and report.metric not in ("parameters", "seconds")
    return ["repeated looks"] * bool(report.stopped) + ["the sampling of test images"] * sampled


def footnotes(report: Report) -> list[str]:
    explained = " ".join(
        [*method(report.comparisons, report.metric, report.margin, allowances(report)), *_cost(report)]
    )
    return [*_remarks(report), *([explained] if explained else [])]


def _method_line(report: Report) -> list[Aside]:
    """Short enough for 80 columns. The page and the other formats give the method in full."""
    if not (tested := [pair for pair in report.comparisons if pair.interval]):
        return []
    test = {"paired": "Paired t", "welch": "Welch's t", "nadeau-bengio": "Corrected t"}[tested[0].test]
    margin = METRICS[report.metric].show_margin(report.margin)
    return [Aside(f"{test} at 5%, adjusted for {counted(len(tested), 'comparison')}; equivalent is ±{margin}.")]


def _legend(report: Report) -> list[Aside]:
    lower = ["Lower is better."] * (not METRICS[report.metric].fraction)
    return list(map(Aside, [*lower, *_brackets(report.comparisons), *_cost(report)]))


def _cost(report: Report) -> Iterator[str]:
    operators = [each for setting in report.settings for each in setting.operators]
    if any(each.cost is not None for each in operators):
        yield "Cost is the operator's time alone, as a ratio to torch's max pooling."
    if any(each.cost is None and each.multiply_adds is not None for each in operators):
        yield "A cost that was not steady is left out; the next run times it again."


def _remarks(report: Report) -> list[str]:
    stated = {pair.note for pair in report.comparisons}
    return [*(f"Note: {note}." for note in report.notes if note not in stated), *_ending(report)]


def _ending(report: Report) -> list[str]:
    if not report.stopped:
        return []
    tuning = f", and {len(report.tuning):,} more to tune" if report.tuning else ""
    return [f"Stopped after {counted(len(report.trials), 'trial')}{tuning}: {_ENDINGS[report.stopped]}."]


def plan_summary(report: Report) -> list[Block]:
    """What a run would train. `report` holds what is already stored."""
    stored = Counter(trial.setting for trial in report.trials if trial.status == "ok")
    planned = {
        each.name: sum(operator.seeds or len(report.seeds) for operator in each.operators) * (each.folds or 1)
        for each in report.settings
    }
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
    total, further = sum(planned.values()), []
    if report.stopped == "unfinished":
        per_seed = sum(len(each.operators) * (each.folds or 1) for each in report.settings)
        most = counted(per_seed * report.recipe["stopping"]["max_seeds"], "trial")
        further = [f"With seeds: auto, further rounds follow while comparisons are open, up to {most} in all."]
    return [
        *data_tables(data_of(report)),
        Table(report.name, ["setting", "sites", "train/val/test", "trials", "stored"], rows, "llrrr", notes=roles),
        *pool_tables(report),
        *([estimate_table(report.estimate)] if report.estimate else []),
        *faults(report),
        *footnotes(report.model_copy(update={"comparisons": [], "stopped": None})),
        *further,
        f"{counted(total, 'trial')} over {counted(len(report.seeds), 'seed')}; {total - stored.total():,} to train.",
    ]
