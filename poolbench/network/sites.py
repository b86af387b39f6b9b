"""Which of an architecture's sites are swapped, and the windows at each."""

from collections.abc import Sequence
from dataclasses import replace

from poolbench.errors import InputError, suggestion
from poolbench.plugin import Geometry, Site
from poolbench.plugin.architecture import HEAD
from poolbench.recipe.sections import Pool


def swapped_sites(sites: Sequence[Site], pool: Pool) -> dict[str, Geometry]:
    names = [site.name for site in sites]
    if len(set(names)) < len(names):
        raise InputError(f"two sites share a name: {', '.join(names)}")
    pooling = [site.name for site in sites if site.default != "identity"] or names
    wanted: set[str] = set()
    for word in [pool.sites] if isinstance(pool.sites, str) else pool.sites:
        if word not in ("all", "last", *names):
            raise InputError(f"no site {word!r}: {suggestion(word, ['all', 'last', *names])}")
        wanted.update({"all": pooling, "last": pooling[-1:]}.get(word, [word]))
    if not wanted:
        raise InputError("no site is swapped: name one in pool.sites, or put a Site in the architecture")
    # Beside other sites, the head takes only `output_size`, and they take only the rest.
    divided = HEAD in wanted and len(wanted) > 1
    windows, output = pool.model_copy(update={"output_size": None}), Pool(output_size=pool.output_size)
    return {
        site.name: _geometry(site.geometry, (output if site.name == HEAD else windows) if divided else pool)
        for site in sites
        if site.name in wanted
    }


def _geometry(own: Geometry, pool: Pool) -> Geometry:
    given = pool.model_dump(exclude={"sites"}, exclude_none=True)
    if pool.size or pool.output_size:
        return Geometry(**{"ceil_mode": own.ceil_mode, **given})
    return replace(own, **given)
