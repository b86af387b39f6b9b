"""Hands calls to a pool, a few at a time, and gives back their results as they come."""

import math
import pickle
import queue
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, TypeVar

from poolbench.engine.cohort import Context
from poolbench.plugin.local import LocalPlugin
from poolbench.workers.pool import Pool
from poolbench.workers.process import Job

Item = TypeVar("Item")
Call = Callable[[Context], Any]


class Dispatcher:
    def __init__(self, pool: Pool, plugins: Sequence[LocalPlugin], timeout: float) -> None:
        self.pool, self._plugins, self._timeout = pool, pickle.dumps(list(plugins)), timeout

    def job(self, call: Call, least_timeout: float = 0) -> Job:
        return Job(self._plugins, pickle.dumps(call), max(self._timeout, least_timeout))

    def results(
        self,
        waiting: deque[Item],
        job: Callable[[Item], Job | None],
        progress: Callable[[Item, float], None] = lambda item, done: None,
        width: float = math.inf,
    ) -> Iterator[tuple[Item, Any]]:
        """Each item with its result or `Fault`. The caller may add to `waiting` meanwhile; a job of None is skipped."""
        finished, running = queue.SimpleQueue[Future[Any]](), dict[Future[Any], Item]()
        while waiting or running:
            self.pool.widen(int(min(width, len(waiting) + len(running))))
            while waiting and len(running) < min(width, self.pool.width):
                if work := job(item := waiting.popleft()):
                    future = self.pool.submit(work, partial(progress, item))
                    running[future] = item
                    future.add_done_callback(finished.put)
            if running:
                future = finished.get()
                yield running.pop(future), future.result()
