"""Users' code as a study holds it: imported, identified by a digest, and in a form that can be sent to a worker."""

import os
import re
import sys
import tempfile
from collections.abc import Iterable
from contextlib import redirect_stdout, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Protocol

from poolbench.errors import InputError, describe
from poolbench.files import SCRATCH_VARIABLE, digest
from poolbench.plugin.loading import libraries, reads, source_scan
from poolbench.plugin.loading.scope import PREFIX, ImportScope
from poolbench.plugin.loading.source_scan import Dependencies

_LARGEST_SENT_FILE = 16 * 2**20


class UserCode(Protocol):
    """Code that is not poolbench's own."""

    @property
    def name(self) -> str:
        """Its top-level module, which is the owner of its reads."""

    @property
    def title(self) -> str:
        """What the user calls it."""

    @property
    def folder(self) -> Path:
        """The files that it reads are remembered relative to this folder, so that the code can move."""

    @property
    def digest(self) -> str:
        """Covers all that is known before any trial runs: sources, files read on import, and `versions`."""

    @property
    def versions(self) -> dict[str, str]:
        """Of the libraries that it imports."""

    @property
    def fingerprints(self) -> dict[Path, str | None]:
        """Of the files that `digest` covers."""

    def send_along(self, path: Path) -> None:
        """Let a file that the code reads while it runs travel with it, where that is possible."""

    def install(self) -> None:
        """In a worker: make its classes importable, and watch what they read."""


@dataclass
class LocalPlugin:
    """A file or an import path, with the helpers that it imports and the files that it reads."""

    target: Path | str
    folder: Path
    digest: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    fingerprints: dict[Path, str | None] = field(default_factory=dict)
    contents: dict[Path, bytes] = field(default_factory=dict, repr=False)
    """The files that travel with it."""
    homes: dict[str, list[Path]] = field(default_factory=dict)
    """The folders that each top-level helper is imported from."""

    @property
    def name(self) -> str:
        return PREFIX + digest(self.target)[:16]

    @property
    def title(self) -> str:
        return self.target.name if isinstance(self.target, Path) else self.target

    @classmethod
    def read(cls, target: Path | str) -> tuple["LocalPlugin", ModuleType]:
        """Run the code and its helpers afresh."""
        plugin = cls(target, target.parent if isinstance(target, Path) else Path.cwd())
        scope, seen = ImportScope(plugin.name, plugin.folder, {}), list[reads.Read]()
        reads.watch(plugin.name, [], plugin.folder)
        with reads.listening(seen.append):
            module = scope.run_file(target) if isinstance(target, Path) else scope.run_module(target)
        plugin._take_stock(scope, [read.path for read in seen])
        _imported[target] = plugin, module
        return plugin, module

    def is_current(self) -> bool:
        """Whether reading it again would give the same."""
        same_folder = isinstance(self.target, Path) or self.folder == Path.cwd()
        return same_folder and all(reads.fingerprint(path) == known for path, known in self.fingerprints.items())

    def send_along(self, path: Path) -> None:
        # Other files stay where they are, since the code finds them by a path that a copy would not have.
        near = path.suffix == ".py" or path.is_relative_to(self.folder.parent)
        with suppress(OSError):
            if path.is_absolute() and near and path.is_file() and path.stat().st_size <= _LARGEST_SENT_FILE:
                self.contents = {path: path.read_bytes()} | self.contents

    def install(self) -> None:
        """Run the code as it was when it was read, from a copy if this machine lacks it or it has changed since."""
        root = anchor = Path(self.folder.anchor)
        if not all(path.is_file() and path.read_bytes() == content for path, content in self.contents.items()):
            root = self._copy()
        homes = {name: [_below(root, folder) for folder in folders] for name, folders in self.homes.items()}
        scope = ImportScope(self.name, folder := _below(root, self.folder), homes)
        sources = [path for path in self.contents if path.suffix == ".py"]
        reads.watch(self.name, sources, folder, (root, anchor))
        target = self.target
        module = scope.run_file(_below(root, target)) if isinstance(target, Path) else scope.run_module(target)
        _installed[target] = module

    def _take_stock(self, scope: ImportScope, read: list[Path]) -> None:
        helpers: dict[str, ModuleSpec] = {}

        def find(name: str) -> ModuleSpec | None:
            if spec := scope.find_helper(name):
                return helpers.setdefault(name, spec)
            return _unversioned_library(name)

        found = Dependencies(find)
        found.add_files([*scope.files, *(path.absolute() for path in read if path.suffix == ".py" and path.is_file())])
        if isinstance(self.target, str):
            found.add_module(self.target)
        for name, spec in helpers.items():
            folders = [_normal(place.parent) for place in libraries.locations(spec)]
            if folders != [self.folder]:
                self.homes[name] = folders
        self.versions = libraries.versions(found.names - helpers.keys())
        self.fingerprints = _fingerprints(found.files, read)
        self.digest = _digest(self.folder, self.fingerprints, self.versions, self.title)
        for path in self.fingerprints:
            if not path.is_relative_to(source_scan.POOLBENCH):
                self.send_along(path)

    def _copy(self) -> Path:
        """Write the files below a scratch folder, at their full paths, so that relative paths between them hold."""
        root = Path(tempfile.mkdtemp(dir=_scratch()))
        for path, content in self.contents.items():
            _below(root, path).parent.mkdir(parents=True, exist_ok=True)
            _below(root, path).write_bytes(content)
        # Files that did not travel are still found if this machine has them.
        for folder in {self.folder.parent, *(path.parent for path in self.contents)}:
            with suppress(OSError):
                for path in folder.iterdir():
                    if not _below(root, path).exists():
                        _below(root, path).symlink_to(path)
        return root


