"""Content digests, and writes that either happen whole or not at all."""

import hashlib
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import IO

from platformdirs import user_cache_path

from poolbench.errors import StorageError

SCRATCH_VARIABLE = "POOLBENCH_WORKER_SCRATCH"
"""Names the folder where a worker puts the files that it is sent. Its parent process removes it."""

_DAY = 24 * 3600
_LARGE_FILE = 16 * 2**20


def cache_home() -> Path:
    """Where this machine keeps decoded data and features, for all its stores."""
    return Path(os.environ.get("POOLBENCH_CACHE") or user_cache_path("poolbench")).expanduser()


def digest(value: object) -> str:
    """A name for a JSON-like value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    """A name for a file's content. A large file is read again only once it has changed."""
    status = path.stat()
    if status.st_size < _LARGE_FILE:
        return _content_digest.__wrapped__(path)
    return _content_digest(path.absolute(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@cache
def _content_digest(path: Path, *status: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn a failed write into a message."""
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        cause = error.strerror or error
        raise StorageError(f"cannot write {path}: {cause}. Nothing saved is damaged: fix that and run again") from error


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is complete and on disk."""
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with draft.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
        finally:
            with suppress(OSError):  # the error that matters is the first one
                draft.unlink()


def remove_stale_drafts(folder: Path) -> None:
    """Clear away what killed runs left half written. After a day, no live run can own it."""
    for draft in folder.glob(".*.tmp"):
        with suppress(OSError):
            if time.time() - max(each.stat().st_mtime for each in (draft, *draft.glob("*"))) > _DAY:
                shutil.rmtree(draft) if draft.is_dir() else draft.unlink()


def write_text(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text.encode())
