"""Finished work, one small JSON file for each key. Every write is atomic, so runs can share a store."""

import hashlib
import json
import threading
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from poolbench.errors import InputError, StorageError
from poolbench.files import remove_stale_drafts, replacing, write_text, writing
from poolbench.results.report import FORMAT, check_format

Model = TypeVar("Model", bound=BaseModel)
Batch = dict[str, dict[str, Any]]
"""Records by kind and key."""

_DISPENSABLE = ("pages", "surveys", "costs", "rounds", "studies", "folders")
"""Kinds of record that a run goes on without if the store cannot be written."""


class Store:
    """Reading creates nothing and needs no right to write. The folder appears with the first write."""

    def __init__(
        self, folder: Path, warn: Callable[[str], None] = lambda message: None, read_only: bool = False
    ) -> None:
        self.folder, self._warn = folder.expanduser().resolve(), warn
        self._damaged: set[Path] = set()
        self._marker = self.folder / "store.json"
        self._stranded: dict[Path, Any] = {}
        """Records that a killed run left in `arriving`, and that this run may not move to their place."""
        self._held: list[Batch] = []
        """What `put_when_writing` was given, and is not written yet."""
        self._is_writing = False
        self._lock = threading.Lock()
        if self.folder.is_file():
            raise InputError(f"the store {folder} is a file: give a folder")
        with suppress(FileNotFoundError, NotADirectoryError):
            text = self._marker.read_bytes()
            try:
                found = json.loads(text)["format"]
            except (ValueError, TypeError, KeyError):
                found = None  # each record carries the format too
            check_format(found, f"the store {folder}")
        if not read_only:
            remove_stale_drafts(self.folder / "checkpoints")
        for file in self.folder.glob("arriving/*.json"):
            records = self._records_in(file)
            with suppress(StorageError):
                if not read_only:
                    self._unpack(file, records)
                    continue
            self._stranded |= records

    @property
    def exists(self) -> bool:
        return self._marker.exists()

    def has(self, kind: str, key: str) -> bool:
        return self._path(kind, key) in self._stranded or self._path(kind, key).exists()

    def keys(self, kind: str, prefix: str = "") -> list[str]:
        paths = {*(self.folder / kind).glob("*.json"), *(path for path in self._stranded if path.parent.name == kind)}
        return sorted(path.stem for path in paths if path.stem.startswith(prefix))

    def get(self, kind: str, key: str, model: type[Model]) -> Model | None:
        """The record, or None if it is missing or damaged."""
        path = self._path(kind, key)
        try:
            record = self._stranded.get(path) or json.loads(path.read_bytes())
            check_format(record["format"], path)
            if record["checksum"] != _checksum(key, record["value"]):
                raise ValueError("its checksum is wrong")
            return model.model_validate(record["value"])
        except (FileNotFoundError, NotADirectoryError):
            return None
        except InputError:
            raise
        except (OSError, ValueError, TypeError, KeyError):
            if path not in self._damaged:
                self._damaged.add(path)
                self._warn(f"{path} is damaged: its work will be done again")
            return None

    def put(self, kind: str, values: Mapping[str, BaseModel]) -> None:
        """Store all of `values` or none, so that a killed run never leaves half a cohort."""
        if not values:
            return
        try:
            self._start_writing()
            self._write(_batch(kind, values))
        except StorageError:
            if kind not in _DISPENSABLE:
                raise

    def put_one(self, kind: str, key: str, value: BaseModel) -> None:
        """Store a record that stands alone, with one write where `put` needs two."""
        self._start_writing()
        write_text(self._path(kind, key), json.dumps(_record(key, value.model_dump(mode="json"))))

    def remove(self, kind: str, key: str) -> None:
        self._path(kind, key).unlink(missing_ok=True)

    def put_when_writing(self, kind: str, values: Mapping[str, BaseModel]) -> None:
        """Store `values` before anything else that this run stores, and not at all if it stores nothing else."""
        with self._lock:
            self._held.append(_batch(kind, values))
        if self._is_writing:
            with suppress(StorageError):  # the next `put` tries again, and reports it
                self._start_writing()

    def require_writable(self) -> None:
        """Fail now, and not after training something that cannot be kept."""
        self._start_writing()
        self._write({})

    def checkpoint(self, key: str) -> Path:
        return self.folder / "checkpoints" / f"{key}.npz"

    def weights(self, key: str) -> Path:
        return self.folder / "weights" / f"{key}.npz"

    def put_weights(self, key: str, archive: bytes) -> None:
        with replacing(self.weights(key)) as file:
            file.write(archive)

    def _path(self, kind: str, key: str) -> Path:
        return self.folder / kind / f"{key}.json"

    def _start_writing(self) -> None:
        with self._lock:
            if not self.exists:
                if not self.folder.exists():
                    write_text(self.folder / ".gitignore", "*\n")
                write_text(self._marker, json.dumps({"format": FORMAT}))
            while self._held:
                self._write(self._held[0])
                del self._held[0]
            self._is_writing = True

    def _write(self, batch: Batch) -> None:
        """The batch is first written whole to `arriving`. If this run dies while unpacking it, the next one goes on."""
        file = self.folder / "arriving" / f"{uuid.uuid4().hex}.json"
        write_text(file, json.dumps(batch))
        self._unpack(file, self._records_in(file))

    def _records_in(self, file: Path) -> dict[Path, Any]:
        """Each record of a batch in `arriving`, by the path where it belongs."""
        try:
            return {
                self._path(kind, key): _record(key, value)
                for kind, values in json.loads(file.read_bytes()).items()
                for key, value in values.items()
                if (kind + key).isalnum()
            }
        except FileNotFoundError:  # another run has unpacked it
            return {}
        except (ValueError, AttributeError):
            self._warn(f"{file} is damaged: its work will be done again")
            return {}

    def _unpack(self, file: Path, records: dict[Path, Any]) -> None:
        for path, record in records.items():
            write_text(path, json.dumps(record))
        with writing(file):
            file.unlink(missing_ok=True)


def _batch(kind: str, values: Mapping[str, BaseModel]) -> Batch:
    return {kind: {key: value.model_dump(mode="json") for key, value in values.items()}}


def _record(key: str, value: object) -> dict[str, object]:
    return {"format": FORMAT, "checksum": _checksum(key, value), "value": value}


def _checksum(key: str, value: object) -> str:
    return hashlib.sha256((key + json.dumps(value)).encode()).hexdigest()[:16]
