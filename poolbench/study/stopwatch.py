"""Times calls so that the figures hold on a busy machine, and says when they do not.

The calls take turns in a shuffled order, so that all meet the same load. A block of turns gives each call's best time.
A figure is the median of several blocks, and is steady if those blocks agree.
"""

import random
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import NamedTuple, TypeVar

import torch

from poolbench.training.cohort import WorkerContext

Name = TypeVar("Name")
Call = Callable[[], object]

BLOCKS = 5
MOST_SPREAD = 0.1
_MOST_BLOCKS = 60
_PATIENCE = 1.5
"""Seconds of further blocks, in the hope that unsteady figures settle."""
_GPU_HERTZ = 3e9
"""More than any GPU's clock rate."""


class Figure(NamedTuple):
    value: float
    spread: float
    """The range of the blocks without the one farthest from their median, as a share of the value."""

    @classmethod
    def of(cls, blocks: Sequence[float]) -> "Figure":
        middle = statistics.median(blocks)
        kept = sorted(blocks, key=lambda each: abs(each - middle))[:-1]
        return cls(middle, (max(kept) - min(kept)) / middle)

    @property
    def is_steady(self) -> bool:
        return self.spread <= MOST_SPREAD


def steady_figures(
    calls: Mapping[Name, Call],
    context: WorkerContext,
    against: Mapping[Name, Name] | None = None,
    seconds_each: float = 0.004,
) -> dict[Name, Figure]:
    """Each call's seconds or, for the calls that `against` lists, the ratio to another call's. Unsteady ones too.

    Each call gets about `seconds_each` in a block. A ratio is taken within each block, so that slow drift cancels.
    """
    blocks: list[dict[Name, float]] = []
    for block in _blocks(calls, context, seconds_each):
        blocks.append({name: block[name] / block[other] for name, other in against.items()} if against else block)
        if len(blocks) < BLOCKS:
            deadline = time.monotonic() + _PATIENCE
            continue
        figures = {name: Figure.of([each[name] for each in blocks[-BLOCKS:]]) for name in blocks[-1]}
        if all(each.is_steady for each in figures.values()):
            return figures
        if len(blocks) == _MOST_BLOCKS or time.monotonic() > deadline:
            break
    # Single blocks do not agree, but longer stretches of them still may.
    return {name: _overall([each[name] for each in blocks]) for name in blocks[-1]}


def _overall(blocks: Sequence[float]) -> Figure:
    """From the medians of `BLOCKS` consecutive stretches."""
    bounds = [len(blocks) * each // BLOCKS for each in range(BLOCKS + 1)]
    return Figure.of([statistics.median(blocks[start:end]) for start, end in pairwise(bounds)])


def _blocks(calls: Mapping[Name, Call], context: WorkerContext, seconds_each: float) -> Iterator[dict[Name, float]]:
    order, shuffler = list(calls), random.Random(0)
    for call in calls.values():  # the first call fills caches and chooses algorithms
        call()
    while True:
        best, spent = dict.fromkeys(calls, float("inf")), dict.fromkeys(calls, 0.0)
        while waiting := [name for name in order if spent[name] < seconds_each]:
            shuffler.shuffle(waiting)
            for name in waiting:
                seconds = max(seconds_of(calls[name], context.device), 1e-6)
                best[name], spent[name] = min(best[name], seconds), spent[name] + max(seconds, 1e-4)
                context.tick(0)
        yield best


def seconds_of(call: Call, device: torch.device) -> float:
    """One call's time, without what other programs or the launching of GPU kernels add."""
    return _on_gpu(call, device) if device.type == "cuda" else _on_cpu(call)


def _on_cpu(call: Call) -> float:
    """If the system gave the core to another program meanwhile, this thread's own time counts."""
    interruptions, own_start, start = _interruptions(), time.thread_time(), time.perf_counter()
    call()
    seconds, own_seconds = time.perf_counter() - start, time.thread_time() - own_start
    return min(seconds, own_seconds) if _interruptions() != interruptions and _has_fine_thread_clock() else seconds


def _interruptions() -> int:
    if sys.platform == "win32":
        return 0
    import resource

    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_nivcsw


@cache
def _has_fine_thread_clock() -> bool:
    """Some sandboxes advance it only every 10 ms, whatever resolution they claim."""
    return len({time.thread_time_ns() for _ in range(200)}) > 10


def _on_gpu(call: Call, device: torch.device) -> float:
    """The GPU is kept busy while the call's kernels are queued, so they run back to back between the two events."""
    torch.cuda.synchronize(device)
    before = time.perf_counter()
    call()
    launching = time.perf_counter() - before
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(int(2 * launching * _GPU_HERTZ))
    start.record()
    call()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3
