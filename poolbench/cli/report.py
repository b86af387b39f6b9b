from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from poolbench.cli.scoring import Margin, Metric


def report(
    report: Annotated[Path, Argument(help="A report.json, or its folder.")],
    format: Annotated[Literal["html", "markdown", "latex", "csv"], Option(help="What to write.")] = "markdown",
    output: Annotated[Path | None, Option(help="The file to write.", show_default="standard output")] = None,
    table: Annotated[Literal["leaderboard", "comparisons", "trials"], Option(help="For csv.")] = "leaderboard",
    figures: Annotated[Path | None, Option(metavar="DIR", help="Also write every figure here.")] = None,
    figure_format: Annotated[Literal["svg", "pdf"], Option(help="For --figures.")] = "svg",
    margin: Margin = None,
    metric: Metric = None,
) -> None:
    """Write a report as a page, as tables for a paper, or as figures."""
    from poolbench.render.export import export, export_figures, source

    analysed = source(report, output, metric, margin)
    if figures:
        export_figures(analysed, figures, figure_format)
    export(analysed, format, table, output)
