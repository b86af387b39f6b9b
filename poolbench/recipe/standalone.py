"""An operator by name, outside any study."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from poolbench.errors import InputError
from poolbench.plugin import Geometry, Operator
from poolbench.plugin.registry import Registry
from poolbench.recipe.document import read
from poolbench.recipe.sweeps import Expander


def configure(registry: Registry, kind: str, name: str, params: dict[str, Any]) -> list[Any]:
    """A component for each variant of `params`."""
    document = read({"entry": {**params, "name": name}})
    document.source = ""
    variants = Expander(document, registry).components(kind, document.values["entry"], ())
    document.problems.stop_if_any()
    return variants


def create_operator(
    name: str,
    *,
    channels: int = 1,
    size: int | None = None,
    stride: int | None = None,
    padding: int = 0,
    ceil_mode: bool = False,
    output_size: int | None = None,
    plugins: Sequence[str | Path] = (),
    **params: Any,
) -> nn.Module:
    """An ordinary module that pools N×`channels`×H×W maps. Without `size` or `output_size`, windows are 2×2."""
    variants: list[Operator] = configure(Registry(map(Path, plugins)), "operator", name, params)
    if len(variants) > 1:
        raise InputError(f"{name}: give one value for each parameter; lists sweep only in a recipe")
    size = (0 if output_size else 2) if size is None else size
    return variants[0].build(channels, Geometry(size, stride or 0, padding, ceil_mode, output_size or 0))
