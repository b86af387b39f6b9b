"""Joins another store's trials to this one's. It only adds, so a live run on either store goes on unharmed."""

import zipfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import RootModel

from poolbench import leases
from poolbench.errors import InputError
from poolbench.files import digest
from poolbench.results.inventory import studies_in
from poolbench.results.store import Store
from poolbench.results.studies import StudyRecord, installed_versions, runs_folder

_AnyRecord = RootModel[dict[str, Any]]
"""Keeps the fields that only another version of poolbench knows."""

_THREADS = 16
"""Copying a record mostly waits for the disk."""


@dataclass(frozen=True)
class Merged:
    added: int
    present: int
    """Trials that the store had already. It keeps its own."""
    damaged: int
    weights: int
    notes: list[str]


def merge(source: Store, target: Store) -> Merged:
    """Timings and checkpoints stay behind, since they belong to the other machine."""
    if source.folder == target.folder:
        raise InputError(f"{source.folder} is the store itself: name the other one, and this one with --store")
    target.require_writable()
    (runs_folder(target) / "merge").mkdir(parents=True, exist_ok=True)
    with leases.exclusively(runs_folder(target)):
        release = leases.lease(runs_folder(target) / "merge", target)
    try:
        return _merge(source, target)
    finally:
        if release:
            release()


def _merge(source: Store, target: Store) -> Merged:
    # Trials are listed first: a live run stores what its plugins read, and claims its trials, before any trial.
    trials, studies = source.keys("trials"), studies_in(source)
    reads, notes = source.keys("reads"), list[str]()
    if clashing := _clashing_reads(source, target):
        refused = {key for key, study in studies.items() if clashing.intersection(study.keys.get("reads", []))}
        notes += [
            f"{studies[key].name} is left out: its plugin is the same as one here, but read a file that differs"
            for key in refused
        ]
        studies = {key: study for key, study in studies.items() if key not in refused}
        trials = sorted({key for study in studies.values() for key in study.keys.get("trials", [])} & set(trials))
        reads = sorted({key for study in studies.values() for key in study.keys.get("reads", [])})
    for key in reads:
        _copy(source, target, "reads", key)
    _add_studies(studies, target)
    with ThreadPoolExecutor(_THREADS) as threads:
        weights = sum(threads.map(partial(_copy_weights, source, target), trials))
        results = list(threads.map(partial(_copy, source, target, "trials"), trials))
    notes += [note for study in studies.values() if (note := _version_note(study))]
    counts = (results.count(each) for each in ("added", "present", "damaged"))
    return Merged(next(counts), next(counts), next(counts), weights, list(dict.fromkeys(notes)))


def _copy(source: Store, target: Store, kind: str, key: str) -> str:
    if target.get(kind, key, _AnyRecord):
        return "present"
    if not (record := source.get(kind, key, _AnyRecord)):
        return "damaged"
    target.put_one(kind, key, record)
    return "added"


def _copy_weights(source: Store, target: Store, key: str) -> bool:
    """Weights come only with their own trial, since ours may have been rounded otherwise."""
    if not source.weights(key).is_file() or target.has("trials", key):
        return False
    try:
        with zipfile.ZipFile(source.weights(key)) as archive:
            if archive.testzip():
                return False
        content = source.weights(key).read_bytes()
    except (OSError, zipfile.BadZipFile):
        return False
    target.put_weights(key, content)
    return True


def _clashing_reads(source: Store, target: Store) -> set[str]:
    """The source's reads whose trials have the same keys as ours, although a file's content differs or is unknown."""
    ours = defaultdict(set)
    for key in target.keys("reads"):
        if read := target.get("reads", key, _AnyRecord):
            ours[_revision(key), read.root["path"]].add(key)
    theirs = {key: source.get("reads", key, _AnyRecord) for key in source.keys("reads")}
    return {
        key
        for key, read in theirs.items()
        if not read or key not in ours.get((_revision(key), read.root["path"]), {key})
    }


def _revision(key: str) -> str:
    """A read's key is its plugin's digest and revision, and then a digest of the read itself."""
    return key[: -len(digest(None))]


def _add_studies(studies: dict[str, StudyRecord], target: Store) -> None:
    """Under keys of their own, so that our next run of the same recipe does not give up their trials."""
    ours = [set(study.keys.get("trials", [])) for study in studies_in(target).values()]
    for key, study in studies.items():
        if (trials := set(study.keys.get("trials", []))) not in ours:
            joined = study.model_copy(update={"merged": True})
            target.put_one("studies", key if study.merged else digest([key, sorted(trials)]), joined)


def _version_note(study: StudyRecord) -> str | None:
    ours = installed_versions()
    others = [f"{name} {version}" for name, version in study.versions.items() if ours.get(name) != version]
    return f"{study.name} ran with {', '.join(others)}: its trials serve only with the same" if others else None
