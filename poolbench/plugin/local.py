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


@cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="poolbench-")


def _module_name(path: Path) -> str:
    return f"poolbench_local_{digest(path)}"


def _neighbours(folder: Path) -> dict[str, Path]:
    """The imported modules that lie in `folder`."""
    files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in sys.modules.copy().items()}
    return {
        name: Path(file)
        for name, file in files.items()
        if isinstance(file, str) and file.startswith(str(folder)) and name.partition(".")[0] != "poolbench"
        if Path(file)
        in (folder.joinpath(*name.split(".")).with_suffix(".py"), folder.joinpath(*name.split("."), "__init__.py"))
    }


def _execute(path: Path, name: str) -> tuple[ModuleType, list[Path]]:
    """Run the file and the neighbours that it imports afresh, and return those."""
    folder = str(path.parent)
    earlier = {neighbour: sys.modules.pop(neighbour) for neighbour in _neighbours(path.parent)}
    invalidate_caches()
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = str(path)
    search_path, sys.path = sys.path, [*sys.path, folder]
    # Bytecode is judged fresh by size and whole seconds, which would hide a quick edit.
    writes_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
        return module, sorted(_neighbours(path.parent).values())
    finally:
        search_path += [
            entry for entry in sys.path if entry not in (*search_path, folder)
        ]  # the plugin's own additions
        sys.path, sys.dont_write_bytecode = search_path, writes_bytecode
        sys.modules.update(earlier | sys.modules)
