"""Writes a stored report in another format."""

import re
from pathlib import Path
from typing import Literal

from poolbench.analysis.leaderboard import analyse
from poolbench.errors import InputError
from poolbench.files import replacing, write_text, writing
from poolbench.render.latex import latex
from poolbench.render.markdown import markdown
from poolbench.render.spreadsheet import Sheet, spreadsheet
from poolbench.render.summary import summary
from poolbench.results.metrics import MetricName
from poolbench.results.report import Report, load_report


def source(path: Path, output: Path | None, metric: MetricName | None, margin: float | None) -> Report:
    if output and output.resolve() in (path.resolve(), (path / "report.json").resolve()):
        raise InputError(f"--output {output} would overwrite the report itself: choose another file")
    return analyse(load_report(path), metric, margin)


def export(
    report: Report, format: Literal["html", "markdown", "latex", "csv"], sheet: Sheet, output: Path | None
) -> None:
    if format == "html":
        from poolbench.render.html import html_page  # matplotlib is slow to import

        text = html_page(report)
    elif format == "markdown":
        text = markdown(report.name, summary(report))
    else:
        text = latex(report) if format == "latex" else spreadsheet(report, sheet)
    if output and (output.is_file() or not output.exists()) and not output.is_symlink():
        write_text(output, text)
    elif output:  # a link, a pipe or a device is written through, never replaced
        with writing(output):
            output.write_text(text, encoding="utf-8")
    else:
        print(text, end="")


def export_figures(report: Report, folder: Path, kind: Literal["svg", "pdf"]) -> None:
    from poolbench.render.html import figures_by_setting

    for number, (name, figures) in enumerate(figures_by_setting(report), 1):
        stem = re.sub(r"[^A-Za-z0-9]+", "-", name)[:120].strip("-")
        for drawing in figures.draw(kind):
            with replacing(folder / f"{number}-{stem}-{drawing.name}.{kind}") as file:
                file.write(drawing.content)
