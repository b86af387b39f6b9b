"""The keys under which work is stored. A key covers all that decides a result, and nothing else."""

import os
from functools import cache
from importlib import metadata
from pathlib import Path

import torch
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from poolbench.datasets.cache import Decoded
from poolbench.datasets.listing import visible_files
from poolbench.files import digest, file_digest
from poolbench.plugin.component import Component, nested_values, parts_of
from poolbench.plugin.loading import libraries
from poolbench.plugin.loading.source_scan import BUILT_INS, NATIVELY_READ, POOLBENCH, imports
from poolbench.plugin.registry import Registry
from poolbench.recipe.sections import Setting
from poolbench.results.store import Store
from poolbench.study.built_in_source import source_of
from poolbench.study.plugin_files import PluginFiles

_ENGINE = [
    *("network/**/*.py", "training/**/*.py", "fast/**/*.py", "datasets/splits.py", "datasets/sampling.py"),
    *("plugin/architecture.py", "plugin/geometry.py", "plugin/operator.py", "plugin/window_pool.py"),
]
"""The files that take part in every trial."""

ENGINE_LIBRARIES = ("numpy", "scikit-learn")
"""Beside torch. They shuffle, split and score."""


@cache
def engine_source() -> str:
    """A digest of the engine's files and of the operators that it uses itself, to fill sites that are not swapped."""
    files = {file for pattern in _ENGINE for file in POOLBENCH.glob(pattern)}
    importers = [file for file in files if b"poolbench.operators" in file.read_bytes()]  # parsing all would be slow
    operators = [name for file in importers for _, name in imports(file) if name.startswith("poolbench.operators")]
    return digest([sorted(map(file_digest, files)), source_of(operators).digest])


def engine_version() -> str:
    """Taken from the source, so that no change to the engine can be served an older result."""
    return digest([engine_source(), torch.__version__.partition("+")[0], *map(metadata.version, ENGINE_LIBRARIES)])


class StoreKeys:
    def __init__(self, registry: Registry, store: Store) -> None:
        self._registry, self._engine = registry, engine_version()
        self.plugins = PluginFiles(store, registry.local)
        self._components: dict[int, tuple[Component, str]] = {}
        """By identity, since parameters need not be hashable. Holding the component keeps its identity its own."""

    def component(self, component: Component) -> str:
        """Covers its parameters, the files that they name, its code, and the versions of the libraries it imports."""
        if id(component) not in self._components:
            code = [self.plugins.version(each) for each in self._registry.code_of(component)]
            self._components[id(component)] = component, digest([self._engine, _described(component), code])
        return self._components[id(component)][1]

    def setting(self, setting: Setting, data: Decoded) -> str:
        rest = setting.model_dump(mode="json", exclude={"dataset", "architecture"})
        del rest["evaluation"]["positive_class"]  # its metrics are worked out from the stored outcome
        del rest["training"]["learning_rate"]  # each trial has its own, which its key adds
        return digest(
            [
                rest,
                data.grouped_digest(setting.split.group),
                setting.dataset.public,
                self.component(setting.architecture),
            ]
        )


def _described(value: object) -> object:
    """A parameter as JSON, with each file's content in place of its path, so that moving a file changes nothing."""
    if path := _named_file(value):
        return {"files": [(file.relative_to(path).as_posix(), file_digest(file)) for file in visible_files(path)]}
    if not (parts := parts_of(value)) and not isinstance(value, Component):
        return to_jsonable_python(value, fallback=repr)
    # A model's own serializers know best how to write a field, such as one that holds an array.
    written = value.model_dump(mode="json") if isinstance(value, BaseModel) else {}
    described = {
        str(name): written[name] if name in written and _is_plain(part) else _described(part)
        for name, part in parts.items()
    }
    if not isinstance(value, Component):
        return described
    return [getattr(value, "name", None), described, _built_in_code(type(value)), value.fingerprint()]


@cache
def _built_in_code(model: type) -> object:
    """The source and libraries of the built-ins that a class is or derives from."""
    source = source_of(f"{each.__module__}.{each.__name__}" for each in model.__mro__ if _is_built_in(each))
    return [source.digest, libraries.versions(source.libraries)]


def _is_built_in(model: type) -> bool:
    return model.__module__.startswith(BUILT_INS)


def _is_plain(value: object) -> bool:
    return not any(isinstance(each, Component | set | frozenset) or _named_file(each) for each in nested_values(value))


def _named_file(value: object) -> Path | None:
    """A `Path`, or text that names a file whose reading would go unnoticed."""
    if isinstance(value, str) and value.endswith(NATIVELY_READ) and os.path.isfile(value):  # noqa: PTH113 (never raises)
        return Path(value)
    return value if isinstance(value, Path) else None
