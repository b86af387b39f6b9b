"""`poolbench.create_operator`: an operator as an ordinary module, with kernels where they are shown to agree."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from poolbench.errors import InputError
from poolbench.fast.kernels.shortcut import add_kernels
from poolbench.plugin import Operator
from poolbench.plugin.registry import Registry
from poolbench.recipe.standalone import configure, configure_object, geometry_of


def create_operator(
    name: str | Operator | nn.Module | Callable[..., Operator | nn.Module],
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
    """An ordinary module that pools N×`channels`×H×W maps. Without `size` or `output_size`, windows are 2×2.

    `name` may also be an operator or a plain `nn.Module`, as a class or an instance.
    """
    registry = Registry(map(Path, plugins))
    if isinstance(name, str):
        variants: list[Operator] = configure(registry, registry.find("operator", name), params)
    else:
        variants = configure_object(registry, name, params)
    if len(variants) > 1:
        raise InputError(f"{name}: give one value for each parameter; lists sweep only in a recipe")
    return add_kernels(variants[0].build(channels, geometry_of(size, stride, padding, ceil_mode, output_size)))
