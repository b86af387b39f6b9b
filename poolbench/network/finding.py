"""Finds the pools in a recorded forward pass, tells heads from side branches, and names them."""

import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import nn

from poolbench.network.pool_calls import GLOBAL, PoolCall, read_pool
from poolbench.network.recording import Call, Place, Recording, Value
from poolbench.network.rerouting import Route
from poolbench.plugin import Geometry, Site
from poolbench.plugin.architecture import HEAD

_TORCH_POOLS = (nn.MaxPool2d, nn.AvgPool2d, nn.LPPool2d, nn.AdaptiveMaxPool2d, nn.AdaptiveAvgPool2d)
_RESERVED = re.compile(rf"all|last|{HEAD}(-\d+)?")
_TRAINING_ONLY = "it runs only in training"


@dataclass(frozen=True)
class FoundPool:
    name: str
    kind: str
    """What the model computes there, such as `max`."""
    where: str
    """The module or the line of code."""
    position: int = 0
    """The number of its call in the recording."""
    geometry: Geometry | None = None
    route: Route | None = None
    module: str | None = None
    """The path of a pooling module that is called once, and so can simply be replaced."""
    downsamples: bool = False
    """It is among the sites that `all` stands for."""
    obstacle: str | None = None
    """Why it cannot be swapped."""
    is_declared: bool = False
    """The model's author has put a `Site` there."""

    @classmethod
    def of(cls, site: Site, position: int = 0) -> "FoundPool":
        pools = site.default != "identity"
        return cls(site.name, site.default, "Site", position, site.geometry, downsamples=pools, is_declared=True)


def find_pools(model: nn.Module, recording: Recording) -> list[FoundPool]:
    """Every pool and `Site`, in the order in which they run."""
    modules = dict(model.named_modules())
    starts = {call.module: call.start for call in reversed(recording.module_calls)}
    found = [FoundPool.of(site, starts.get(site, 0)) for site in modules.values() if isinstance(site, Site)]
    pools = _read_pools(recording, modules)
    heads = [] if any(site.name == HEAD for site in found) else _heads(pools, recording)
    chosen = [pool for pool in pools if pool in heads or _is_pool_anywhere(pool)]
    found += [_described(pool, pool in heads, recording, modules) for pool in chosen]
    found += _opaque_modules(recording, modules, chosen)
    return _numbered(sorted(found, key=lambda pool: pool.position))


def training_only_pools(model: nn.Module, training: Recording, known: Sequence[FoundPool]) -> list[FoundPool]:
    """The pools of a pass in training mode that evaluation, where `known` were found, does not run."""
    places, names = {pool.route.returns for pool in known if pool.route}, {pool.name for pool in known}
    return [
        replace(pool, name=f"{pool.name}-training" if pool.name in names else pool.name, obstacle=_TRAINING_ONLY)
        for pool in find_pools(model, training)
        if pool.route and pool.route.returns not in places and pool.kind != "flatten"
    ]


def only_sites(pools: Sequence[FoundPool]) -> list[FoundPool]:
    """In an architecture that is written around sites, no other pool is swapped."""
    obstacle = "it is not a Site: make it one, or use the architecture `module`"
    return [
        pool if pool.is_declared else replace(pool, obstacle=obstacle)
        for pool in pools
        if pool.is_declared or pool.kind != "flatten"
    ]


def find_flattens(model: nn.Module, recording: Recording) -> list[Place]:
    """The reshapes of a map to N×F that state F, such as `x.view(-1, 400)`."""
    return [
        pool.call.place
        for pool in _read_pools(recording, dict(model.named_modules()))
        if pool.kind == "flatten" and pool.call.name != "flatten" and pool.call.place and not _ends_open(pool.call)
    ]


def _ends_open(call: Call) -> bool:
    last = call.args[-1]
    return bool((last[-1] if isinstance(last, Sequence) else last) == -1)


def _read_pools(recording: Recording, modules: Mapping[str, nn.Module]) -> list[PoolCall]:
    pools = [pool for call in recording.calls if (pool := read_pool(call, recording, modules))]
    windows = {pool.call for pool in pools if pool.is_explicit}
    return [
        replace(pool, geometry=GLOBAL)
        if _covers_map(pool) and windows.isdisjoint(recording.downstream(pool.call))
        else pool
        for pool in pools
    ]


def _covers_map(pool: PoolCall) -> bool:
    """Whether it is global pooling with the map's size written out, as in `F.avg_pool2d(x, 4)`.

    A small max window is more likely an ordinary pool that the map has shrunk to.
    """
    if not (geometry := pool.geometry) or geometry.padding or pool.source.shape[2:] != (geometry.size,) * 2:
        return False
    return pool.kind != "max" or geometry.size > 3


def _is_pool_anywhere(pool: PoolCall) -> bool:
    """Away from the head, a mean over tokens is a normalisation, and a reshape or an index is not a pool at all."""
    return pool.is_explicit or (pool.kind in ("avg", "max") and len(pool.source.shape) == 4)


