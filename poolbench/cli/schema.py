import json
from typing import Annotated, Literal

from typer import Argument

from poolbench.cli.selection import PluginFiles


def schema(
    of: Annotated[Literal["recipe", "report"], Argument(help="Whose schema.")] = "recipe", plugin: PluginFiles = None
) -> None:
    """Print the JSON Schema of recipes, for completion in an editor, or of report.json."""
    if of == "report":
        from poolbench.results.report import report_schema

        found = report_schema()
    else:
        from poolbench.plugin.registry import Registry
        from poolbench.recipe.schema import recipe_schema

        found = recipe_schema(Registry(plugin or []))
    print(json.dumps(found, indent=1, ensure_ascii=False))
