"""The option that brings local plugin files into a command."""

from pathlib import Path
from typing import Annotated

from typer import Option

PluginFiles = Annotated[list[Path] | None, Option("--plugin", metavar="FILE", help="Also load this plugin file.")]
