from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from poolbench.cli.outcomes import fail_unless
from poolbench.cli.scoring import Margin, Metric


def compare(
    report: Annotated[Path, Argument(help="A report.json, or its folder.")],
    newer_report: Annotated[Path | None, Argument(help="With this, fail if it has regressed from REPORT.")] = None,
    require: Annotated[Literal["better", "not-worse"] | None, Option(help="Fail unless this is shown.")] = None,
    margin: Margin = None,
    metric: Metric = None,
    format: Annotated[Literal["table", "markdown", "json", "junit"], Option(help="What to print.")] = "table",
) -> None:
    """Judge candidates against baselines, or a newer report against an older one."""
    from poolbench.analysis import gates
    from poolbench.analysis.leaderboard import analyse
    from poolbench.render import ruling, summary
    from poolbench.results.report import load_report

    if newer_report:
        found = gates.against_older(load_report(report), load_report(newer_report), require, metric, margin)
        found.answer = ruling.answer_for_versions(found)
        headline, *blocks = ruling.changes(found)
    else:
        analysed = analyse(load_report(report), metric, margin)
        headline, *blocks = summary.summary(analysed, brief=True)
        found = gates.against_baselines(analysed, require)
        found.answer = str(headline)
    if format == "json":
        print(found.model_dump_json(indent=2))
    elif format == "junit":
        print(ruling.junit(found), end="")
    elif format == "markdown":
        from poolbench.render.markdown import markdown

        print(markdown(found.name, [headline, *ruling.outcome(found)[::-1], *blocks]), end="")
    else:
        from poolbench.render.terminal import show

        show([headline, *blocks, *ruling.outcome(found)])
    fail_unless(found.passed)
