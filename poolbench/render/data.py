"""Shows what was read: the classes in each part, the groups, the images' size and their pixels' range."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from poolbench.render.blocks import Table, counted
from poolbench.results.data_summary import DataSummary
from poolbench.results.report import Report


class SettingData(NamedTuple):
    setting: str
    dataset: str
    classes: Sequence[str]
    summary: DataSummary
    input_size: int | None


def data_tables(settings: Iterable[SettingData], most_classes: int | None = None) -> list[Table]:
    """Settings that differ in nothing that is shown share a table."""
    distinct = list({repr(each[1:]): each for each in reversed(list(settings))}.values())[::-1]
    return [_table(each.setting if distinct[1:] else each.dataset, *each[2:], most_classes) for each in distinct]


def data_of(report: Report) -> list[SettingData]:
    return [
        SettingData(
            each.name,
            each.config["dataset"]["name"],
            each.classes,
            each.data_summary,
            each.config["architecture"].get("input_size"),
        )
        for each in report.settings
        if each.data_summary
    ]


def _table(title: str, classes: Sequence[str], summary: DataSummary, input_size: int | None, most: int | None) -> Table:
    """With more than `most` classes, the last of them share a row."""
    parts = {part: counts for part, counts in summary.counts.items() if any(counts)}
    shown = len(classes) if most is None or len(classes) <= most else most - 1

    def row(name: str, counts: Sequence[int]) -> list[str]:
        return [name, *(f"{count:,}" for count in counts)]

    rows = [row(name, [counts[index] for counts in parts.values()]) for index, name in enumerate(classes[:shown])]
    if rest := len(classes) - shown:
        rows.append(row(f"{rest:,} more classes", [sum(counts[shown:]) for counts in parts.values()]))
    rows.append(row("all images", [sum(counts) for counts in parts.values()]))
    if summary.groups:
        rows.append(row("groups", [summary.groups.counts[part] for part in parts]))
    facts = [_size(summary, input_size), _pixels(summary)]
    facts.append(f"grouped by {summary.groups.source}" if summary.groups else "no groups")
    return Table(title, ["class", *parts], rows, "l" + "r" * len(parts), notes=["; ".join(facts) + "."])


def _size(summary: DataSummary, input_size: int | None) -> str:
    height, width, channels = summary.shape
    fitted = f", brought to {input_size}×{input_size}" if input_size and {height, width} != {input_size} else ""
    return f"{height}×{width} with {counted(channels, 'channel')}{fitted}"


def _pixels(summary: DataSummary) -> str:
    found, ends = ("{:g}…{:g}".format(*pair) for pair in (summary.extremes, summary.pixel_range))
    return f"pixels {found}{'' if found == ends else f' of {ends}'}, kept in {'float32' if summary.deep else '8 bits'}"
