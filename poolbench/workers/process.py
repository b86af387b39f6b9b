"""One worker process, seen from its parent. Nothing here imports torch, so a worker can start early."""

import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any, Literal

_GRACE = 15.0
"""Extra seconds before a job's first sign of progress, for imports and kernel compilation."""

ENVIRONMENT = {
    # glibc otherwise hands memory back after every step, which costs a fifth of the time.
    "MALLOC_TRIM_THRESHOLD_": str(2**30),
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # fewer page faults
    "OMP_WAIT_POLICY": "PASSIVE",  # spinning threads are ruinous beside other load
    "OPENBLAS_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}


@dataclass(frozen=True)
class Job:
    """A call for a worker. Both fields are pickles, and the second can be read only once the first is installed."""

    plugins: bytes
    call: bytes
    timeout: float
    own_process: bool = False
    """Run in a process that runs no other job, before or after. This is for code that keeps state in globals."""


@dataclass(frozen=True)
class JobFailure:
    kind: Literal["raised", "memory", "capture", "died", "hung"]
    cause: str


class Worker:
    """Runs one job at a time in a child process.

    The process ends after a job that asked for its `own_process`, and after a result whose `retires_worker` attribute
    is true. The worker is then no longer alive, and its owner replaces it.
    """

    def __init__(self) -> None:
        self._lock, self._stopped = threading.Lock(), False
        self._start()

    def _start(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "poolbench.workers.serve"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={**ENVIRONMENT, **os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        )
        self._messages: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._ready = self._used = False
        threading.Thread(target=_listen, args=[self._process.stdout, self._messages], daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def run(self, job: Job, device: str, progress: Callable[[float], None]) -> Any:
        """The job's result, or a `JobFailure`. An error meant for the user is raised."""
        with self._lock:
            if job.own_process and self._used and not self._stopped:
                self._kill()
                self._start()
            self._used = True
        try:
            result = self._exchange(job, device, progress)
        finally:
            if job.own_process:
                self.stop()
        # A CUDA error leaves the process's context unusable.
        if getattr(result, "retires_worker", False) or (isinstance(result, JobFailure) and device != "cpu"):
            self.stop()
        return result

    def _exchange(self, job: Job, device: str, progress: Callable[[float], None]) -> Any:
        """Send the job, and read messages until one of them ends it."""
        assert self._process.stdin
        with suppress(OSError, ValueError):  # a dead worker is noticed below
            pickle.dump((job, device), self._process.stdin)
            self._process.stdin.flush()
        patience = job.timeout + _GRACE
        while True:
            try:  # in short waits, so that time spent suspended is not taken for a hang
                kind, value = self._messages.get(timeout=1)
            except queue.Empty:
                if (patience := patience - self._ready) > 0:
                    continue
                self.stop()
                return JobFailure("hung", f"no progress for {job.timeout:g} s, the limit set by execution.timeout")
            if kind == "ready":
                self._ready = True
            elif kind == "progress":
                patience = job.timeout + 1
                progress(value)
            elif kind == "ended":
                self.stop()
                code = self._process.returncode
                return JobFailure(
                    "died", f"its process died: {signal.strsignal(-code) if code < 0 else f'exit status {code}'}"
                )
            elif kind == "error":
                raise value
            else:
                return value

    def stop(self) -> None:
        """End the process for good. Any thread may call this, also while a job runs."""
        with self._lock:
            self._stopped = True
            self._kill()

    def _kill(self) -> None:
        assert self._process.stdin
        self._process.kill()
        self._process.wait()
        with suppress(OSError):
            self._process.stdin.close()


def _listen(output: IO[bytes], messages: queue.SimpleQueue[tuple[str, Any]]) -> None:
    with output, suppress(EOFError, pickle.UnpicklingError):
        while True:
            messages.put(pickle.load(output))
    messages.put(("ended", None))
