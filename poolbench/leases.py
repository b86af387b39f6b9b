"""Marks a folder of the cache or of a store as in use, so that no other run removes it.

A lease is a lock on a file, which the operating system releases when its process ends, however it ends.
"""

import uuid
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

asked_for: list[Path] = []
"""Each folder that this process has asked to lease, in order."""


@contextmanager
def exclusively(home: Path) -> Iterator[None]:
    """Held while a folder is put in place, leased or removed. A read-only cache has nothing to guard."""
    with ExitStack() as stack:
        with suppress(OSError):
            stack.enter_context(FileLock(home / "cache.lock"))
        yield


def lease(folder: Path, holder: object) -> Callable[[], object] | None:
    """Keep `folder` for as long as `holder` exists, or until the result is called. None if it cannot be written."""
    asked_for.append(folder)
    with suppress(OSError):
        is_leased(folder)  # clears away the leases of killed runs
        path = folder / f"{uuid.uuid4().hex}.lease"
        lock = FileLock(path, thread_local=False)
        lock.acquire()
        return weakref.finalize(holder, _end, lock, path)
    return None


def is_leased(folder: Path) -> bool:
    leased = False
    for path in folder.glob("*.lease"):
        lock = FileLock(path, timeout=0)
        try:
            lock.acquire()
        except OSError:  # filelock's Timeout is one
            leased = True
        else:
            _end(lock, path)
    return leased


def _end(lock: FileLock, path: Path) -> None:
    with suppress(OSError):
        lock.release()
        path.unlink()
