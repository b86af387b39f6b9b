"""Finds plugins, and keeps a broken one from harming the rest."""

import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import import_module, metadata
from pathlib import Path
from types import ModuleType
from typing import Any

import pluggy

from poolbench.errors import InputError, describe, suggestion
from poolbench.files import digest
from poolbench.plugin import hooks
from poolbench.plugin.architecture import Architecture
from poolbench.plugin.component import Component, canonical
from poolbench.plugin.dataset import Dataset
from poolbench.plugin.local import LocalPlugin
from poolbench.plugin.operator import Operator

KINDS: dict[str, type[Component]] = {"operator": Operator, "architecture": Architecture, "dataset": Dataset}


@dataclass(frozen=True)
class Origin:
    """The package or file that a plugin came from."""

    name: str
    version: str
    module: ModuleType
    local: LocalPlugin | None = None

    @cached_property
    def source(self) -> str:
        """A digest of the plugin's code."""
        if self.local:
            return digest([text for _, text in self.local.sources])
        return source_digest(self.module.__name__ if self.name == "poolbench" else self.module.__name__.split(".")[0])


def source_digest(module: str) -> str:
    """A digest of an imported module's file, or of every Python file in a package."""
    found = sys.modules[module]
    files = [file for folder in getattr(found, "__path__", ()) for file in sorted(Path(folder).rglob("*.py"))]
    return digest([file.read_bytes() for file in files or [Path(found.__file__ or "")]])


@dataclass(frozen=True)
class Registration:
    kind: str
    name: str
    model: type[Any]
    origin: Origin


class Registry:
    """The operators, architectures and datasets of the built-ins, of installed packages and of local files."""

    def __init__(self, files: Iterable[Path] = ()) -> None:
        self.broken: dict[str, str] = {}
        """Why each unusable plugin is so."""
        self.local: list[LocalPlugin] = []
        self._claims: dict[tuple[str, str], list[Registration]] = defaultdict(list)
        self._entries: dict[type[Any], Registration] = {}
        self._manager = pluggy.PluginManager("poolbench")
        self._manager.add_hookspecs(hooks)
        for kind in KINDS:
            self._register(Origin("poolbench", metadata.version("poolbench"), import_module(f"poolbench.{kind}s")))
        for point in metadata.entry_points(group="poolbench"):
            package, version = (point.dist.name, point.dist.version) if point.dist else (point.name, "")
            if cause := self._attempt(partial(_installed, package, version, point.module)):
                self.broken[package] = cause
        for file in files:
            self.add_file(file)

    def add_file(self, path: Path) -> None:
        if not path.is_file():
            raise InputError(f"no plugin file at {path}")
        if all(plugin.path != path.resolve() for plugin in self.local) and (
            cause := self._attempt(partial(self._from_file, path.resolve()))
        ):
            raise InputError(f"{path.name}: {cause}")

    def entries(self, kind: str | None = None) -> list[Registration]:
        return [entry for key in sorted(self._claims) for entry in self._claims[key] if kind in (None, entry.kind)]

    def registration_of(self, component: Component) -> Registration:
        return self._entries[type(component)]

    def find(self, kind: str, name: str) -> Registration:
        claims = self._claims.get((kind, canonical(name)), [])
        if len(claims) > 1:
            raise InputError(_clash(claims))
        if not claims:
            raise self.unknown(kind, name)
        return claims[0]

    def unknown(self, kind: str | None, name: str) -> InputError:
        hint = suggestion(canonical(name), [entry.name for entry in self.entries(kind)])
        broken = "".join(f" (the plugin {package} did not load: {cause})" for package, cause in self.broken.items())
        return InputError(f"unknown {kind or 'name'} {name!r}: {hint}{broken}")

    def clashes(self) -> list[str]:
        return [_clash(claims) for claims in self._claims.values() if len(claims) > 1]

    def _from_file(self, path: Path) -> Origin:
        plugin, module = LocalPlugin.read(path)
        self.local.append(plugin)
        return Origin(path.name, digest([text for _, text in plugin.sources])[:8], module, plugin)

    def _attempt(self, load: Callable[[], Origin]) -> str | None:
        """Register a plugin, or say why not."""
        try:
            with redirect_stdout(sys.stderr):  # standard output is for results
                self._register(load())
        except (Exception, SystemExit) as error:
            return str(error) if isinstance(error, InputError) else describe(error)
        return None

    def _register(self, origin: Origin) -> None:
        if (version := getattr(origin.module, "POOLBENCH_API", 1)) != hooks.API_VERSION:
            raise InputError(f"it is written for plugin API {version}, and this poolbench has {hooks.API_VERSION}")
        # Alone in the manager while its hooks run, so that every class and every fault has a known owner.
        try:
            self._manager.register(origin.module)
            self._manager.check_pending()
            offers = {kind: getattr(self._manager.hook, f"poolbench_{kind}s")() for kind in KINDS}
        finally:
            self._manager.unregister(origin.module)
        entries = [_entry(kind, model, origin) for kind in KINDS for models in offers[kind] for model in models]
        if not entries:
            raise InputError("it offers nothing: return its classes from a function marked @hookimpl")
        for entry in entries:
            if entry.model not in self._entries:
                self._entries[entry.model] = entry
                self._claims[entry.kind, entry.name].append(entry)


def _installed(package: str, version: str, module: str) -> Origin:
    return Origin(package, version, import_module(module))


def _entry(kind: str, model: Any, origin: Origin) -> Registration:
    if not (inspect.isclass(model) and issubclass(model, KINDS[kind])):
        raise InputError(f"poolbench_{kind}s returned {model!r}, which is not a subclass of {KINDS[kind].__name__}")
    if not isinstance(getattr(model, "name", None), str):
        raise InputError(f'{model.__name__} has no name: add name = "..." to the class, without a type')
    if inspect.isabstract(model):
        raise InputError(f"{model.__name__} does not define {', '.join(sorted(model.__abstractmethods__))}")
    return Registration(kind, canonical(model.name), model, origin)


def _clash(claims: list[Registration]) -> str:
    owners = " and ".join(entry.origin.name for entry in claims)
    return f"the {claims[0].kind} name {claims[0].name} is claimed by both {owners}: rename or uninstall one"
