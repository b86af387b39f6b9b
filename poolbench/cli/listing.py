import json
import sys
from typing import Annotated, Literal

from typer import Argument, Option

from poolbench.cli.selection import PluginFiles


def listing(
    kind: Annotated[
        Literal["operators", "architectures", "datasets", "recipes"] | None, Argument(help="Only these.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    plugin: PluginFiles = None,
) -> None:
    """Show what is installed, with its parameters, origin and citation."""
    from poolbench.recipe.catalogue import catalogue
    from poolbench.render.blocks import printable
    from poolbench.render.catalogue import show_catalogue

    found = catalogue(kind, plugin or [])
    if as_json:
        print(json.dumps(found, indent=1, ensure_ascii=False))
    else:
        show_catalogue(found)
    for problem in found["problems"]:
        print(f"warning: {printable(problem)}", file=sys.stderr)
