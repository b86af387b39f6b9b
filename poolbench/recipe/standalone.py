"""Components by name, outside any recipe."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from poolbench.errors import Problems
from poolbench.plugin import Geometry
from poolbench.plugin.component import canonical
from poolbench.plugin.registry import Registration, Registry
from poolbench.recipe.document import read
from poolbench.recipe.sweeps import Expander


def select(names: Sequence[str], files: Sequence[Path], kind: str | None = None) -> tuple[Registry, list[Registration]]:
    """What each name stands for: a component, a package or a plugin file. By default, `files`, or else everything."""
    files = [*files, *(Path(name) for name in names if name.endswith(".py"))]
    registry, problems, chosen = Registry(files), Problems(), []
    for name in names or [file.name for file in files]:
        with problems.at(""):
            word = canonical(Path(name).name)
            named = [registry.find(each.kind, name) for each in registry.registrations(kind) if each.name == word]
            offered = named or [each for each in registry.registrations(kind) if canonical(each.origin.name) == word]
            if not offered:
                raise registry.unknown(kind, name)
            chosen += offered
    problems.stop_if_any()
    return registry, chosen or registry.registrations(kind)


def missing_parameters(registration: Registration, params: Mapping[str, Any]) -> list[str]:
    return [key for key, field in registration.model.model_fields.items() if field.is_required() and key not in params]


def configure(registry: Registry, registration: Registration, params: Mapping[str, Any]) -> list[Any]:
    """A component for each variant of `params`."""
    document = read({"params": params})
    document.source = ""
    variants = Expander(document, registry).section(
        registration.model, document.values["params"], (), registration.name
    )
    document.problems.stop_if_any()
    for component in variants:
        registry.code_of(component)  # so that workers are sent it
    return variants


def configure_object(registry: Registry, operator: object, params: Mapping[str, Any]) -> list[Any]:
    """As `configure`, for an operator that is given as an object. It stays in this process, so it is not copied."""
    document = read({"params": {**params, "name": operator}})
    document.source = ""
    variants = Expander(document, registry, for_workers=False).components("operator", document.values["params"], ())
    document.problems.stop_if_any()
    return variants


def geometry_of(
    size: int | None, stride: int | None, padding: int, ceil_mode: bool, output_size: int | None
) -> Geometry:
    size = (0 if output_size else 2) if size is None else size
    return Geometry(size, stride or 0, padding, ceil_mode, output_size or 0)
