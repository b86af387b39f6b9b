"""Gives each plugin file its own copy of the modules that it imports, other than installed libraries.

Python keeps one module for each name, so two plugins could not both `import formula`. Here each plugin is a package
with a unique name, its helpers are submodules of it, and their `import` statements are redirected into it.
"""

import builtins
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module, invalidate_caches
from importlib.abc import Loader
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from poolbench.plugin.loading import libraries, reads, source_scan

PREFIX = "poolbench_local_"

_scopes: dict[str, "ImportScope"] = {}
_added_folders: set[str] = set()
"""The folders in `sys.path` that some plugin has put there."""


class ImportScope:
    """One plugin's helpers. Creating a scope forgets the modules of an earlier one of the same name."""

    def __init__(self, name: str, folder: Path, homes: Mapping[str, Sequence[Path]]) -> None:
        """`homes` gives the folders to import a top-level helper from, where the driver has found that out."""
        self.name, self._folder, self._homes = name, folder, homes
        self.files: list[Path] = []
        """The source files that have run."""
        self.builtins = {**vars(builtins), "__import__": self._import}
        self._own_name: str | None = None
        self._libraries: set[str] = set()
        _added_folders.intersection_update(sys.path)
        self._original_path = list(sys.path)
        self._added_before: list[str] = []
        self._added_after: list[str] = []
        """What the plugin has added to `sys.path`, before and after the folders that were there."""
        for module in [module for module in list(sys.modules) if module.partition(".")[0] == name]:
            del sys.modules[module]
        sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
        _scopes[name] = self
        if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
            sys.meta_path.insert(0, _Finder())

    def run_file(self, path: Path) -> ModuleType:
        with self._loading():
            root = _package_root(path)
            if root != path.parent and any(level for level, _ in source_scan.imports(path)):
                parts = path.relative_to(root).with_suffix("").parts
                self._homes = {**self._homes, parts[0]: [root]}
                return import_module(".".join([self.name, *parts]).removesuffix(".__init__"))
            self._own_name = path.stem
            name = f"{self.name}.{path.stem.replace('.', '_')}"
            spec = spec_from_file_location(name, path, loader=_HelperLoader(name, str(path), self))
            assert spec
            assert spec.loader
            spec.submodule_search_locations = None  # also for an `__init__.py`
            module = sys.modules[name] = module_from_spec(spec)
            spec.loader.exec_module(module)
            return module

    def run_module(self, name: str) -> ModuleType:
        with self._loading():
            return import_module(f"{self.name}.{name}" if self.is_helper(name.partition(".")[0]) else name)

    def is_helper(self, name: str) -> bool:
        """Whether a top-level name stands for the plugin's own code."""
        if name in sys.stdlib_module_names or name in self._libraries or name.startswith((PREFIX, "__")):
            return False
        if name != self._own_name and f"{self.name}.{name}" in sys.modules:
            return True
        return self.find_helper(name) is not None

    def find_helper(self, name: str) -> ModuleSpec | None:
        """As for a script, the plugin's folder comes before installed libraries."""
        if name in self._homes:
            return PathFinder.find_spec(name, list(map(str, self._homes[name])))
        self._note_added_folders()
        near = [*self._added_before, str(self._folder), *self._added_after]
        spec = PathFinder.find_spec(name, near)
        # Neither a folder without `__init__.py` nor the plugin's own file hides a library of that name.
        hides_library = spec and spec.origin and not libraries.is_installed(spec.origin) and name != self._own_name
        if name == "poolbench" or (not hides_library and libraries.find_library(name)):
            self._libraries.add(name)
            return None
        far = [str(_package_root(self._folder / "__init__.py")), *sys.path, str(Path.cwd())]
        return PathFinder.find_spec(name, near + far)

    def _import(
        self, name: str, globals: Any = None, locals: Any = None, fromlist: Sequence[str] | None = (), level: int = 0
    ) -> ModuleType:
        top = name.partition(".")[0]
        # Compiled code, such as pickle's, passes an empty list, and then looks for the plain name in `sys.modules`.
        if not level and fromlist != [] and self.is_helper(top):
            module = builtins.__import__(f"{self.name}.{name}", globals, locals, fromlist)
            return module if fromlist else sys.modules[f"{self.name}.{top}"]
        if level or name in sys.modules:
            return builtins.__import__(name, globals, locals, fromlist, level)
        path_before = list(sys.path)
        try:
            return builtins.__import__(name, globals, locals, fromlist)
        finally:  # what a library adds to the search path is not the plugin's
            self._original_path += [folder for folder in sys.path if folder not in path_before]

    def _note_added_folders(self) -> None:
        """A folder that is new in `sys.path`, and that no other plugin has put there, is this plugin's."""
        taken = [*self._added_before, *self._added_after, *_added_folders]
        before, after_original = list[str](), False
        for folder in sys.path:
            if folder in self._original_path:
                after_original = True
            elif isinstance(folder, str) and folder not in taken:
                (self._added_after if after_original else before).append(folder)
                _added_folders.add(folder)
        self._added_before[:0] = before

    @contextmanager
    def _loading(self) -> Iterator[None]:
        invalidate_caches()
        _forget_stand_ins()
        # Bytecode is judged fresh by size and whole seconds, which would hide a quick edit.
        writes_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
        try:
            yield
        finally:
            sys.dont_write_bytecode = writes_bytecode
            _forget_stand_ins()
            self._note_added_folders()
            added = [folder for folder in self._added_before + self._added_after if not libraries.is_installed(folder)]
            sys.path[:] = [folder for folder in sys.path if folder not in added]
            _added_folders.difference_update(added)


