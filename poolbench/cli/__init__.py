"""The `poolbench` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import gc
import io
import sys
from collections.abc import Callable
from typing import Annotated

import typer

from poolbench.cli import check, compare, data, listing, model, new, report, run, schema, speed, store
from poolbench.cli.outcomes import explaining

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
_COMMANDS: dict[str, Callable[..., None]] = {
    "run": run.run,
    "data": data.data,
    "compare": compare.compare,
    "report": report.report,
    "predict": model.predict,
    "export": model.export,
    "list": listing.listing,
    "check": check.check,
    "new": new.new,
    "speed": speed.speed,
    "schema": schema.schema,
}
for name, command in _COMMANDS.items():
    app.command(name)(explaining(command))
app.add_typer(store.app, name="store")


def _version(wanted: bool) -> None:
    if wanted:
        import poolbench

        print(f"poolbench {poolbench.__version__}")
        raise typer.Exit


@app.callback()
def _poolbench(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Find out whether a CNN pooling operator really beats max, avg, T-Max-Avg and Avg-TopK.

    Start with: poolbench run quickstart
    """


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors="replace")
    gc.set_threshold(200_000)  # collecting often during the imports only costs time
    try:
        app(prog_name="poolbench")
    finally:
        gc.freeze()  # collecting torch's objects on the way out takes most of a second