@dataclass
class InstalledPlugin:
    """A package that was found through its entry point. It does not travel: every machine needs its own copy."""

    name: str
    folder: Path
    digest: str
    versions: dict[str, str]
    fingerprints: dict[Path, str | None]

    @property
    def title(self) -> str:
        return self.name

    @classmethod
    def read(cls, name: str) -> "InstalledPlugin":
        found = Dependencies(_unversioned_library)
        place = _place_of(import_module(name))
        found.add_files(sorted(place.rglob("*.py")) if place.is_dir() else [place])
        versions, fingerprints = libraries.versions(found.names - {name}), _fingerprints(found.files, [])
        folder = place if place.is_dir() else place.parent
        return cls(name, folder, _digest(folder, fingerprints, versions), versions, fingerprints)

    def send_along(self, path: Path) -> None:
        """Nothing of a package travels."""

    def install(self) -> None:
        if spec := libraries.find_library(self.name):
            place = libraries.locations(spec)[0]
            here = place if place.is_dir() else place.parent
            reads.watch(self.name, [], here, (here, self.folder))


_imported: dict[Path | str, tuple[LocalPlugin, ModuleType]] = {}
"""What this process has read from disk."""
_installed: dict[Path | str, ModuleType] = {}
"""What this process, a worker, was sent."""
_provided: dict[Path | str, tuple[UserCode, ModuleType]] = {}
"""Code that has no file, by the name of its module."""


def provide(code: UserCode, module: ModuleType) -> None:
    """Let a module that was made in memory be loaded by its name."""
    _provided[code.name] = code, module


def import_code(target: Path | str) -> ModuleType:
    """The module in a `.py` file (a `Path`) or at an import path (a `str`), with helpers of its own.

    A component that calls this must list `target` in its `user_code`. A worker then gets the code as the study read it.
    """
    return _installed.get(target) or _installed.get(normal_target(target)) or load(target)[1]


def load(target: Path | str) -> tuple[UserCode, ModuleType]:
    """Read the code, unless this process has read it and it has not changed since."""
    if (target := normal_target(target)) in _provided:
        return _provided[target]
    if target in _imported and _imported[target][0].is_current() and _imported[target][0].name in sys.modules:
        return _imported[target]
    if isinstance(target, Path) and not target.is_file():
        raise InputError(f"no file at {target}")
    try:
        with redirect_stdout(sys.stderr):  # standard output is for results
            return LocalPlugin.read(target)
    except (Exception, SystemExit) as error:
        raise InputError(f"{target.name if isinstance(target, Path) else target}: {explain(error)}") from error


def normal_target(target: Path | str) -> Path | str:
    """One spelling for each file, so that its code is loaded once."""
    return target.resolve() if isinstance(target, Path) else target


def explain(error: BaseException) -> str:
    """Why users' code did not load, with its helpers under the names that the user knows."""
    return re.sub(rf"{PREFIX}\w+\.", "", str(error) if isinstance(error, InputError) else describe(error))


def _unversioned_library(name: str) -> ModuleSpec | None:
    """A library whose source can change while its version does not: an editable one, or one without a version."""
    spec = libraries.find_library(name)
    if spec and libraries.versions([name]) and all(map(libraries.is_installed, libraries.locations(spec))):
        return None
    return spec


def _fingerprints(sources: set[Path], read: Iterable[Path]) -> dict[Path, str | None]:
    named = [path for source in sources for path in source_scan.natively_read_files(source)]
    paths = [*map(_normal, [*sources, *named]), *read]
    return {path: reads.fingerprint(path) for path in sorted(paths)}


def _digest(folder: Path, fingerprints: dict[Path, str | None], *more: object) -> str:
    """Files are named from the code's folder, so that moving it changes nothing."""
    files = [
        (path.relative_to(folder).as_posix() if path.is_relative_to(folder) else path.name, known or "")
        for path, known in fingerprints.items()
    ]
    return digest([sorted(files), *more])


def _place_of(module: ModuleType) -> Path:
    return Path(next(iter(getattr(module, "__path__", ())), module.__file__ or ""))


def _normal(path: Path) -> Path:
    """Absolute and without `..`, but with its links kept."""
    return Path(os.path.normpath(path.absolute()))


def _below(root: Path, path: Path) -> Path:
    """Where the absolute `path` lies in a copy of the file system at `root`, which may be the real one."""
    return root / path.relative_to(path.anchor) if root.name else path


def _scratch() -> Path:
    folder = Path(os.environ.get(SCRATCH_VARIABLE) or _temporary_folder().name)
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


@cache
def _temporary_folder() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="poolbench-")
