"""What a store and this machine's cache hold, and which studies use each part."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from poolbench import leases
from poolbench.errors import InputError
from poolbench.files import cache_home
from poolbench.results.store import Store
from poolbench.results.studies import USER_SUFFIX, StudyRecord, live_runs

RECORD_KINDS = ("trials", "surveys", "costs", "rounds", "pages")
"""Those that studies claim. The few `reads` stay for good, since any trial of their plugin may rest on them."""
CACHE_KINDS = {"decoded": "decoded data", "features": "features"}

_KEY = re.compile(r"[0-9a-f]{32}")


@dataclass(frozen=True)
class Item:
    """A file or folder that can be freed."""

    kind: str
    """The folder that it lies in."""
    path: Path
    size: int

    @property
    def key(self) -> str:
        return self.path.stem


@dataclass(frozen=True)
class CacheItem(Item):
    in_use: bool
    """By a live run."""
    users: tuple[tuple[Path, str, str], ...]
    """The store, key and name of each study whose latest run used it."""


@dataclass(frozen=True)
class Inventory:
    store: Store
    studies: dict[str, StudyRecord]
    unreadable: list[str]
    """The keys of studies whose record is damaged, so that nobody knows what they use."""
    live: set[str]
    items: list[Item]
    cache: list[CacheItem]

    def used_by(self, studies: list[StudyRecord]) -> list[Item]:
        """A checkpoint is named for a cohort, so it counts for every unfinished study."""
        claimed = defaultdict(set)
        for study in studies:
            for kind, keys in study.keys.items():
                claimed[kind].update(keys)
        claimed["weights"] = claimed["trials"]
        resumable = any(not (study.finished or study.merged) for study in studies)
        return [
            item for item in self.items if item.key in claimed[item.kind] or (resumable and item.kind == "checkpoints")
        ]


def existing_store(folder: Path, warn: Callable[[str], None], read_only: bool = False) -> Store:
    if not (folder.expanduser() / "store.json").is_file():
        raise InputError(f"no store at {folder}: give the folder that holds store.json, which is .poolbench by default")
    return Store(folder, warn, read_only)


def studies_in(store: Store) -> dict[str, StudyRecord]:
    """By key, the latest first."""
    found = {key: study for key in store.keys("studies") if (study := store.get("studies", key, StudyRecord))}
    return dict(sorted(found.items(), key=lambda item: item[1].last_run, reverse=True))


def take_inventory(store: Store) -> Inventory:
    kinds = (*RECORD_KINDS, "weights", "checkpoints")
    items = [Item(kind, path, size_of(path)) for kind in kinds for path in _keyed(store.folder / kind)]
    studies = studies_in(store)
    unreadable = [key for key in store.keys("studies") if key not in studies]
    return Inventory(store, studies, unreadable, live_runs(store), items, list(_cache_items({store.folder: studies})))


def size_of(path: Path) -> int:
    with suppress(OSError):  # a live run may have just removed it
        if path.is_dir() and not path.is_symlink():
            return sum(map(size_of, path.iterdir()))
        status = path.lstat()  # a file of features is sparse
        return min(status.st_size, 512 * getattr(status, "st_blocks", status.st_size))
    return 0


def _keyed(folder: Path) -> list[Path]:
    """Only what poolbench has named, since a user may keep other files there."""
    return sorted(path for path in folder.glob("*") if _KEY.fullmatch(path.stem))


def _cache_items(studies: dict[Path, dict[str, StudyRecord]]) -> Iterator[CacheItem]:
    """All stores on this machine share the cache. `studies` holds those of the stores that have been read."""
    for kind in CACHE_KINDS:
        for folder in (path for path in _keyed(cache_home() / kind) if path.is_dir()):
            for mark in folder.glob(f"*{USER_SUFFIX}"):
                with suppress(OSError, ValueError):
                    store = Path(url2pathname(urlsplit(mark.read_text(encoding="utf-8")).path))
                    if store not in studies:
                        studies[store] = studies_in(Store(store, read_only=True))
            users = tuple(
                (store, key, study.name)
                for store, own in studies.items()
                for key, study in own.items()
                if f"{kind}/{folder.name}" in study.cache
            )
            yield CacheItem(kind, folder, size_of(folder), leases.is_leased(folder), users)
