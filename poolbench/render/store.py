"""What the `store` commands print."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from rich.filesize import decimal

from poolbench.files import cache_home
from poolbench.render.blocks import Block, Table, counted, listed
from poolbench.results.inventory import CACHE_KINDS, CacheItem, Inventory, Item
from poolbench.results.merging import Merged
from poolbench.results.pruning import SHORT_KEY, Pruning, plan_pruning

_NOUNS = {
    "trials": "trial",
    "weights": "weights file",
    "checkpoints": "checkpoint",
    "surveys": "preflight record",
    "costs": "timing",
    "rounds": "round duration",
    "pages": "saved page",
}


def contents(inventory: Inventory) -> dict[str, Any]:
    """For `--json`. Sizes are in bytes, and what studies share counts for each."""
    studies = []
    for key, study in inventory.studies.items():
        items = inventory.used_by([study])
        state = "merged" if study.merged else "finished" if study.finished else "unfinished"
        studies.append(
            {
                "id": key[:SHORT_KEY],
                **study.model_dump(mode="json", include={"name", "recipe", "last_run", "versions"}),
                "state": "running" if key in inventory.live else state,
                "planned": len(study.keys.get("trials", [])),
                **_totals(items),
            }
        )
    used = set(inventory.used_by(list(inventory.studies.values())))
    cache = [
        {"kind": item.kind, "path": str(item.path), "size": item.size, "in_use": item.in_use, "studies": _users(item)}
        for item in inventory.cache
    ]
    unused = _totals([item for item in inventory.items if item not in used])
    return {
        "store": str(inventory.store.folder),
        **_totals(inventory.items),
        "studies": studies,
        "unused": unused,
        "cache": cache,
    }


def listing(inventory: Inventory) -> list[Block]:
    found, rows, notes = contents(inventory), [], []
    names = [each["name"] for each in found["studies"]]
    for each, study in zip(found["studies"], inventory.studies.values(), strict=True):
        trials = f"{each['trials']:,}" + f" of {each['planned']:,}" * (each["trials"] < each["planned"])
        day = f"{study.last_run.astimezone():%Y-%m-%d}"
        rows.append([study.name, each["id"], each["state"], trials, decimal(each["size"]), day])
        if names.count(study.name) > 1 and study.recipe:
            notes.append(f"{each['id']} is {study.recipe}")
    if found["unused"]["size"]:
        rows.append(["(no study)", "", "", f"{found['unused']['trials']:,}", decimal(found["unused"]["size"]), ""])
    headers = ["study", "ID", "state", "trials", "size", "last run"]
    blocks: list[Block] = [Table(found["store"], headers, rows, "lllrrr", notes=notes)] if rows else []
    total = f"The store holds {counted(found['trials'], 'trial')} in {decimal(found['size'])}."
    if freeable := plan_pruning(inventory, [], whole_cache=False).size:
        total += f" `poolbench store prune` would free {decimal(freeable)}."
    return [*blocks, *_cache_table(inventory.cache), *_obstacles(inventory), total]


def proposal(pruning: Pruning) -> list[Block]:
    """What `prune` is about to free."""
    inventory, by_kind = pruning.inventory, defaultdict(list)
    for item in pruning.items:
        by_kind[item.kind].append(item)
    rows = [[counted(len(items), _NOUNS[kind]), decimal(_size(items))] for kind, items in by_kind.items()]
    blocks: list[Block] = [Table(str(inventory.store.folder), ["no study uses", "size"], rows, "lr")] if rows else []
    names = [
        f"{study.name if (study := inventory.studies.get(key)) else 'damaged'} ({key[:SHORT_KEY]})"
        for key in pruning.studies
    ]
    forgotten = [f"To be forgotten: {listed(names)}."] if names else []
    total = "Nothing to free." if pruning.is_empty else f"This frees {decimal(pruning.size)}."
    return [*forgotten, *blocks, *_cache_table(pruning.cache), *_obstacles(inventory, pruning.studies), total]


def freed(pruning: Pruning) -> str:
    return f"Freed {decimal(pruning.size)}."


def merge_summary(source: str, merged: Merged) -> list[Block]:
    parts = [
        f"added {counted(merged.added, 'trial')}" + f" ({merged.weights:,} with weights)" * bool(merged.weights),
        *[f"{merged.present:,} already here"] * bool(merged.present),
        *[f"{merged.damaged:,} damaged and left out"] * bool(merged.damaged),
    ]
    return [f"From {source}: {'; '.join(parts)}.", *(f"Note: {note}." for note in merged.notes)]


def _cache_table(items: Sequence[CacheItem]) -> list[Table]:
    rows = [
        [
            CACHE_KINDS[item.kind],
            item.key[:SHORT_KEY],
            decimal(item.size),
            ", ".join(["a live run"] * item.in_use + _users(item)) or "no study",
        ]
        for item in items
    ]
    return [Table(str(cache_home()), ["cached", "ID", "size", "used by"], rows, "llrl")] if rows else []


def _obstacles(inventory: Inventory, forgotten: Sequence[str] = ()) -> list[str]:
    damaged = [key[:SHORT_KEY] for key in inventory.unreadable if key not in forgotten]
    return ["A run is using the store, so nothing in it is freed until that ends."] * bool(inventory.live) + [
        f"The record of study {key} is damaged, so nothing in the store is freed. Run that study again, or give"
        f" `prune` --study {key}."
        for key in damaged
    ]


def _users(item: CacheItem) -> list[str]:
    return sorted({name for _, _, name in item.users})


def _totals(items: Sequence[Item]) -> dict[str, int]:
    return {"trials": sum(item.kind == "trials" for item in items), "size": _size(items)}


def _size(items: Sequence[Item]) -> int:
    return sum(item.size for item in items)
