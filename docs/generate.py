"""Writes the pages that come from the code: python docs/generate.py. A test keeps them current."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from poolbench.cli import app, store
from poolbench.plugin.registry import Registry
from poolbench.recipe.catalogue import catalogue
from poolbench.recipe.sections import Setting, Study
from poolbench.recipe.sweeps import nested_model
from poolbench.results.report import report_schema

DOCS = Path(__file__).parent
MARK = "<!-- docs/generate.py writes everything below this line. -->\n"
PACKAGES = ("poolbench", "poolbench-wavelets")


def keys(model: type[BaseModel], prefix: str = "") -> Iterator[list[str]]:
    for name, field in model.model_fields.items():
        inner = nested_model(field.annotation)
        if inner and name not in ("dataset", "architecture"):
            yield from keys(inner, f"{prefix}{name}.")
            continue
        default = "" if field.is_required() else f"`{json.dumps(field.default).strip(chr(34))}`"
        choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
        listed = f" One of {', '.join(f'`{choice}`' for choice in choices)}." if choices else ""
        yield [f"`{prefix}{name}`", default, f"{field.description}{listed}"]


def table(rows: list[list[str]], headers: list[str]) -> str:
    lines = [headers, ["---"] * len(headers), *([cell.replace("|", "\\|") for cell in row] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def components(kind: str, skipped: tuple[str, ...] = ()) -> str:
    sections = []
    for registration in (each for each in Registry().registrations(kind) if each.origin.name in PACKAGES):
        facts = [
            registration.model.summary().replace("|", "\\|"),
            registration.model.citation and f"({registration.model.citation})",
        ]
        facts.append("" if registration.origin.name == "poolbench" else f"From `{registration.origin.name}`.")
        rows = [row for row in keys(registration.model) if row[0].strip("`") not in skipped]
        parameters = f"\n{table(rows, ['Parameter', 'Default', 'Meaning'])}" if rows else ""
        sections.append(f"### `{registration.name}`\n\n{' '.join(filter(None, facts))}\n{parameters}")
    return "\n".join(sections)


def commands() -> str:
    sections = []
    names = [str(command.name) for command in app.registered_commands]
    for name in [*names, *(f"store {command.name}" for command in store.app.registered_commands)]:
        words = [sys.executable, "-m", "poolbench", *name.split(), "--help"]
        text = subprocess.check_output(words, env=os.environ | {"COLUMNS": "80"}, encoding="utf-8")
        sections.append(f"### `{name}`\n\n```text\n{text}```\n")
    return "\n".join(sections)


def recipes() -> str:
    shipped: list[Any] = catalogue("recipes")["recipes"]
    return table([[f"`{each['name']}`", each["summary"]] for each in shipped], ["Recipe", "Question"])


def pages() -> dict[Path, str]:
    every_key = table([*keys(Study), *keys(Setting)], ["Key", "Default", "Meaning"])
    parts = {
        "operators.md": components("operator"),
        "architectures.md": components(
            "architecture", skipped=("input_size", "output", "pretrained", "freeze", "mean", "std")
        ),
        "datasets.md": components("dataset"),
        "recipes.md": f"{every_key}\n## Shipped recipes\n\n{recipes()}",
        "commands.md": commands(),
    }
    written = {DOCS / name: (DOCS / name).read_text(encoding="utf-8").partition(MARK)[0] for name in parts}
    schema = json.dumps(report_schema(), indent=1, ensure_ascii=False) + "\n"
    return {path: f"{text}{MARK}\n{parts[path.name]}" for path, text in written.items()} | {
        DOCS / "report.schema.json": schema
    }


if __name__ == "__main__":
    for page, content in pages().items():
        page.write_text(content, encoding="utf-8")
