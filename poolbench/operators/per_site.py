"""A different operator at each site."""

from typing import Any

from pydantic import Field, field_serializer, field_validator
from torch import nn

from poolbench.plugin import HEAD, Geometry, InputError, Operator, is_head


class PerSite(Operator):
    """A different operator at each site. A site that is left out keeps the network's own pooling."""

    name = "per-site"

    sites: dict[str, Operator] = Field(min_length=1)
    """Each site's operator; `all` stands for the other swapped sites. A list sweeps that site."""

    @field_validator("sites")
    @classmethod
    def _not_nested(cls, sites: dict[str, Operator]) -> dict[str, Operator]:
        if any(isinstance(operator, PerSite) for operator in sites.values()):
            raise ValueError("a site takes one operator, not another per-site")
        if "last" in sites:
            raise ValueError("name the last site, as --dry-run shows it")
        return sites

    @field_serializer("sites")
    def _as_written(self, sites: dict[str, Operator]) -> dict[str, Any]:
        return {site: operator.entry() for site, operator in sites.items()}

    def at_site(self, site: str) -> Operator | None:
        names = [site, *([HEAD] if is_head(site) else []), "all"]
        return next((self.sites[name] for name in names if name in self.sites), None)

    def named_sites(self) -> list[str]:
        return [site for site in self.sites if site != "all"]

    def build(self, channels: int, geometry: Geometry) -> nn.Module:
        raise InputError("per-site has no module of its own: use it in a recipe")
