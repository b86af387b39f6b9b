"""Which of a network's pools are swapped, and the windows and the operator at each."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from poolbench.errors import InputError, suggestion
from poolbench.network.finding import FoundPool
from poolbench.operators.heads import ClassToken
from poolbench.operators.identity import Identity
from poolbench.operators.standard import Avg, Max
from poolbench.plugin import Geometry, Operator
from poolbench.plugin.architecture import HEAD, is_head
from poolbench.recipe.sections import Pool

OWN_OPERATORS: dict[str, Operator] = {
    "max": Max(),
    "avg": Avg(),
    "identity": Identity(),
    "flatten": Identity(),
    "class-token": ClassToken(),
}
"""By the kind of a pool, the operator that computes just what the network does there."""


class OperatorRefusal(InputError):
    """The operator does not accept its site."""


class Placement(NamedTuple):
    operator: Operator
    geometry: Geometry


def placements(pools: Sequence[FoundPool], pool: Pool, operator: Operator) -> dict[str, Placement]:
    """By the name of each swapped site.

    Where an operator for several sites leaves one out, the network's own operator pools the recipe's windows.
    """
    geometries = swapped_sites(pools, pool)
    try:
        named = _named(pools, operator.named_sites())
    except InputError as error:
        raise OperatorRefusal(*error.args) from None
    placed = {}
    for each in pools:
        chosen = operator.at_site(each.name) or OWN_OPERATORS.get(each.kind)
        if chosen and each.geometry and (each.name in geometries or each.name in named):
            placed[each.name] = Placement(chosen, geometries.get(each.name, each.geometry))
    return placed


def swapped_sites(pools: Sequence[FoundPool], pool: Pool) -> dict[str, Geometry]:
    """The sites that `pool.sites` selects, with their windows."""
    if not (names := [each.name for each in pools]):
        raise InputError("no site is swapped, since it has none: it must pool or flatten its maps, or hold a Site")
    if len(set(names)) < len(names):
        raise InputError(f"two sites share a name: {', '.join(names)}")
    wanted = _named(pools, [pool.sites] if isinstance(pool.sites, str) else pool.sites)
    if not wanted:
        obstacles = "".join(f"; {each.where} cannot be: {each.obstacle}" for each in pools if each.obstacle)
        raise InputError(f"no site is swapped: name one in pool.sites, or put a Site in the architecture{obstacles}")
    # Beside other sites, the head takes only `output_size`, and they take only the rest.
    divided = len(set(map(is_head, wanted))) > 1
    windows, output = pool.model_copy(update={"output_size": None}), Pool(output_size=pool.output_size)
    return {
        each.name: _geometry(each.geometry, (output if is_head(each.name) else windows) if divided else pool)
        for each in pools
        if each.geometry and each.name in wanted
    }


def _named(pools: Sequence[FoundPool], words: Sequence[str]) -> set[str]:
    by_name, sites = {each.name: each for each in pools}, [each for each in pools if not each.obstacle]
    pooling = [each.name for each in sites if each.downsamples] or [each.name for each in sites if is_head(each.name)]
    pooling = pooling or [each.name for each in sites if each.kind == "identity"]
    groups = {"all": pooling, "last": pooling[-1:]}
    if heads := [name for name in by_name if is_head(name)]:
        groups[HEAD] = heads
    wanted: set[str] = set()
    for word in words:
        if word not in groups and word not in by_name:
            raise InputError(f"no site {word!r}: {suggestion(word, {*groups, *(each.name for each in sites)})}")
        for each in (by_name[name] for name in groups.get(word, [word])):
            if each.obstacle:
                raise InputError(f"{each.name} ({each.where}) cannot be swapped: {each.obstacle}")
            wanted.add(each.name)
    return wanted


def _geometry(own: Geometry, pool: Pool) -> Geometry:
    given = pool.model_dump(exclude={"sites"}, exclude_none=True)
    if pool.size or pool.output_size:
        return Geometry(**{"ceil_mode": own.ceil_mode, **given})
    return replace(own, **given)
