"""Plugins that are plain files beside a recipe."""

import sys
import tempfile
from dataclasses import dataclass
from functools import cache
from importlib import invalidate_caches
from pathlib import Path
from types import ModuleType

from poolbench.files import digest


@dataclass(frozen=True)
class LocalPlugin:
    """A plugin file and the neighbours that it imports, in a form that can be sent to a worker."""

    path: Path
    sources: tuple[tuple[str, bytes], ...]
    """Each file's name, relative to the plugin's folder, and its content."""

    @classmethod
    def read(cls, path: Path) -> tuple["LocalPlugin", ModuleType]:
        module, neighbours = _execute(path, _module_name(path))
        sources = tuple((str(file.relative_to(path.parent)), file.read_bytes()) for file in [path, *neighbours])
        return cls(path, sources), module

    def install(self) -> None:
        """Make the plugin's classes importable in this process, as they were when it was read."""
        folder = self.path.parent
        if not all((folder / name).is_file() and (folder / name).read_bytes() == text for name, text in self.sources):
            folder = Path(_scratch().name) / digest(self.sources)
            for name, text in self.sources:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(text)
        _execute(folder / self.path.name, _module_name(self.path))


_neighbours: set[str] = set()


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="poolbench-")


def _module_name(path: Path) -> str:
    return f"poolbench_local_{digest(path)}"


def _execute(path: Path, name: str) -> tuple[ModuleType, list[Path]]:
    """Run the file afresh, and find the files beside it that it imported."""
    for stale in _neighbours:
        sys.modules.pop(stale, None)
    _neighbours.clear()
    invalidate_caches()
    before, folder = set(sys.modules), path.parent
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    sys.path.append(str(folder))
    # Bytecode is judged fresh by size and whole seconds, which would hide a quick edit.
    writes_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    finally:
        sys.dont_write_bytecode = writes_bytecode
        sys.path.reverse()
        sys.path.remove(str(folder))
        sys.path.reverse()
    files = []
    for imported in sorted(set(sys.modules) - before - {name}):
        file = Path(vars(sys.modules[imported]).get("__file__") or "")
        stem = folder.joinpath(*imported.split("."))
        if file in (stem.with_suffix(".py"), stem / "__init__.py"):
            _neighbours.add(imported)
            files.append(file)
    return module, files