def _heads(pools: Sequence[PoolCall], recording: Recording) -> list[PoolCall]:
    """The pools that turn the last maps or tokens into the classifier's features.

    The result of a squeeze-and-excitation or a normalisation goes back into a map; a head's never does.
    """
    adaptive = [pool for pool in pools if not pool.is_explicit or (pool.geometry and pool.geometry.output_size)]
    ends = [pool for pool in adaptive if not any(map(_works_on_map, recording.downstream(pool.call)))]
    unpooled = _reached_without({pool.call for pool in ends}, recording)

    def rejoins(pool: PoolCall) -> bool:
        size = math.prod(pool.call.outputs[0].shape)
        met = (value for later in recording.downstream(pool.call) for value in later.inputs if value in unpooled)
        return any(len(value.shape) > 2 and math.prod(value.shape) > size for value in met)

    heads = [pool for pool in ends if pool.source in unpooled and not rejoins(pool)]
    # A flatten or a sum is the head only of a model that has no better one.
    return [pool for pool in heads if pool.kind not in ("flatten", "sum")] or heads


def _works_on_map(call: Call) -> bool:
    return (call.name == "conv2d" or "pool2d" in call.name) and math.prod(call.inputs[0].shape[2:]) > 1


def _reached_without(ends: Collection[Call], recording: Recording) -> set[Value]:
    """The values that the images reach without passing through one of `ends`."""
    reached = {recording.images}
    for call in recording.calls:
        reached.update(value for value in call.inputs if value.from_images and not value.producer)
        if call not in ends and not reached.isdisjoint(call.inputs):
            reached.update(call.outputs)
    return reached


def _described(pool: PoolCall, is_head: bool, recording: Recording, modules: Mapping[str, nn.Module]) -> FoundPool:
    call, place = pool.call, pool.call.place
    assert place
    owner = modules[place.module]
    owner_calls = [each for each in recording.module_calls if each.module is owner]
    is_replaceable = type(owner) in _TORCH_POOLS and len(owner_calls) == 1 and pool.source is call.inputs[0]
    obstacle = pool.obstacle
    if call.is_checkpointed and not is_replaceable:
        obstacle = "torch.utils.checkpoint repeats it outside the forward pass; turn checkpointing off"
    if call.name == "max" and any(call.outputs[-1] in each.inputs for each in recording.calls):
        obstacle = "the model also uses the positions of its maxima"

    if place.module and next(owner.children(), None) is None and next(owner.parameters(), None) is None:
        name, where = place.module, f"{type(owner).__name__} {place.module}"
    else:
        function = "token" if pool.kind == "class-token" else call.name
        name, where = f"{place.module}.{function}".lstrip("."), f"{function} at {call.file}:{place.line}"
    return FoundPool(
        HEAD if is_head else _usable(name),
        pool.kind,
        where,
        call.index,
        pool.geometry,
        pool.route,
        module=place.module if is_replaceable else None,
        downsamples=_downsamples(pool, is_head),
        obstacle=obstacle,
    )


def _downsamples(pool: PoolCall, is_head: bool) -> bool:
    """Whether it makes the network's map smaller, and has a choice of values in doing so."""
    before, after = (math.prod(value.shape) for value in (pool.source, pool.call.outputs[0]))
    if pool.geometry is None or after >= before:
        return after < before
    if pool.geometry.size:
        return pool.geometry.size > 1 and pool.geometry.stride > 1
    return is_head or pool.geometry != GLOBAL


def _opaque_modules(
    recording: Recording, modules: Mapping[str, nn.Module], pools: Sequence[PoolCall]
) -> list[FoundPool]:
    """Modules that may pool, but in no way that can be told apart from their other work."""
    sites = [call for call in recording.module_calls if isinstance(call.module, Site)]
    found, accounted = [], [*(pool.call.index for pool in pools), *(call.start for call in sites)]
    inside_sites = {module for call in sites for module in call.module.modules()}
    for call in reversed(recording.module_calls):  # inner modules before those that hold them
        kind = type(call.module).__name__
        if call.module in inside_sites or not (call.path and call.inputs and call.outputs):
            continue
        shrinks = math.prod(call.outputs[0].shape) < math.prod(call.inputs[0].shape)
        if re.search("Pool(?!Former)", kind) and shrinks and not any(call.start <= at < call.stop for at in accounted):
            accounted.append(call.start)
            name, obstacle = _usable(call.path), "it does not pool with torch's pooling functions"
            found.append(
                FoundPool(name, "other", f"{kind} {call.path}", call.start, downsamples=True, obstacle=obstacle)
            )
    for path, module in modules.items():
        if isinstance(module, torch.jit.ScriptModule) and "pool" in str(getattr(module, "graph", "")).lower():
            obstacle = "it is compiled with TorchScript"
            found.append(FoundPool(_usable(path or "model"), "other", path, 0, downsamples=True, obstacle=obstacle))
    return found


def _usable(name: str) -> str:
    """A name that YAML does not read as a number, and that `pool.sites` does not read as one of its own words."""
    if name[0].isdigit():
        return f"layer{name}"
    return f"{name}.pool" if _RESERVED.fullmatch(name) else name


def _numbered(pools: Sequence[FoundPool]) -> list[FoundPool]:
    """Pools that would share a name get `-1`, `-2`, … in the order in which they run. A `Site` keeps its name."""
    totals, seen = Counter(pool.name for pool in pools), Counter[str]()
    numbered = []
    for pool in pools:
        seen[pool.name] += 1
        is_unique = pool.is_declared or totals[pool.name] == 1
        numbered.append(pool if is_unique else replace(pool, name=f"{pool.name}-{seen[pool.name]}"))
    return numbered
