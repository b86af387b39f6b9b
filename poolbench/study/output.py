"""Writes a study's report to its folder without destroying a finished report that is already there."""

import json
from collections.abc import Callable
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from pydantic import BaseModel

from poolbench.errors import InputError
from poolbench.files import digest, replacing, write_text, writing
from poolbench.render.names import displayed
from poolbench.results import predictions
from poolbench.results.report import Report
from poolbench.results.store import Store

_FILES = (predictions.FILE_NAME, "report.html", "report.json")


class _Page(BaseModel):
    report: str
    """A digest of the report that it shows."""
    html: str


def check_out(out: Path) -> None:
    if blocker := next((each for each in (out, *out.parents) if each.is_file()), None):
        raise InputError(f"cannot write the report to {out}: {blocker} is a file")


def write_report(report: Report, out: Path, store: Store, say: Callable[[str], None]) -> Path:
    """Write `report.json`, `report.html` and the predictions, and return the folder that they are in.

    A finished report always goes to `out`, where scripts look for it, and one of another study that was there moves
    to `out/earlier`. A partial report goes to `out/partial` if it would replace a finished one.
    """
    text = report.model_dump_json() + "\n"
    previous = _study_in(out)
    if report.partial and previous:
        say(f"The finished report in {out} is from an earlier run, and stays as it is")
        out /= "partial"
    elif previous and previous != _study_of(text.encode()):
        _copy_report(out, out / "earlier" / previous)
        say(f"The different report that was in {out} is now in {out / 'earlier' / previous}")
    predictions.write_predictions(out / predictions.FILE_NAME, report.predictions(), report.trials_digest())
    write_text(out / "report.json", text)
    write_text(out / "report.html", _page(report, text, store))
    if not report.partial:
        _remove_partial_report(out / "partial")
    return out


def _study_in(folder: Path) -> str | None:
    file = folder / "report.json"
    with writing(file):
        return _study_of(file.read_bytes()) if file.exists() else None


def _study_of(content: bytes) -> str | None:
    """A name that finished reports share if they are of one recipe, data and plugins. None for a partial report."""
    try:
        report = json.loads(content)
        if report["partial"]:
            return None
        data = [setting["data"] for setting in report["settings"]]
        all_ok = all(trial["status"] == "ok" for trial in report["trials"])
        return digest([report["recipe"], data, report["environment"]["plugins"], all_ok])[:8]
    except (ValueError, LookupError, TypeError):  # not a report that we can read, so all the more worth keeping
        return digest(content)[:8]


def _copy_report(source: Path, target: Path) -> None:
    for name in _FILES:
        if (source / name).is_file():
            with replacing(target / name) as file:
                file.write((source / name).read_bytes())


def _remove_partial_report(folder: Path) -> None:
    with suppress(OSError):
        if (folder / "report.json").is_file() and not _study_in(folder):
            for name in _FILES:
                (folder / name).unlink(missing_ok=True)
            folder.rmdir()


def _page(report: Report, text: str, store: Store) -> str:
    """Drawing takes longer than all the rest of a stored study, so the store keeps each study's latest page."""
    key, shown = digest(report.name), digest([text, metadata.version("poolbench")])
    page = store.get("pages", key, _Page)
    if not page or page.report != shown:
        from poolbench.render.html import html_page

        page = _Page(report=shown, html=html_page(displayed(report)))
        store.put("pages", {key: page})
    return page.html
