"""A report as a notebook shows it, and as DataFrames."""

from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from poolbench.errors import InputError, suggestion
from poolbench.render import summary
from poolbench.render.answer import answer
from poolbench.render.blocks import Table, counted, printable
from poolbench.render.spreadsheet import sheet_rows
from poolbench.results.report import Report

if TYPE_CHECKING:
    from pandas import DataFrame

_TABLES = ("leaderboard", "comparisons", "trials", "predictions")
_MOST_DRAWN = 2
"""Settings past these get no figures, which keeps a notebook small."""
_LONGEST_ANSWER = 300


def short_text(report: Report) -> str:
    failed = sum(trial.status != "ok" for trial in report.trials)
    sizes = f"{counted(len(report.settings), 'setting')}, {counted(len(report.trials), 'trial')}"
    sizes += (f", {failed:,} failed" if failed else "") + (", partial" if report.partial else "")
    finding = answer(report)
    finding = finding if len(finding) <= _LONGEST_ANSWER else f"{finding[:_LONGEST_ANSWER]}…"
    return printable(f"<Report {report.name[:60]!r}: {sizes}. {finding}>")


def inline_html(report: Report) -> str:
    from poolbench.render.html import figures_by_setting, template

    first, *rest = summary.summary(report, brief=True)
    drawn = [(name, figures.draw("svg")) for name, figures in islice(figures_by_setting(report), _MOST_DRAWN)]
    blocks = [(isinstance(block, Table), block) for block in rest]
    return template("inline.html").render(answer=first, blocks=blocks, drawn=drawn, several=len(report.settings) > 1)


def frame(report: Report, table: str) -> "DataFrame":
    if table not in _TABLES:
        raise InputError(f"no table {table!r}: {suggestion(str(table), _TABLES)}")
    try:
        import pandas
    except ImportError as error:
        raise InputError("DataFrames need pandas: pip install 'poolbench[notebook]'") from error
    if table != "predictions":
        return pandas.DataFrame(sheet_rows(report, table))  # type: ignore[arg-type]
    if not (predictions := report.predictions()):
        raise InputError("the report has no predictions: no trial finished, or it is from a release that kept none")
    trials, own = [report.trials[place] for place in predictions], list(predictions.values())
    counts = [len(each.image) for each in own]
    columns: dict[str, Any] = {
        name: pandas.Series([getattr(trial, name) for trial in trials], dtype=dtype).repeat(counts).array
        for name, dtype in (("setting", "category"), ("label", "category"), ("seed", "int64"), ("fold", "Int64"))
    }
    columns["image"] = np.concatenate([each.image for each in own])
    names = list(dict.fromkeys(name for setting in report.settings for name in setting.classes))
    code = {name: place for place, name in enumerate(names)}
    codes = {each.name: np.array([code[name] for name in each.classes], np.int32) for each in report.settings}
    for column, field in (("class", "label"), ("predicted", "predicted")):
        places = [codes[trial.setting][getattr(each, field)] for trial, each in zip(trials, own, strict=True)]
        columns[column] = pandas.Categorical.from_codes(np.concatenate(places), pandas.Index(names))
    columns["correct"] = columns["class"] == columns["predicted"]
    columns["confidence"] = np.concatenate([each.confidence for each in own], dtype=np.float32)
    return pandas.DataFrame(columns)
