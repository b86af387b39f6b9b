"""A report's tables as CSV, with figures unrounded and shares as fractions."""

import csv
import io
from typing import Any, Literal

from poolbench.render.blocks import printable
from poolbench.results.report import Comparison, Report

Sheet = Literal["leaderboard", "comparisons", "trials"]


def spreadsheet(report: Report, sheet: Sheet) -> str:
    rows: list[dict[str, Any]]
    if sheet == "leaderboard":
        rows = [dict(each) | {"metric": report.metric} for each in report.leaderboard]
    elif sheet == "comparisons":
        rows = list(map(_comparison, report.comparisons))
    else:
        fields = ("setting", "label", "operator", "seed", "fold", "status", "error", "tested_epoch")
        rows = [{name: getattr(trial, name) for name in fields} | trial.metrics for trial in report.trials]
    return csv_of(rows)


def csv_of(rows: list[dict[str, Any]]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, dict.fromkeys(name for row in rows for name in row), lineterminator="\n")
    writer.writerow({name: _cell(name) for name in writer.fieldnames})
    writer.writerows({name: _cell(value) for name, value in row.items()} for row in rows)
    return text.getvalue()


def _comparison(pair: Comparison) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for name, value in pair:
        row |= dict(zip(("low", "high"), value or (None, None), strict=True)) if name == "interval" else {name: value}
    return row


def _cell(value: Any) -> Any:
    """An apostrophe stops a spreadsheet from running text as a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
