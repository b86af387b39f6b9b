"""Keeps the files that plugins read while they run in their trials' keys.

Such a file is known only once a worker has opened it, which is after the key was made. So a key holds a revision of
the plugin, and the store lists what each revision has read. A run continues a revision whose files are all as they
were, and otherwise starts a new one.
"""

import os
import threading
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel

from poolbench.files import digest
from poolbench.plugin.loading.reads import Read, fingerprint
from poolbench.plugin.local import UserCode
from poolbench.results.store import Store

_REVISION_LENGTH = 16


class _StoredRead(BaseModel, frozen=True):
    """Its key starts with the plugin's digest and the revision."""

    path: str
    beside_code: bool
    """The path starts at the plugin's folder, so that the two can move together."""
    fingerprint: str | None

    def file(self, code: UserCode) -> Path:
        return Path(os.path.normpath(code.folder / self.path) if self.beside_code else self.path)


_LOST = _StoredRead(path="", beside_code=False, fingerprint="lost")
"""Replaces a damaged record. No file matches it, so its revision is never continued."""


class PluginFiles:
    """The users' code that a study's keys cover. Workers are sent it, and report what it reads."""

    def __init__(self, store: Store | None, code: Iterable[UserCode] = ()) -> None:
        """Without a store, the code is only sent."""
        self._store, self._lock = store, threading.Lock()
        self._code: dict[str, UserCode] = {}
        self._revisions: dict[str, str] = {}
        self._known: set[str] = set()
        """The keys of the reads that are stored, or about to be."""
        for each in code:
            self.version(each)

    @property
    def code(self) -> list[UserCode]:
        return list(self._code.values())

    def version(self, code: UserCode) -> str:
        """Stands for the code and all that it uses."""
        if code.name not in self._code:
            self._code[code.name], self._revisions[code.name] = code, self._choose_revision(code)
        return code.digest + self._revisions[code.name]

    def notice(self, read: Read) -> None:
        """Remember a read. It reaches the store before any result that may depend on it."""
        code = self._code.get(read.owner)
        if not (code and self._store) or (read.path, read.fingerprint) in code.fingerprints.items():
            return
        near = read.path.is_absolute() and read.path.is_relative_to(code.folder.parent)
        path = Path(os.path.relpath(read.path, code.folder)) if near else read.path
        record = _StoredRead(path=path.as_posix(), beside_code=near, fingerprint=read.fingerprint)
        key = self.version(code) + digest(record.model_dump())
        with self._lock:
            if key not in self._known:
                self._known.add(key)
                self._store.put_when_writing("reads", {key: record})
                code.send_along(read.path)

    def _choose_revision(self, code: UserCode) -> str:
        if not self._store:
            return ""
        revisions = defaultdict(list)
        for key in self._store.keys("reads", prefix=code.digest):
            if not (record := self._store.get("reads", key, _StoredRead)):
                self._store.put_when_writing("reads", {key: _LOST})
            revisions[key.removeprefix(code.digest)[:_REVISION_LENGTH]].append(record or _LOST)
            self._known.add(key)
        files = {read.file(code) for reads in revisions.values() for read in reads}
        now = {file: fingerprint(file) for file in files}
        for file in files:
            code.send_along(file)
        for revision, reads in revisions.items():
            if all(now[read.file(code)] == read.fingerprint for read in reads):
                return revision
        return digest([list(revisions), sorted(map(str, now.values()))])[:_REVISION_LENGTH]
