"""Frees what no study uses any longer."""

import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

from poolbench import leases
from poolbench.errors import InputError, suggestion
from poolbench.files import remove_stale_drafts, writing
from poolbench.results.inventory import RECORD_KINDS, CacheItem, Inventory, Item, take_inventory
from poolbench.results.store import Store
from poolbench.results.studies import runs_folder

SHORT_KEY = 8
"""How much of a study's key is shown, and is enough to name it."""


@dataclass(frozen=True)
class Pruning:
    """What to free."""

    inventory: Inventory
    studies: list[str]
    """The keys of the studies to forget."""
    items: list[Item]
    cache: list[CacheItem]
    whole_cache: bool

    @property
    def size(self) -> int:
        return sum(item.size for item in [*self.items, *self.cache])

    @property
    def is_empty(self) -> bool:
        return not (self.studies or self.items or self.cache)


def chosen_studies(inventory: Inventory, wanted: Sequence[str], older_than: float | None) -> list[str]:
    """The keys of the studies with these names or IDs, and of those that have not run for `older_than` days."""
    now, chosen = datetime.now(UTC), list[str]()
    names = {key: study.name for key, study in inventory.studies.items()} | dict.fromkeys(inventory.unreadable, "")
    for word in wanted:
        if not (keys := [key for key, name in names.items() if word and word in (name, key, key[:SHORT_KEY])]):
            raise InputError(f"--study {word}: the store has no such study: {suggestion(word, set(names.values()))}")
        chosen += keys
    if older_than is not None:
        ages = {key: (now - study.last_run).total_seconds() / 86_400 for key, study in inventory.studies.items()}
        chosen += [key for key, days in ages.items() if days > older_than]
    return list(dict.fromkeys(chosen))


def plan_pruning(inventory: Inventory, forgotten: Sequence[str], whole_cache: bool) -> Pruning:
    """The store is left alone while a run is live, since it may ask for any trial, or while a study is unreadable."""
    items: list[Item] = []
    if inventory.live or not set(inventory.unreadable) <= set(forgotten):
        forgotten = []
    else:
        used = set(inventory.used_by([study for key, study in inventory.studies.items() if key not in forgotten]))
        items = [item for item in inventory.items if item not in used]
    cache = [
        item
        for item in inventory.cache
        if not item.in_use
        if whole_cache or all(store == inventory.store.folder and key in forgotten for store, key, _ in item.users)
    ]
    return Pruning(inventory, list(forgotten), items, cache, whole_cache)


def prune(store: Store, agreed: Pruning) -> Pruning:
    """Free what was agreed on and is still unused, and return that. A run that starts meanwhile waits."""
    with writing(store.folder):
        runs_folder(store).mkdir(exist_ok=True)
        with leases.exclusively(runs_folder(store)):
            now = plan_pruning(take_inventory(store), agreed.studies, agreed.whole_cache)
            paths = {item.path for item in [*agreed.items, *agreed.cache]}
            items, cache = [item for item in now.items if item.path in paths], []
            for key in now.studies:
                store.remove("studies", key)
            for item in items:
                _remove(item)
            for kind in (*RECORD_KINDS, "weights"):
                remove_stale_drafts(store.folder / kind)
        for item in (item for item in now.cache if item.path in paths):
            with leases.exclusively(item.path.parent):
                if not leases.is_leased(item.path):
                    _remove(item)
                    cache.append(item)
    return Pruning(now.inventory, now.studies, items, cache, now.whole_cache)


def _remove(item: Item) -> None:
    if item.path.is_dir() and not item.path.is_symlink():
        shutil.rmtree(item.path)
    else:
        item.path.unlink(missing_ok=True)
