"""Writes stored reports in another format."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from poolbench.analysis.leaderboard import analyse
from poolbench.errors import InputError
from poolbench.files import replacing, write_text, writing
from poolbench.render.latex import latex, paper_latex
from poolbench.render.markdown import markdown
from poolbench.render.methods import Cited, methods
from poolbench.render.names import Names, displayed, unused_names
from poolbench.render.paper_table import PaperTable
from poolbench.render.references import bibtex
from poolbench.render.spreadsheet import Sheet, csv_of, spreadsheet
from poolbench.render.summary import summary
from poolbench.results.metrics import MetricName
from poolbench.results.report import Report, load_report

Format = Literal["html", "markdown", "latex", "csv", "bibtex"]


def source(path: Path, output: Path | None, metric: MetricName | None, margin: float | None) -> Report:
    if output and output.resolve() in (path.resolve(), (path / "report.json").resolve()):
        raise InputError(f"--output {output} would overwrite the report itself: choose another file")
    return analyse(load_report(path), metric, margin)


def parse_names(given: Sequence[str], reports: Sequence[Report]) -> Names:
    """The last `=` divides each, since a label may hold one."""
    names = {}
    for text in given:
        name, _, shown = text.rpartition("=")
        if not (name.strip() and shown.strip()):
            raise InputError(f"--name {text}: write NAME=TEXT, as in npz=CIFAR-10")
        names[name.strip()] = shown.strip()
    if problems := unused_names(reports, names):
        raise InputError(*(f"--name: {problem}" for problem in problems))
    return names


def render(reports: Sequence[Report], format: Format, table: Sheet | Literal["paper"], names: Names) -> str:
    if format == "bibtex":
        return bibtex(reports)
    if table == "paper":
        return _paper([displayed(report, names) for report in reports], format)
    if len(reports) > 1:
        raise InputError(f"{len(reports)} reports make one table only with --table paper: add that, or give one report")
    if format == "csv":  # for programs, so it keeps the recipe's own names
        return spreadsheet(reports[0], table)
    report = displayed(reports[0], names)
    if format == "html":
        from poolbench.render.html import html_page  # matplotlib is slow to import

        return html_page(report)
    return latex(report) if format == "latex" else markdown(report.name, summary(report))


def _paper(reports: Sequence[Report], format: Format) -> str:
    if format == "html":
        raise InputError("--table paper is for latex, markdown or csv: choose one with --format")
    if format == "latex":
        return paper_latex(reports)
    if format == "csv":
        return csv_of(PaperTable(reports).records())
    paragraphs = [
        "".join(f" [{', '.join(part.keys)}]" if isinstance(part, Cited) else part for part in parts)
        for parts in methods(reports)
    ]
    return markdown(", ".join(report.name for report in reports), [PaperTable(reports).table(), *paragraphs])


def write_output(text: str, output: Path | None) -> None:
    if output and (output.is_file() or not output.exists()) and not output.is_symlink():
        write_text(output, text)
    elif output:  # a link, a pipe or a device is written through, never replaced
        with writing(output):
            output.write_text(text, encoding="utf-8")
    else:
        print(text, end="")


def export_figures(reports: Sequence[Report], names: Names, folder: Path, kind: Literal["svg", "pdf"]) -> None:
    from poolbench.render.html import figures_by_setting

    by_setting = (each for report in reports for each in figures_by_setting(displayed(report, names)))
    for number, (name, figures) in enumerate(by_setting, 1):
        stem = re.sub(r"[^A-Za-z0-9]+", "-", name)[:120].strip("-")
        for drawing in figures.draw(kind):
            with replacing(folder / f"{number}-{stem}-{drawing.name}.{kind}") as file:
                file.write(drawing.content)
