"""`poolbench.run`."""

import re
from collections.abc import Callable, Mapping
from contextlib import closing
from importlib import import_module
from pathlib import Path
from typing import Any

from poolbench.recipe.document import Document, read
from poolbench.render.names import display_names, unused_names
from poolbench.render.progress import Progress
from poolbench.results.report import Report
from poolbench.results.store import Store
from poolbench.results.studies import StudyStore
from poolbench.study.options import Interrupted, Options, as_path
from poolbench.study.output import check_out, write_report
from poolbench.workers.forking import ForkServer
from poolbench.workers.process import Worker

DEFAULT_STORE = Path(".poolbench")


def run(
    recipe: str | Path | Mapping[str, Any],
    *,
    out: str | Path | None = None,
    store: str | Path = DEFAULT_STORE,
    overrides: Mapping[str, Any] | None = None,
    device: str = "auto",
    workers: int | None = None,
    scheduler: str | None = None,
    fail_fast: bool = False,
    plain: bool = False,
    quiet: bool = False,
) -> Report:
    """Run a recipe (a file, the name of a shipped one, or a mapping) and return its report.

    With `out`, also write `report.json` and `report.html` there. `overrides` maps dotted keys to values, as
    `--set` does. Unusable input raises `InputError`; a trial that fails is in the report, whose `ok` is then false,
    and is announced even if `quiet`. A mapping may hold classes, instances and arrays in place of names.
    With `plain`, each trial is trained alone by ordinary PyTorch.
    """
    document, options = read(recipe, overrides), Options(str(device), workers, scheduler, fail_fast, plain=plain)
    folder = as_path(out, "out") if out else None
    report, _ = run_document(document, folder, as_path(store, "store"), options, Progress(quiet))
    if not report.ok:
        from poolbench.render.summary import faults

        for fault in faults(report):
            Progress().say(fault)
    return report


def default_out(document: Document) -> Path:
    return Path("results", re.sub(r"[^\w.-]+", "-", str(document.values["name"]))[:100].strip(".-") or "study")


def run_document(
    document: Document,
    out: Path | None,
    folder: Path,
    options: Options,
    progress: Progress,
    show: Callable[[Report], None] = lambda report: None,
) -> tuple[Report, Path | None]:
    """The report, and the folder that it was written to. `folder` is the store's. `show` need not wait for the page."""
    if out := None if options.dry_run or not out else out.expanduser():
        check_out(out)
    name, variation = str(document.values["name"]), document.overrides if document.file else document.values
    with closing(StudyStore(folder, progress.say, name, document.file, variation)) as store:
        report = _run_with_worker(document, out, store, options, progress)
        for problem in unused_names([report], display_names(report)):
            progress.say(f"{document.where(('display_names',))}: display_names: {problem}")
        try:
            show(report)
        finally:  # a closed pipe must not cost the report
            written = out and write_report(report, out, store, progress.say)
        if not options.dry_run:  # a failed trial may go on from its checkpoint
            store.record(finished=not report.partial and all(trial.status != "failed" for trial in report.trials))
    return report, written


def _run_with_worker(
    document: Document, out: Path | None, store: Store, options: Options, progress: Progress
) -> Report:
    forks = ForkServer()
    first = Worker(forks)  # it imports torch while this process does
    try:
        from poolbench.study.stages import run_study

        report = run_study(document, store, options, progress, first, _load_drawing if out else lambda: None)
    except Interrupted as stop:
        if out:
            written = write_report(stop.report, out, store, progress.say)
            progress.say(f"Stopped. A partial report is in {written}; the same command goes on from here.")
        raise
    finally:
        first.stop()
        forks.close()
    return report


def _load_drawing() -> None:
    """Import what draws the page, while this process only waits for training."""
    for module in ("poolbench.render.html", "matplotlib.backends.backend_svg"):
        import_module(module)