def _package_root(file: Path) -> Path:
    """The folder that holds the outermost package around a file, or the file's own folder."""
    return next((folder for folder in file.parents if not (folder / "__init__.py").is_file()), file.parent)


class _HelperLoader(SourceFileLoader):
    def __init__(self, name: str, path: str, scope: ImportScope) -> None:
        super().__init__(name, path)
        self._scope = scope

    def get_code(self, fullname: str) -> CodeType:
        """Always from the source, never from cached bytecode."""
        self._scope.files.append(Path(self.path).absolute())
        return compile(self.get_data(self.path), self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._scope.builtins
        super().exec_module(module)


class _StandIn(ModuleType):
    """Stands in `sys.modules` under a helper's plain name, for `importlib.import_module` and for unpickling.

    Its attributes are those of the calling plugin's helper, so plugins that share the name still get their own.
    """

    __slots__ = ("_creator",)
    _creator: ImportScope

    def _helper(self) -> ModuleType:
        scope = _scopes.get(reads.calling_owner() or "")
        if not (scope and scope.is_helper(self.__name__.partition(".")[0])):
            scope = self._creator
        return import_module(f"{scope.name}.{self.__name__}")

    def __getattr__(self, name: str) -> Any:
        helper = self._helper()
        if name == "__all__" and not hasattr(helper, name):  # `import *` would otherwise read our own namespace
            return [each for each in vars(helper) if not each.startswith("_")]
        return getattr(helper, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "_creator" or name.startswith("__"):
            super().__setattr__(name, value)
        elif not isinstance(value, _StandIn):
            setattr(self._helper(), name, value)

    def __dir__(self) -> list[str]:
        return dir(self._helper())


class _StandInLoader(Loader):
    def __init__(self, scope: ImportScope) -> None:
        self._scope = scope

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        import_module(f"{self._scope.name}.{spec.name}")
        module = _StandIn(spec.name)
        module._creator = self._scope
        return module

    def exec_module(self, module: ModuleType) -> None:
        """The helper itself has run already."""


def _forget_stand_ins() -> None:
    for name in [name for name, module in sys.modules.copy().items() if type(module) is _StandIn]:
        del sys.modules[name]


class _Finder:
    """Finds the modules of every scope, and stand-ins for helpers that are imported without an `import` statement."""

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        top, _, rest = fullname.partition(".")
        if scope := _scopes.get(top):
            return self._spec_in(scope, rest, path or [])
        if path is not None and type(sys.modules.get(top)) is not _StandIn:
            return None
        scope = _scopes.get(reads.calling_owner() or "")
        if scope and scope.is_helper(top) and not libraries.find_library(top):
            return self._stand_in_spec(scope, fullname, path)
        return None

    def _spec_in(self, scope: ImportScope, name: str, path: Sequence[str]) -> ModuleSpec | None:
        if not (found := _find_in(scope, name, path if "." in name else None)):
            return None
        fullname, folders = f"{scope.name}.{name}", found.submodule_search_locations
        if not found.origin:  # a folder without `__init__.py`
            spec = ModuleSpec(fullname, None)
            spec.submodule_search_locations = list(folders or [])
            return spec
        loader = _HelperLoader(fullname, found.origin, scope) if type(found.loader) is SourceFileLoader else None
        if loader or Path(found.origin).is_file():
            return spec_from_file_location(fullname, found.origin, loader=loader, submodule_search_locations=folders)
        return PathFinder.find_spec(fullname, [getattr(found.loader, "archive", "")] if "." not in name else path)

    def _stand_in_spec(self, scope: ImportScope, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
        found = _find_in(scope, name, path)
        return found and ModuleSpec(name, _StandInLoader(scope), origin=found.origin)


def _find_in(scope: ImportScope, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    """A top-level helper, or a module in the folders `path` of a helper package."""
    return scope.find_helper(name) if path is None else PathFinder.find_spec(name.rpartition(".")[2], list(path))
