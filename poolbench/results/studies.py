"""Notes in the store what each study uses, so that `poolbench store` can show it and free the rest."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from pydantic import BaseModel

from poolbench import leases
from poolbench.errors import StorageError
from poolbench.files import cache_home, digest, write_text
from poolbench.results.store import Model, Store

USER_SUFFIX = ".user"
"""A file in a folder of the cache that names a store whose studies have used that folder."""


class StudyRecord(BaseModel):
    """What a study's latest run used."""

    name: str
    recipe: str
    """Its file, from the folder that holds the store, with any overrides. Empty for a mapping."""
    last_run: datetime
    finished: bool
    versions: dict[str, str]
    keys: dict[str, list[str]]
    """Of the records that it read, wrote or asked for, by kind."""
    cache: list[str] = []
    """Folders of decoded data and of features, from the cache's own."""
    merged: bool = False
    """It came from another store."""


def installed_versions() -> dict[str, str]:
    """Stored trials serve only where these are the same."""
    return {name: metadata.version(name).partition("+")[0] for name in ("poolbench", "torch", "numpy", "scikit-learn")}


def runs_folder(store: Store) -> Path:
    """Holds a folder for each study, in which a live run has a lease."""
    return store.folder / "runs"


def live_runs(store: Store) -> set[str]:
    """The keys of the studies that are running."""
    return {folder.name for folder in runs_folder(store).glob("*/") if leases.is_leased(folder)}


class StudyStore(Store):
    """The store as one run holds it: marked as in use until `close`, and noting every key that the run touches."""

    def __init__(
        self, folder: Path, warn: Callable[[str], None], name: str, file: Path | None, variation: Mapping[str, object]
    ) -> None:
        """A study is a recipe's `file` and a `variation`: the overrides, or all the values if there is no file."""
        super().__init__(folder, warn)
        shown = [_relative(file, self.folder.parent), *(f"{key}={value}" for key, value in variation.items())]
        self._name, self._recipe = name, " ".join(shown) if file else ""
        self._key = digest([name, shown])
        self._touched: dict[str, set[str]] = defaultdict(set)
        self._earlier_leases = len(leases.asked_for)
        self._lease: Callable[[], object] | None = None
        self._mark_in_use()

    def get(self, kind: str, key: str, model: type[Model]) -> Model | None:
        self._touched[kind].add(key)
        return super().get(kind, key, model)

    def put(self, kind: str, values: Mapping[str, BaseModel]) -> None:
        self._touched[kind].update(values)
        super().put(kind, values)
        self._mark_in_use()

    def put_when_writing(self, kind: str, values: Mapping[str, BaseModel]) -> None:
        self._touched[kind].update(values)
        super().put_when_writing(kind, values)

    def weights(self, key: str) -> Path:
        self._touched["trials"].add(key)
        return super().weights(key)

    def require_writable(self) -> None:
        """Training is about to start. The study claims its trials now, since the run may be killed."""
        super().require_writable()
        self._mark_in_use()
        self.record(finished=False)

    def record(self, finished: bool) -> None:
        """An unfinished run adds to what the study used before, and a finished one replaces it."""
        keys = {kind: set(own) for kind, own in list(self._touched.items())}
        if not finished and (before := super().get("studies", self._key, StudyRecord)):
            for kind, own in before.keys.items():
                keys.setdefault(kind, set()).update(own)
        cached = {folder for folder in leases.asked_for[self._earlier_leases :] if folder.parent.parent == cache_home()}
        record = StudyRecord(
            name=self._name,
            recipe=self._recipe,
            last_run=datetime.now(UTC),
            finished=finished,
            versions=installed_versions(),
            keys={kind: sorted(own) for kind, own in keys.items()},
            cache=sorted(folder.relative_to(cache_home()).as_posix() for folder in cached),
        )
        super().put("studies", {self._key: record})
        for folder in cached:
            with suppress(StorageError):  # a read-only cache cannot be pruned either
                if not (mark := folder / f"{digest(self.folder)}{USER_SUFFIX}").exists():
                    write_text(mark, self.folder.as_uri())

    def close(self) -> None:
        if self._lease:
            self._lease()

    def _mark_in_use(self) -> None:
        """A store that does not exist yet has nothing to protect, and a dry run must not create it."""
        if self._lease or not self.exists:
            return
        with suppress(OSError):
            (runs_folder(self) / self._key).mkdir(parents=True, exist_ok=True)
            with leases.exclusively(runs_folder(self)):
                self._lease = leases.lease(runs_folder(self) / self._key, self)


def _relative(file: Path | None, start: Path) -> str:
    try:
        return Path(os.path.relpath(file, start)).as_posix() if file else ""
    except ValueError:  # on another drive
        return str(file)
