"""BibTeX for the operators that reports use."""

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path

from poolbench.render.latex_tables import slug
from poolbench.render.latex_text import escape
from poolbench.results.report import OperatorRecord, Report


def entries_for(report: Report, operator: OperatorRecord) -> dict[str, str]:
    """By citation key. An operator for each site has those of all its operators."""
    sites = operator.params.get("sites") if operator.operator == "per-site" else None
    entries: dict[str, str] = {}
    for name in [each["name"] for each in sites.values()] if sites else [operator.operator]:
        entries |= _shipped().get(name) or _of_plugin(name, report.citations.get(name, ""))
    return entries


def bibtex(reports: Iterable[Report]) -> str:
    entries: dict[str, str] = {}
    for report in reports:
        for operator in (each for setting in report.settings for each in setting.operators):
            entries |= entries_for(report, operator)
    return "\n".join(f"{entry}\n" for entry in entries.values())


def _of_plugin(name: str, citation: str) -> dict[str, str]:
    """A plugin's author gives either BibTeX or a line of text."""
    if not citation or (entries := _split(citation)):
        return entries if citation else {}
    key = f"{slug(name)}-pooling"
    # BibTeX counts braces even after a backslash.
    note = escape(citation.replace("{", "(").replace("}", ")"))
    return {key: f"@misc{{{key},\n  key = {{{key}}},\n  note = {{{note}}},\n}}"}


def _split(text: str) -> dict[str, str]:
    parts = re.split(r"(?m)^\s*(?=@\w+\s*\{)", text)
    return {key[1]: part.strip() for part in parts if (key := re.match(r"@\w+\s*\{\s*([\w:./+-]+)\s*,", part))}


@cache
def _shipped() -> dict[str, dict[str, str]]:
    """By operator, then by citation key."""
    found: dict[str, dict[str, str]] = defaultdict(dict)
    for key, entry in _split(Path(__file__).with_suffix(".bib").read_text(encoding="utf-8")).items():
        fields, _, keywords = entry.partition("  keywords = ")
        for operator in re.findall(r"[\w-]+", keywords):
            found[operator][key] = fields + "}"
    return dict(found)
