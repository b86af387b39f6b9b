"""What `list` prints."""

import json
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

from poolbench.render.blocks import printable


def defaults(entry: dict[str, Any]) -> list[str]:
    """`k=null`, `path` for a parameter that must be given."""
    return [
        f"{name}={json.dumps(schema['default'], ensure_ascii=False).strip(chr(34))}" if "default" in schema else name
        for name, schema in entry.get("parameters", {}).items()
    ]


def show_catalogue(catalogue: dict[str, list[Any]]) -> None:
    console = Console(highlight=False)
    for kind in (kind for kind in catalogue if kind != "problems"):
        console.print(kind.capitalize(), style="bold underline")
        for entry in catalogue[kind]:
            origin = f"  {entry['origin']} {entry['version']}" if "origin" in entry else ""
            console.print(Text.assemble("  ", (printable(entry["name"]), "bold"), (printable(origin), "dim")))
            lines = [(entry["summary"], ""), (", ".join(defaults(entry)), "cyan"), (entry.get("citation"), "dim")]
            for text, style in (line for line in lines if line[0]):
                console.print(Padding(Text(printable(text), style), (0, 0, 0, 6), expand=False))
        console.print()
