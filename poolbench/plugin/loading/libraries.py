"""Tells installed libraries, which a version identifies, from users' own code, which only its content identifies."""

import sys
import sysconfig
from collections.abc import Iterable, Mapping
from functools import cache
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))

_DECIDE_NOTHING = {"pluggy", "pydantic", "pydantic_core", "rich", "tqdm", "typing_extensions"}
"""Libraries whose version changes no result."""

_COVERED_BY_ENGINE = {"numpy", "poolbench", "torch"}


def is_installed(path: str | Path) -> bool:
    """Whether a file or folder lies where Python and its installers keep libraries."""
    path = Path(path)
    return path.is_relative_to(_STANDARD_LIBRARY) or not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def locations(spec: ModuleSpec) -> list[Path]:
    """A package's folders, or a module's file."""
    if spec.submodule_search_locations is not None:
        return [Path(folder).absolute() for folder in spec.submodule_search_locations]
    return [Path(spec.origin).absolute()] if spec.origin and spec.has_location else []


def find_library(name: str) -> ModuleSpec | None:
    """The installed library with this top-level name, editable ones included. Nothing is imported."""
    for finder in sys.meta_path:
        if not type(finder).__module__.startswith(__package__) and (spec := finder.find_spec(name, None)):
            installed = finder is not PathFinder or any(map(is_installed, locations(spec))) or _versions_of(name)
            return spec if installed else None
    return None


def can_decide_results(name: str) -> bool:
    """Whether a top-level module is one that a key must cover in addition to the engine."""
    return not (name in sys.stdlib_module_names or name in _DECIDE_NOTHING or name in _COVERED_BY_ENGINE)


def versions(names: Iterable[str]) -> dict[str, str]:
    """The version of each distribution that provides one of these top-level modules."""
    libraries = [name for name in sorted(names) if can_decide_results(name) and find_library(name)]
    return {package: version for name in libraries for package, version in _versions_of(name).items()}


def _versions_of(name: str) -> dict[str, str]:
    # Listing every distribution's modules takes a quarter of a second, and most are named like their module.
    packages = [name] if any(metadata.distributions(name=name)) else _providers(tuple(sys.path)).get(name, [])
    return {package: found.version for package in packages for found in list(metadata.distributions(name=package))[:1]}


@cache
def _providers(search_path: tuple[str, ...]) -> Mapping[str, list[str]]:
    return metadata.packages_distributions()
