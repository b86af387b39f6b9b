"""Hands calls to a pool, a few at a time, and gives back their results as they come."""

import math
import pickle
import queue
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from poolbench.study.plugin_files import PluginFiles
from poolbench.training.cohort import WorkerContext
from poolbench.workers.forking import CAN_FORK
from poolbench.workers.pool import WorkerPool
from poolbench.workers.process import Job, JobFailure

Item = TypeVar("Item")
Call = Callable[[WorkerContext], Any]

START_SECONDS = 0 if CAN_FORK else 2.5
"""About what it takes to start a further worker."""


class Dispatcher:
    def __init__(self, pool: WorkerPool, plugins: PluginFiles, timeout: float, say: Callable[[str], None]) -> None:
        self.pool, self._plugins, self._timeout = pool, plugins, timeout
        self._say = say

    def job(self, call: Call, least_timeout: float = 0) -> Job:
        return Job(pickle.dumps(self._plugins.code), pickle.dumps(call), max(self._timeout, least_timeout))

    def results(
        self,
        waiting: deque[Item],
        job: Callable[[Item], Job | None],
        progress: Callable[[Item, float], None] = lambda item, done: None,
        width: float = math.inf,
        delay: float = 0,
    ) -> Iterator[tuple[Item, Any]]:
        """Each item with its result or `JobFailure`. The caller may add to `waiting` meanwhile.

        An item whose job is None is skipped. A job whose worker dies, perhaps killed from outside, gets one more try.
        For `delay` seconds no further worker is started, since starting one takes longer than short work does.
        """
        finished, running = queue.SimpleQueue[Future[Any]](), dict[Future[Any], Item]()
        retried, start = list[Item](), time.monotonic()
        while waiting or running:
            left = start + delay - time.monotonic()
            self.pool.widen(int(min(1 if left > 0 else width, len(waiting) + len(running))))
            while waiting and len(running) < min(width, self.pool.width):
                if work := job(item := waiting.popleft()):
                    future = self.pool.submit(work, partial(progress, item), self._plugins.notice)
                    running[future] = item
                    future.add_done_callback(finished.put)
            if not running:
                continue
            try:
                future = finished.get(timeout=left if left > 0 else None)
            except queue.Empty:
                continue
            item, result = running.pop(future), future.result()
            if isinstance(result, JobFailure) and result.kind == "died" and item not in retried:
                self._say(f"A worker stopped, and its job is tried again: {result.cause}")
                retried.append(item)
                waiting.appendleft(item)
            else:
                yield item, result
