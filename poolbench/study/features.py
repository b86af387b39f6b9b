"""Has the workers compute a frozen backbone's features, before the trials that read them train."""

from collections import defaultdict, deque
from collections.abc import Iterable
from functools import partial

from rich.filesize import decimal

from poolbench import leases
from poolbench.fast.backbone.feature_cache import FeatureCache
from poolbench.files import writing
from poolbench.render.blocks import counted
from poolbench.render.progress import Progress
from poolbench.study.dispatch import START_SECONDS, Dispatcher
from poolbench.training.cohort import Cohort

_JOBS_FOR_A_WORKER = 16
"""Enough that all workers finish at about the same time."""
_LEAST_IN_A_JOB = 64
_FEW_IMAGES = 256


def caches_of(cohorts: Iterable[Cohort]) -> list[FeatureCache]:
    readers = defaultdict(list)
    for cohort in cohorts:
        if cohort.backbone and cohort.backbone.is_cached:
            readers[cohort.backbone.key].append(cohort)
    return [FeatureCache(first, tuple(others)) for first, *others in readers.values()]


def size_notice(cache: FeatureCache) -> str:
    images, size = counted(cache.images, "image"), decimal(cache.size)
    return f"The frozen backbone's features of {images} take {size} in {cache.folder.parent}"


def hold(cache: FeatureCache, holder: object) -> None:
    """Check that the cache fits on this machine, and keep it from being pruned for as long as `holder` exists."""
    with writing(cache.folder):
        cache.folder.parent.mkdir(parents=True, exist_ok=True)
        with leases.exclusively(cache.folder.parent):
            cache.folder.mkdir(mode=0o700, exist_ok=True)
            leases.lease(cache.folder, holder)
    cache.check_room()


def compute_features(cache: FeatureCache, dispatcher: Dispatcher, workers: int, progress: Progress) -> None:
    """A job that fails is left to the trials: they compute what is missing, and a fault is then reported as theirs."""
    if not (missing := len(cache.missing())):
        return
    progress.say(size_notice(cache))
    pieces = deque(cache.pieces(max(missing // workers // _JOBS_FOR_A_WORKER, _LEAST_IN_A_JOB)))
    fill, delay = FeatureCache(cache.cohort).fill, START_SECONDS if missing < _FEW_IMAGES else 0
    with progress.counting("Computing features", missing, "images") as advance:
        for piece, _ in dispatcher.results(pieces, lambda each: dispatcher.job(partial(fill, each)), delay=delay):
            advance(len(piece))
