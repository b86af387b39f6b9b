"""What a recipe can name, as plain data."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from poolbench.plugin.registry import KINDS, Registration, Registry
from poolbench.recipe.document import shipped_recipes


def catalogue(only: str | None = None, files: Sequence[Path] = ()) -> dict[str, list[Any]]:
    registry = Registry(files)
    found = {f"{kind}s": list(map(_described, registry.registrations(kind))) for kind in KINDS}
    found["recipes"] = [
        {"name": name, "summary": path.read_text(encoding="utf-8").partition("\n")[0].lstrip("# ")}
        for name, path in shipped_recipes().items()
    ]
    broken = [f"the plugin {package} did not load: {cause}" for package, cause in registry.broken.items()]
    return {**{kind: found[kind] for kind in found if only in (None, kind)}, "problems": broken + registry.clashes()}


def _described(registration: Registration) -> dict[str, Any]:
    return {
        "name": registration.name,
        "summary": registration.model.summary(),
        "origin": registration.origin.name,
        "version": registration.origin.version,
        "citation": registration.model.citation,
        "parameters": registration.model.model_json_schema()["properties"],
    }
