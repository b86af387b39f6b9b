from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from poolbench.cli.scoring import Margin, Metric


def report(
    reports: Annotated[list[Path], Argument(help="A report.json, or its folder. Several make one paper table.")],
    format: Annotated[
        Literal["html", "markdown", "latex", "csv", "bibtex"], Option(help="What to write.")
    ] = "markdown",
    output: Annotated[Path | None, Option(help="The file to write.", show_default="standard output")] = None,
    table: Annotated[
        Literal["leaderboard", "comparisons", "trials", "paper"],
        Option(help="paper is operators × settings, with a paragraph of methods. The others are for csv."),
    ] = "leaderboard",
    name: Annotated[list[str] | None, Option(metavar="NAME=TEXT", help="A display name, as in npz=CIFAR-10.")] = None,
    figures: Annotated[Path | None, Option(metavar="DIR", help="Also write every figure here.")] = None,
    figure_format: Annotated[Literal["svg", "pdf"], Option(help="For --figures.")] = "svg",
    margin: Margin = None,
    metric: Metric = None,
) -> None:
    """Write a report as a page, as tables for a paper, or as figures."""
    from poolbench.render import export

    analysed = [export.source(report, output, metric, margin) for report in reports]
    names = export.parse_names(name or [], analysed)
    text = export.render(analysed, format, table, names)
    if figures:
        export.export_figures(analysed, names, figures, figure_format)
    export.write_output(text, output)
