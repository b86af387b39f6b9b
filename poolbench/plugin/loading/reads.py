"""Notices the files that users' code reads, through Python's audit hooks (PEP 578).

A read belongs to the plugin whose code is nearest on the call stack, so `numpy.load` called by a plugin counts.
"""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

from platformdirs import user_cache_path

from poolbench.files import digest, file_digest
from poolbench.plugin.loading import libraries, source_scan

_EVENTS = frozenset({"open", "os.listdir", "os.scandir", "sqlite3.connect", "ctypes.dlopen"})

_READ_FOR_THEMSELVES = (
    *("poolbench.", "importlib.metadata", "linecache", "inspect", "tempfile", "shutil"),
    *("torch._dynamo", "torch._inductor", "triton", "numba"),
)
"""Modules whose reads, such as of a compiler's cache, are not made on behalf of the plugin that called them."""


class Read(NamedTuple):
    owner: str
    """The name of the plugin's top-level module."""
    path: Path
    """A file, or a folder that was listed. It is relative if the plugin gave it relative to the working folder."""
    fingerprint: str | None


@dataclass
class _Owner:
    files: set[str]
    """Its source files, which identify its code where the module's name does not."""
    folder: Path
    to_driver: Callable[[Path], Path]


@dataclass
class _Listener:
    tell: Callable[[Read], None] | None
    told: set[tuple[object, ...]] = field(default_factory=set)
    written: set[Path] = field(default_factory=set)


_owners: dict[str, _Owner] = {}
_listeners: list[_Listener] = []
_hook_state = threading.local()


def watch(owner: str, files: Iterable[Path], folder: Path, copy: tuple[Path, Path] | None = None) -> None:
    """Credit to `owner`, whose code is in `folder`, what its modules and its source `files` read.

    `copy` gives a folder of this machine and the driver's folder that it is a copy of. Reads name the driver's files.
    """

    def to_driver(path: Path) -> Path:
        return copy[1] / path.relative_to(copy[0]) if copy and path.is_relative_to(copy[0]) else path

    _owners.pop(owner, None)  # the latest owner of a file comes last, and wins
    _owners[owner] = _Owner(set(map(str, files)), folder, to_driver)
    _add_hook()


@contextmanager
def listening(tell: Callable[[Read], None] | None) -> Iterator[None]:
    """Report each read to `tell`, in place of any outer listener: once, and again if the file has changed.

    With None, reads go unnoticed.
    """
    _listeners.append(listener := _Listener(tell))
    try:
        yield
    finally:
        _listeners[:] = [other for other in _listeners if other is not listener]


def fingerprint(path: Path) -> str | None:
    """A digest of a file's content, or of the names of a folder's files. None if it cannot be read."""
    with suppress(OSError, ValueError):
        if path.is_dir():
            return digest(sorted(each.name for each in path.iterdir() if each.is_file() and each.name[0] != "."))
        if path.is_file():
            imported = {name.partition(".")[0] for level, name in source_scan.imports(path) if not level}
            return digest([file_digest(path), libraries.versions(imported)])
    return None


def calling_owner(stop_at: tuple[str, ...] = ()) -> str | None:
    """The owner of the nearest plugin code on the call stack, unless a module that starts with `stop_at` is nearer."""
    frame: FrameType | None = sys._getframe(1)
    while frame:
        module = str(frame.f_globals.get("__name__"))
        if (top := module.partition(".")[0]) in _owners:
            return top
        for name, owner in reversed(list(_owners.items())):
            if frame.f_code.co_filename in owner.files:
                return name
        if module.startswith(stop_at) and not module.startswith(__package__):
            return None
        frame = frame.f_back
    return None


@cache
def _add_hook() -> None:
    sys.addaudithook(_audit)


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or not _listeners or getattr(_hook_state, "busy", False):
        return
    _hook_state.busy = True  # taking a fingerprint opens the file too
    try:
        with suppress(OSError, ValueError, IndexError):
            _notice(event, arguments, _listeners[-1])
    finally:
        _hook_state.busy = False


def _notice(event: str, arguments: tuple[Any, ...], listener: _Listener) -> None:
    if not listener.tell or not isinstance(arguments[0], str | bytes | os.PathLike):  # it may be a file descriptor
        return
    is_listing = event in ("os.listdir", "os.scandir")
    # The import system lists every folder that it searches.
    name = calling_owner((*_READ_FOR_THEMSELVES, "importlib._bootstrap") if is_listing else _READ_FOR_THEMSELVES)
    if name is None:
        return
    owner, given = _owners[name], Path(os.fsdecode(arguments[0]))
    if given.parent.name == "__pycache__":
        given = Path(source_from_cache(str(given)))
    path = Path(os.path.normpath(given.absolute()))
    if _belongs_to_the_system(path, owner) or path in listener.written:
        return
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_TRUNC | os.O_EXCL):
        listener.written.add(path)  # what a plugin writes and then reads back is not an input
        return
    status = path.stat() if path.exists() else None
    sighting = (name, path, status and (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    if sighting in listener.told:
        return
    listener.told.add(sighting)
    if path.suffix == ".py":
        owner.files.add(str(given))
    listener.tell(Read(name, owner.to_driver(path) if given.is_absolute() else given, fingerprint(path)))


def _belongs_to_the_system(path: Path, owner: _Owner) -> bool:
    """Libraries are covered by their versions, and their caches and downloads differ from machine to machine."""
    if path.is_relative_to(owner.folder) and libraries.is_installed(path) == libraries.is_installed(owner.folder):
        return False  # the plugin's own files count wherever it lies, but not a virtual environment among them
    caches = [os.environ.get(name) for name in ("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME")]
    folders = ["/proc", "/sys", "/dev", "/etc", "/usr/lib", "/usr/share", *filter(None, caches)]
    folders += map(str, [user_cache_path(), Path("~/.cache").expanduser(), source_scan.POOLBENCH])
    return libraries.is_installed(path) or any(path.is_relative_to(folder) for folder in folders)
