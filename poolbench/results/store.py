"""Finished work, one small JSON file for each key. Every write is atomic, so runs can share a store."""

import hashlib
import json
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel

from poolbench.errors import InputError
from poolbench.files import remove_stale_drafts, replacing, write_text, writing
from poolbench.results.report import FORMAT, check_format

Model = TypeVar("Model", bound=BaseModel)


class Store:
    """Reading creates nothing; the folder appears with the first write."""

    def __init__(self, folder: Path, warn: Callable[[str], None] = lambda message: None) -> None:
        self.folder, self._warn = folder.expanduser().resolve(), warn
        self._damaged: set[Path] = set()
        self._marker = self.folder / "store.json"
        if self.folder.is_file():
            raise InputError(f"the store {folder} is a file: give a folder")
        with suppress(FileNotFoundError, NotADirectoryError):
            text = self._marker.read_bytes()
            try:
                found = json.loads(text)["format"]
            except (ValueError, TypeError, KeyError):
                found = None  # each record carries the format too
            check_format(found, f"the store {folder}")
        remove_stale_drafts(self.folder / "checkpoints")
        for batch in self.folder.glob("arriving/*.json"):
            self._unpack(batch)

    def has(self, kind: str, key: str) -> bool:
        return self._path(kind, key).exists()

    def get(self, kind: str, key: str, model: type[Model]) -> Model | None:
        path = self._path(kind, key)
        try:
            record = json.loads(path.read_bytes())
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
        self._create()
        batch = self.folder / "arriving" / f"{uuid.uuid4().hex}.json"
        write_text(batch, json.dumps({kind: {key: value.model_dump(mode="json") for key, value in values.items()}}))
        self._unpack(batch)

    def _create(self) -> None:
        if not self._marker.exists():
            if not self.folder.exists():
                write_text(self.folder / ".gitignore", "*\n")
            write_text(self._marker, json.dumps({"format": FORMAT}))

    def checkpoint(self, key: str) -> Path:
        return self.folder / "checkpoints" / f"{key}.npz"

    def weights(self, key: str) -> Path:
        return self.folder / "weights" / f"{key}.npz"

    def put_weights(self, key: str, archive: bytes) -> None:
        with replacing(self.weights(key)) as file:
            file.write(archive)

    def _path(self, kind: str, key: str) -> Path:
        return self.folder / kind / f"{key}.json"

    def _unpack(self, batch: Path) -> None:
        try:
            records = [
                (kind, key, value)
                for kind, values in json.loads(batch.read_bytes()).items()
                for key, value in values.items()
                if (kind + key).isalnum()
            ]
        except FileNotFoundError:  # another run got there first
            return
        except (ValueError, AttributeError):
            self._warn(f"{batch} is damaged: its work will be done again")
            records = []
        for kind, key, value in records:
            record = {"format": FORMAT, "checksum": _checksum(key, value), "value": value}
            write_text(self._path(kind, key), json.dumps(record))
        with writing(batch):
            batch.unlink(missing_ok=True)


def _checksum(key: str, value: object) -> str:
    return hashlib.sha256((key + json.dumps(value)).encode()).hexdigest()[:16]
