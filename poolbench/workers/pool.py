"""The workers of this machine."""

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Protocol

from poolbench.workers.forking import ForkServer
from poolbench.workers.process import Job, Notice, Worker, ignore


class WorkerPool(Protocol):
    """Somewhere to run jobs. A future gives the job's result, or a `JobFailure`."""

    @property
    def width(self) -> int:
        """How many jobs run at a time."""

    def widen(self, jobs: int) -> None:
        """Get ready for this many jobs at a time, as far as there is room."""

    def submit(self, job: Job, progress: Callable[[float], None], notice: Notice = ignore) -> Future[Any]:
        """`notice` is told of every file that a plugin read, before the future is done."""

    def close(self) -> None: ...


class LocalPool:
    """Starts workers only as they are needed. `first` is one that is already starting."""

    def __init__(self, devices: Sequence[str], first: Worker | None = None) -> None:
        self._devices, self._workers = devices, list[Worker]()
        self._idle = queue.SimpleQueue[int]()
        self._threads = ThreadPoolExecutor(len(devices))
        self._lock, self._closed = threading.Lock(), False
        self._forks = (first and first.forks) or ForkServer()
        if first:
            self._add(first)

    @property
    def width(self) -> int:
        return len(self._workers)

    def widen(self, jobs: int) -> None:
        while self.width < min(jobs, len(self._devices)):
            self._add(Worker(self._forks))

    def submit(self, job: Job, progress: Callable[[float], None], notice: Notice = ignore) -> Future[Any]:
        return self._threads.submit(self._run, job, progress, notice)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for worker in self._workers:
                worker.stop()
            self._forks.close()
        self._threads.shutdown(cancel_futures=True)

    def _add(self, worker: Worker) -> None:
        self._workers.append(worker)
        self._idle.put(self.width - 1)

    def _run(self, job: Job, progress: Callable[[float], None], notice: Notice) -> Any:
        slot = self._idle.get()
        try:
            with self._lock:
                if self._closed:
                    return None
                if not self._workers[slot].is_alive:
                    self._workers[slot] = Worker(self._forks)
            return self._workers[slot].run(job, self._devices[slot], progress, notice)
        finally:
            self._idle.put(slot)
