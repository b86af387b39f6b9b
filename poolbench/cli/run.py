import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from poolbench.cli.outcomes import INTERRUPTED, fail_unless

if TYPE_CHECKING:
    from poolbench.results.report import Report


def run(
    recipe: Annotated[Path, Argument(help="A YAML file, or the name of a shipped recipe.")],
    out: Annotated[Path | None, Option(help="Where the report goes.", show_default="results/NAME")] = None,
    store: Annotated[Path, Option(help="Where finished trials are kept.")] = Path(".poolbench"),
    overrides: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change the recipe, as in training.epochs=3.")
    ] = None,
    device: Annotated[str, Option(help="auto, cpu, cuda, or GPUs such as cuda:0,cuda:1.")] = "auto",
    workers: Annotated[int | None, Option(help="Worker processes.", show_default="one for each core or GPU")] = None,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Train on this Dask cluster.")] = None,
    fail_fast: Annotated[bool, Option("--fail-fast", help="Stop at the first failed trial.")] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Show the plan and its cost, and keep nothing.")] = False,
    plain: Annotated[bool, Option("--plain", help="Train each trial alone, with ordinary PyTorch.")] = False,
) -> None:
    """Train what a recipe asks for, and rank the operators."""
    from poolbench.recipe.document import parse_override, read

    document = read(recipe, dict(map(parse_override, overrides or [])))

    from poolbench.render.progress import Progress
    from poolbench.study.options import Interrupted, Options
    from poolbench.study.run import default_out, run_document

    for number in (signal.SIGINT, signal.SIGTERM):  # a shell starts background jobs with SIGINT ignored
        signal.signal(number, signal.default_int_handler)
    out, progress = out or default_out(document), Progress()

    def show(report: "Report") -> None:
        from poolbench.render import names, summary, terminal

        report = names.displayed(report)
        terminal.show(summary.plan_summary(report) if dry_run else summary.summary(report, brief=True))

    options = Options(device, workers, scheduler, fail_fast, dry_run, plain)
    try:
        report, written = run_document(document, out, store, options, progress, show)
    except Interrupted:
        raise typer.Exit(INTERRUPTED) from None
    if written:
        progress.say(f"Wrote {written / 'report.json'} and {written / 'report.html'}")
    fail_unless(not report.faulty)
