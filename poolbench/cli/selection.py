"""The options that pick components outside a recipe."""

from pathlib import Path
from typing import Annotated

from typer import Option

PluginFiles = Annotated[list[Path] | None, Option("--plugin", metavar="FILE", help="Also load this plugin file.")]
Parameters = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Give a parameter, as in k=3; a list sweeps it.")
]
