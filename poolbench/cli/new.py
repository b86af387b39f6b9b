from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option


def new(
    name: Annotated[str, Argument(help="What recipes will call it, such as my-pool.")],
    kind: Annotated[Literal["operator", "architecture", "dataset"], Option(help="What it offers.")] = "operator",
    into: Annotated[Path, Option(help="Where the package's folder goes.")] = Path(),
) -> None:
    """Write a plugin package, with tests, a recipe and a CI workflow."""
    from poolbench.scaffold import next_steps, write_package

    print(next_steps(write_package(name, kind, into)))
