"""Has the workers compute a frozen backbone's features, before the trials that read them train."""

import math
from collections import deque
from collections.abc import Iterable
from functools import partial

from rich.filesize import decimal

from poolbench import leases
from poolbench.fast.backbone.feature_cache import BLOCK, FeatureCache
from poolbench.files import writing
from poolbench.render.blocks import counted
from poolbench.render.progress import Progress
from poolbench.study.dispatch import START_SECONDS, Dispatcher
from poolbench.training.cohort import Cohort

_JOBS_FOR_A_WORKER = 16
"""Enough that all workers finish at about the same time."""
_FEW_IMAGES = 256


def caches_of(cohorts: Iterable[Cohort]) -> list[FeatureCache]:
    caches = (FeatureCache(cohort) for cohort in cohorts if cohort.backbone and cohort.backbone.is_cached)
    return list({cache.folder: cache for cache in caches}.values())


def size_notice(cache: FeatureCache) -> str:
    images, size = counted(cache.images, "image"), decimal(cache.size)
    return f"The frozen backbone's features of {images} take {size} in {cache.folder.parent}"


def hold(cache: FeatureCache, holder: object) -> None:
    """Take the cache's space on this machine, and keep it from being pruned for as long as `holder` exists."""
    with writing(cache.folder):
        cache.folder.parent.mkdir(parents=True, exist_ok=True)
        with leases.exclusively(cache.folder.parent):
            cache.folder.mkdir(mode=0o700, exist_ok=True)
            leases.lease(cache.folder, holder)
    if cache.missing():
        cache.reserve()


def compute_features(cache: FeatureCache, dispatcher: Dispatcher, workers: int, progress: Progress) -> None:
    """A job that fails is left to the trials: they compute what is missing, and a fault is then reported as theirs."""
    if not (blocks := len(cache.missing())):
        return
    progress.say(size_notice(cache))
    pieces = deque(cache.pieces(math.ceil(blocks / workers / _JOBS_FOR_A_WORKER)))
    delay = START_SECONDS if cache.images < _FEW_IMAGES else 0
    with progress.counting("Computing features", min(blocks * BLOCK, cache.images), "images") as advance:
        for piece, _ in dispatcher.results(pieces, lambda each: dispatcher.job(partial(cache.fill, each)), delay=delay):
            advance(len(piece) * BLOCK)
