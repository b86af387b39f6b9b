"""A report's tables as CSV, with figures unrounded and shares as fractions."""

import csv
import io
from typing import Any, Literal

from poolbench.render.blocks import printable
from poolbench.results.report import Comparison, Report

Sheet = Literal["leaderboard", "comparisons", "trials"]


def spreadsheet(report: Report, sheet: Sheet) -> str:
    return csv_of(sheet_rows(report, sheet))


def sheet_rows(report: Report, sheet: Sheet) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]]
    if sheet == "leaderboard":
        rows = [dict(each) | {"metric": report.metric} for each in report.leaderboard]
    elif sheet == "comparisons":
        rows = list(map(_comparison, report.comparisons))
    else:
        fields = ("setting", "label", "operator", "seed", "fold", "status", "error", "tested_epoch")
        rows = [{name: getattr(trial, name) for name in fields} | trial.metrics for trial in report.trials]
    return rows


def csv_of(rows: list[dict[str, Any]]) -> str:
    headers = list(dict.fromkeys(name for row in rows for name in row))
    return csv_text([headers, *([row.get(name) for name in headers] for row in rows)])


def csv_text(rows: list[list[Any]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_cell, row) for row in rows)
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
