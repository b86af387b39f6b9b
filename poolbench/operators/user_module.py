"""Anyone's pooling layer, from a file or an import path."""

import copy
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, JsonValue
from torch import Tensor, nn

from poolbench.plugin import Geometry, InputError, Operator, Section, Source

Fact = Literal["channels", "size", "stride", "padding", "ceil_mode", "output_size"]

_USUAL = {
    **dict.fromkeys(["channels", "in_channels", "num_channels", "n_channels", "in_chans", "in_chs"], "channels"),
    **dict.fromkeys(
        ["channel", "in_channel", "in_ch", "in_planes", "inplanes", "in_features", "num_features"], "channels"
    ),
    **dict.fromkeys(["kernel_size", "kernel", "ksize", "pool_size", "window_size", "size"], "size"),
    **dict.fromkeys(["stride", "strides"], "stride"),
    **{fact: fact for fact in ("padding", "ceil_mode", "output_size")},
}
_IF_REQUIRED = {
    **dict.fromkeys(["dim", "embed_dim", "in_dim", "d_model", "planes", "features", "c", "C", "ch", "nc"], "channels"),
    **{"out_channels": "channels", "window": "size", "pad": "padding"},
}


class Declarations(Section):
    """What other operators declare on their class, and a recipe declares for a module."""

    own_shape: Annotated[bool, Field(description="Accept an output of another shape than max pooling's.")] = False
    mixes_channels: Annotated[bool, Field(description="For `check`: its channels are meant to mix.")] = False


class ModuleOperator(Declarations, Operator):
    """Your own `nn.Module`, unchanged."""

    name = "module"

    source: Source
    """`file.py:Class` or `package.module:Class`; a function that returns the module will do too."""
    args: dict[str, JsonValue] = Field(default={})
    """For the constructor. To sweep them, give a list of mappings."""
    from_site: dict[str, Fact] = Field(default={})
    """Constructor arguments with unusual names, and what each gets from the site, such as `{width: channels}`."""
    input: Literal["map", "tokens"] = "map"
    """Whether it takes N×C×H×W or N×L×C."""

    def user_code(self) -> list[Path | str]:
        return [self.source.code]

    def build(self, channels: int, geometry: Geometry) -> nn.Module:
        meanings = self.source.usual_arguments(_USUAL, _IF_REQUIRED) | self.from_site
        meanings = {name: fact for name, fact in meanings.items() if name not in self.args}
        facts: dict[str, Any] = {"channels": channels, **vars(geometry)}
        unknown = {fact for fact in ("size", "stride", "output_size") if not facts[fact]}
        arguments = {name: facts[fact] for name, fact in meanings.items() if fact not in unknown}
        told = {meanings[name] for name in arguments}
        if unknown & set(meanings.values()) and not told & {"size", "stride", "output_size"}:
            has, lacks = ("an output_size", "a window") if geometry.output_size else ("a window", "an output_size")
            raise InputError(f"{self.source} takes {lacks}, and the site has only {has}: set it under pool")
        advice = "give it under args, or name what it gets from the site under from_site"
        module = self.source.construct(arguments | copy.deepcopy(self.args), advice)
        untold = [] if self.own_shape else _untold(geometry, told)
        return ModulePool(module, geometry, self.input == "tokens", untold)

    def learned(self, module: nn.Module) -> dict[str, Tensor]:
        return {name.removeprefix("module."): value for name, value in super().learned(module).items()}


def _untold(geometry: Geometry, told: set[str]) -> list[str]:
    """What a module would need to know to follow the geometry, and has no argument for."""
    if geometry.output_size and "output_size" in told:
        return []
    usual = {"size": None, "stride": geometry.size, "padding": 0, "ceil_mode": False}
    return [fact for fact, value in usual.items() if fact not in told and getattr(geometry, fact) != value]


class ModulePool(nn.Module):
    """Brings what the module returns to N×C×H×W, and refuses a site whose windows it cannot be made to follow."""

    def __init__(self, module: nn.Module, geometry: Geometry, takes_tokens: bool, untold: list[str]) -> None:
        super().__init__()
        self.module, self.geometry, self.takes_tokens, self.untold = module, geometry, takes_tokens, tuple(untold)

    def forward(self, x: Tensor) -> Tensor:
        # A pooling layer's author has seen only contiguous maps, and may well call `.view` on them.
        pooled = self.module((x.flatten(2).transpose(1, 2) if self.takes_tokens else x).contiguous())
        if not isinstance(pooled, Tensor):
            raise TypeError(f"it returned a {type(pooled).__name__}, not a tensor")
        if pooled.dim() == 2 or (pooled.dim() == 3 and 1 in pooled.shape[1:]):
            pooled = pooled.flatten(1)[..., None, None]
        if self.untold and pooled.dim() == 4:
            self._check_sides(x, pooled)
        return pooled

    def _check_sides(self, x: Tensor, pooled: Tensor) -> None:
        height, width = map(self.geometry.output, x.shape[2:])
        if pooled.shape[2:] != (height, width):
            raise InputError(
                f"it turns a {x.shape[2]}×{x.shape[3]} map into {pooled.shape[2]}×{pooled.shape[3]} where the site"
                f" gives {height}×{width}, and it takes no {' or '.join(self.untold)}: swap other sites, name its"
                " arguments under from_site, or set own_shape"
            )
