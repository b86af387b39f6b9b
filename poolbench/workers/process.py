"""One worker process, seen from its parent. Nothing here imports torch, so a worker can start early."""

import os
import pickle
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Literal

from poolbench.errors import InputError
from poolbench.files import SCRATCH_VARIABLE
from poolbench.workers.forking import CAN_FORK, Forked, ForkServer

if TYPE_CHECKING:  # importing it loads torch, which must not delay the first worker's start
    from poolbench.plugin.loading.reads import Read

Notice = Callable[["Read"], None]
"""Is told of a file that a plugin has read."""

_GRACE = 15.0
"""Extra seconds before a job's first sign of progress, for imports and kernel compilation."""

_START_SECONDS = 600
"""The longest that a process may take to import torch. A cold network file system can need minutes."""

_DASK_TRIM_THRESHOLD = "65536"
"""What Dask's nanny puts in the environment of its workers, and of the program that starts a `LocalCluster`."""

ENVIRONMENT = {
    # glibc otherwise hands memory back after every step, which costs a fifth of the time.
    "MALLOC_TRIM_THRESHOLD_": str(2**32),
    "MALLOC_MMAP_THRESHOLD_": str(2**30),
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",  # fewer page faults
    "OMP_WAIT_POLICY": "PASSIVE",  # spinning threads are ruinous beside other load
    "OPENBLAS_NUM_THREADS": "1",
    "TORCHINDUCTOR_COMPILE_THREADS": "1",
}


def ignore(read: "Read") -> None:
    pass


@dataclass(frozen=True)
class Job:
    """A call for a worker to make."""

    plugins: bytes
    """A pickled list of `UserCode`, which the worker installs first."""
    call: bytes
    """A pickled function of a `WorkerContext`. It may refer to the plugins' classes."""
    timeout: float
    """Seconds without progress after which the job counts as hung."""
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

    def __init__(self, forks: ForkServer | None = None) -> None:
        """With `forks`, the process is a copy of that server's, where the system allows."""
        self.forks, self._lock, self._stopped = forks, threading.Lock(), False
        self._scratch = Path(tempfile.gettempdir(), f"poolbench-{uuid.uuid4().hex}")
        self._start()

    def _start(self) -> None:
        command, environment = [sys.executable, "-P", "-m", "poolbench.workers.serve"], worker_environment()
        self._process: Forked | subprocess.Popen[bytes]
        if self.forks and CAN_FORK:
            self._process = self.forks.fork(command, environment, str(self._scratch))
        else:
            environment[SCRATCH_VARIABLE] = str(self._scratch)
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        self._messages: queue.SimpleQueue[tuple[str, Any]] = queue.SimpleQueue()
        self._ready = self._used = False
        threading.Thread(target=_listen, args=[self._process.stdout, self._messages], daemon=True).start()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def run(self, job: Job, device: str, progress: Callable[[float], None], notice: Notice = ignore) -> Any:
        """The job's result, or a `JobFailure`. An error meant for the user is raised."""
        with self._lock:
            if job.own_process and self._used and not self._stopped:
                self._kill()
                self._start()
            self._used = True
        try:
            result = self._exchange(job, device, progress, notice)
        finally:
            if job.own_process:
                self.stop()
        # A CUDA error leaves the process's context unusable.
        if getattr(result, "retires_worker", False) or (isinstance(result, JobFailure) and device != "cpu"):
            self.stop()
        return result

    def _exchange(self, job: Job, device: str, progress: Callable[[float], None], notice: Notice) -> Any:
        """Send the job, and read messages until one of them ends it."""
        # From a thread, since a large job fills the pipe and a process that hangs on starting never empties it.
        threading.Thread(target=_send, args=[self._process.stdin, (job, device)], daemon=True).start()
        seconds_left = job.timeout + _GRACE if self._ready else _START_SECONDS
        while True:
            try:  # in short waits, so that time spent suspended is not taken for a hang
                kind, value = self._messages.get(timeout=1)
            except queue.Empty:
                if (seconds_left := seconds_left - 1) > 0:
                    continue
                self.stop()
                if not self._ready:
                    raise InputError(
                        f"a worker process did not start within {_START_SECONDS} s:"
                        f' check that `{sys.executable} -c "import torch"` ends'
                    ) from None
                return JobFailure("hung", f"no progress for {job.timeout:g} s, the limit set by execution.timeout")
            if kind == "ready":
                self._ready, seconds_left = True, job.timeout + _GRACE
            elif kind == "progress":
                seconds_left = job.timeout + 1
                progress(value)
            elif kind == "read":
                notice(value)
            elif kind == "ended":
                self.stop()
                code = self._process.returncode or 0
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
        shutil.rmtree(self._scratch, ignore_errors=True)


def worker_environment() -> dict[str, str]:
    """Our settings give way to the user's, but not to Dask's. The worker finds modules where this process does."""
    inherited = dict(os.environ)
    if inherited.get("MALLOC_TRIM_THRESHOLD_") == _DASK_TRIM_THRESHOLD:
        del inherited["MALLOC_TRIM_THRESHOLD_"]
    # Python's own imports pass over anything in `sys.path` that is not a string, such as a `Path`.
    search_path = [folder for folder in sys.path if folder and isinstance(folder, str)]
    return ENVIRONMENT | inherited | {"PYTHONPATH": os.pathsep.join(search_path)}


def _send(pipe: IO[bytes], message: object) -> None:
    with suppress(OSError, ValueError):  # the listener notices a process that has died
        pickle.dump(message, pipe)
        pipe.flush()


def _listen(output: IO[bytes], messages: queue.SimpleQueue[tuple[str, Any]]) -> None:
    with output, suppress(EOFError, pickle.UnpicklingError):
        while True:
            messages.put(pickle.load(output))
    messages.put(("ended", None))
