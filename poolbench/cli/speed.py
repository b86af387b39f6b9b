import json
from typing import Annotated

from typer import Argument, Option

from poolbench.cli.outcomes import fail_unless
from poolbench.cli.selection import Parameters, PluginFiles


def speed(
    names: Annotated[
        list[str] | None, Argument(help="Operators, packages or plugin files.", show_default="all")
    ] = None,
    shape: Annotated[str, Option(help="The input, as N,C,H,W.")] = "32,32,32,32",
    size: Annotated[int | None, Option(min=1, help="The window.", show_default="2")] = None,
    stride: Annotated[int | None, Option(min=1, show_default="the size")] = None,
    padding: Annotated[int, Option(min=0)] = 0,
    output_size: Annotated[int | None, Option(min=1, help="In place of a size; 1 is global pooling.")] = None,
    device: Annotated[str, Option(help="auto, cpu, cuda or cuda:N.")] = "auto",
    parameters: Parameters = None,
    plugin: PluginFiles = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Time operators alone, forward and backward, as ratios to max pooling."""
    from poolbench.recipe.document import parse_override
    from poolbench.recipe.standalone import geometry_of, missing_parameters, select
    from poolbench.render.speeds import speed_table
    from poolbench.render.terminal import show
    from poolbench.study.speeds import parse_shape, time_operators

    geometry, params = (
        geometry_of(size, stride, padding, False, output_size),
        dict(map(parse_override, parameters or [])),
    )
    registry, entries = select(names or [], plugin or [], "operator")
    entries = [entry for entry in entries if names or not missing_parameters(entry, params)]
    found = time_operators(registry, entries, params, geometry, parse_shape(shape), device)
    if as_json:
        print(json.dumps(found, indent=1))
    else:
        show([speed_table(found)])
    fail_unless(not any(row.get("failed") for row in found["operators"]))
