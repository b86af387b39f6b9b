"""`poolbench.run`."""

import re
from collections.abc import Mapping
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from poolbench.errors import InputError
from poolbench.files import digest, write_text
from poolbench.recipe.document import Document, read
from poolbench.render.progress import Progress
from poolbench.results.report import Report
from poolbench.results.store import Store
from poolbench.study.options import Interrupted, Options
from poolbench.workers.process import Worker

DEFAULT_STORE = Path(".poolbench")


class _Page(BaseModel):
    report: str
    html: str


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
    quiet: bool = False,
) -> Report:
    """Run a recipe (a file, the name of a shipped one, or a mapping) and return its report.

    With `out`, also write `report.json` and `report.html` there. `overrides` maps dotted keys to values, as
    `--set` does. Unusable input raises `InputError`; a trial that fails is in the report, whose `ok` is then false.
    """
    options = Options(device, workers, scheduler, fail_fast)
    return run_document(read(recipe, overrides), Path(out) if out else None, Path(store), options, Progress(quiet))


def default_out(document: Document) -> Path:
    return Path("results", re.sub(r"[^\w.-]+", "-", str(document.values["name"]))[:100].strip(".-") or "study")


def run_document(document: Document, out: Path | None, folder: Path, options: Options, progress: Progress) -> Report:
    store, out = Store(folder, progress.say), None if options.dry_run or not out else out.expanduser()
    if out and (blocker := next((each for each in (out, *out.parents) if each.is_file()), None)):
        raise InputError(f"cannot write the report to {out}: {blocker} is a file")
    first = Worker()  # it imports torch while this process does
    try:
        from poolbench.study.stages import conduct

        report = conduct(document, store, options, progress, first, _load_drawing if out else lambda: None)
    except Interrupted as stop:
        _write(stop.report, out, store)
        raise
    finally:
        first.stop()
    _write(report, out, store)
    return report


def _load_drawing() -> None:
    for module in ("poolbench.render.html", "matplotlib.backends.backend_svg"):
        import_module(module)


def _write(report: Report, out: Path | None, store: Store) -> None:
    if not out:
        return
    text = report.model_dump_json()
    write_text(out / "report.json", text + "\n")
    # Drawing takes longer than all the rest of a stored study, so each study's latest page is kept.
    key, mark = digest(report.name), digest([text, metadata.version("poolbench")])
    page = store.get("pages", key, _Page)
    if not page or page.report != mark:
        from poolbench.render.html import html_page

        page = _Page(report=mark, html=html_page(report))
        store.put("pages", {key: page})
    write_text(out / "report.html", page.html)
