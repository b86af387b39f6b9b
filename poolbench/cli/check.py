from typing import Annotated

from typer import Argument

from poolbench.cli.outcomes import fail_unless
from poolbench.cli.selection import Parameters, PluginFiles


def check(
    names: Annotated[
        list[str] | None,
        Argument(
            help="Operators, architectures, datasets, packages, plugin files or file.py:Class.", show_default="all"
        ),
    ] = None,
    parameters: Parameters = None,
    plugin: PluginFiles = None,
) -> None:
    """Look for the faults that are common in pooling code."""
    from poolbench.conformance.kit import check_named
    from poolbench.recipe.document import parse_override
    from poolbench.render.findings import show_findings

    fail_unless(show_findings(check_named(names or [], plugin or [], dict(map(parse_override, parameters or [])))))
