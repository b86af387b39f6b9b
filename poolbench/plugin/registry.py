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

from poolbench.errors import InputError, suggestion
from poolbench.files import digest, file_digest
from poolbench.plugin import hooks, local
from poolbench.plugin.architecture import Architecture
from poolbench.plugin.component import Component, canonical, nested_values
from poolbench.plugin.dataset import Dataset
from poolbench.plugin.local import InstalledPlugin, LocalPlugin, UserCode
from poolbench.plugin.operator import Operator

KINDS: dict[str, type[Component]] = {"operator": Operator, "architecture": Architecture, "dataset": Dataset}


@dataclass(frozen=True)
class Origin:
    """The package or file that a plugin came from."""

    name: str
    version: str
    module: ModuleType
    local: UserCode | None = None

    @cached_property
    def code(self) -> UserCode | None:
        """None for the built-ins."""
        if self.local or self.name == "poolbench":
            return self.local
        return InstalledPlugin.read(self.module.__name__.partition(".")[0])

    @cached_property
    def source(self) -> str:
        """A digest of the plugin's code, with all that it is known to use."""
        if self.code:
            return self.code.digest
        return digest([file_digest(file) for file in sorted(Path(self.module.__path__[0]).rglob("*.py"))])


@dataclass(frozen=True)
class Registration:
    """A class that a plugin offers under a name."""

    kind: str
    name: str
    model: type[Any]
    origin: Origin


class Registry:
    """The operators, architectures and datasets of the built-ins, of installed packages and of local files."""

    def __init__(self, files: Iterable[Path] = ()) -> None:
        self.broken: dict[str, str] = {}
        """Why each unusable plugin is so."""
        self._local: dict[Path | str, UserCode] = {}
        self._by_name: dict[tuple[str, str], list[Registration]] = defaultdict(list)
        self._by_class: dict[type[Any], Registration] = {}
        self._manager = pluggy.PluginManager("poolbench")
        self._manager.add_hookspecs(hooks)
        own_version = metadata.version("poolbench")
        self._built_ins = {
            kind: Origin("poolbench", own_version, import_module(f"poolbench.{kind}s")) for kind in KINDS
        }
        for origin in self._built_ins.values():
            self._register(origin)
        for point in metadata.entry_points(group="poolbench"):
            package, version = (point.dist.name, point.dist.version) if point.dist else (point.name, "")
            if cause := self._attempt(partial(_from_package, package, version, point.module)):
                self.broken[package] = cause
        for file in files:
            self.add_file(file)

    @property
    def local(self) -> list[UserCode]:
        """The code that a worker must be sent."""
        return list(self._local.values())

    def add_file(self, path: Path) -> None:
        if not path.is_file():
            raise InputError(f"no plugin file at {path}")
        if path.resolve() not in self._local and (cause := self._attempt(partial(self._from_file, path.resolve()))):
            raise InputError(f"{path.name}: {cause}")

    def adopt(self, kind: str, model: type[Component], code: UserCode | None = None) -> None:
        """Know a class that was given as an object, without offering it by name. Without `code` it is our own."""
        origin = self._built_ins[kind]
        if code:
            origin = Origin(code.title, code.digest[:8], origin.module, code)
        self._by_class[model] = _registration(kind, model, origin)

    def code_of(self, component: Component) -> list[UserCode]:
        """The users' code behind a component and those nested in it. From now on, workers are sent it."""
        found: list[UserCode] = []
        for part in nested_values(component):
            if not isinstance(part, Component):
                continue
            if (registration := self._by_class.get(type(part))) and registration.origin.code:
                found.append(registration.origin.code)
            for target in map(local.normal_target, part.user_code()):
                if target not in self._local:
                    self._local[target] = local.load(target)[0]
                found.append(self._local[target])
        return found

    def registrations(self, kind: str | None = None) -> list[Registration]:
        """In the order of kinds and names."""
        return [each for key in sorted(self._by_name) for each in self._by_name[key] if kind in (None, each.kind)]

    def registration_of(self, component: Component) -> Registration:
        return self._by_class[type(component)]

    def find(self, kind: str, name: str) -> Registration:
        registrations = self._by_name.get((kind, canonical(name)), [])
        if len(registrations) > 1:
            raise InputError(_clash(registrations))
        if not registrations:
            raise self.unknown(kind, name)
        return registrations[0]

    def unknown(self, kind: str | None, name: str) -> InputError:
        """The error for a name that nothing has, with a suggestion and any plugin that did not load."""
        hint = suggestion(canonical(name), [registration.name for registration in self.registrations(kind)])
        broken = "".join(f" (the plugin {package} did not load: {cause})" for package, cause in self.broken.items())
        return InputError(f"unknown {kind or 'name'} {name!r}: {hint}{broken}")

    def clashes(self) -> list[str]:
        """A message for each name that two plugins claim."""
        return [_clash(registrations) for registrations in self._by_name.values() if len(registrations) > 1]

    def _from_file(self, path: Path) -> Origin:
        plugin, module = LocalPlugin.read(path)
        self._local[path] = plugin
        return Origin(path.name, plugin.digest[:8], module, plugin)

    def _attempt(self, load: Callable[[], Origin]) -> str | None:
        """Register a plugin, or say why that failed."""
        try:
            with redirect_stdout(sys.stderr):  # standard output is for results
                self._register(load())
        except (Exception, SystemExit) as error:
            return local.explain(error)
        return None

    def _register(self, origin: Origin) -> None:
        if (version := getattr(origin.module, "POOLBENCH_API", 1)) != hooks.API_VERSION:
            raise InputError(f"it is written for plugin API {version}, and this poolbench has {hooks.API_VERSION}")
        # The plugin is alone in the manager while its hooks run, so every class and every fault has a known owner.
        try:
            self._manager.register(origin.module)
            self._manager.check_pending()
            offers = {kind: getattr(self._manager.hook, f"poolbench_{kind}s")() for kind in KINDS}
        finally:
            self._manager.unregister(origin.module)
        registrations = [
            _registration(kind, model, origin) for kind in KINDS for models in offers[kind] for model in models
        ]
        if not registrations:
            raise InputError("it offers nothing: return its classes from a function marked @hookimpl")
        for registration in registrations:
            if registration.model not in self._by_class:
                self._by_class[registration.model] = registration
                self._by_name[registration.kind, registration.name].append(registration)


def _from_package(package: str, version: str, module: str) -> Origin:
    return Origin(package, version, import_module(module))


def _registration(kind: str, model: Any, origin: Origin) -> Registration:
    if not (inspect.isclass(model) and issubclass(model, KINDS[kind])):
        raise InputError(f"poolbench_{kind}s returned {model!r}, which is not a subclass of {KINDS[kind].__name__}")
    if not isinstance(getattr(model, "name", None), str):
        raise InputError(f'{model.__name__} has no name: add name = "..." to the class, without a type')
    if inspect.isabstract(model):
        raise InputError(f"{model.__name__} does not define {', '.join(sorted(model.__abstractmethods__))}")
    return Registration(kind, canonical(model.name), model, origin)


def _clash(registrations: list[Registration]) -> str:
    first, owners = registrations[0], " and ".join(each.origin.name for each in registrations)
    return f"the {first.kind} name {first.name} is claimed by both {owners}: rename or uninstall one"
