"""A worker's main program: jobs come in on standard input, and messages go out on standard output."""

import gc
import os
import pickle
import queue
import signal
import sys
import threading
import time
import traceback
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import IO, Any

from poolbench.errors import CaptureError, StorageError, describe, describe_briefly
from poolbench.workers.forking import serve_forks
from poolbench.workers.process import Job, JobFailure

_TICK_SECONDS = 0.25


def _take_pipes() -> tuple[IO[bytes], IO[bytes]]:
    """Move the parent's pipes off standard input and output, so that no other code can touch them.

    On Windows, loading numpy or scipy queries standard input, and hangs while another thread waits to read from it.
    """
    pipes = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    with Path(os.devnull).open("rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    os.dup2(2, 1)  # what a plugin prints is a message, not a result
    return pipes


def _receive(source: IO[bytes], jobs: queue.SimpleQueue[tuple[Job, str]]) -> None:
    """The pipe closes when the parent ends, however it ends, and then so does this process."""
    try:
        while True:
            jobs.put(pickle.load(source))
    finally:
        os._exit(1)


class _Channel:
    """Sends messages to the parent, from any thread."""

    def __init__(self, output: IO[bytes]) -> None:
        self._output, self.last_tick = output, 0.0
        self._lock = threading.Lock()

    def send(self, kind: str, value: Any = None) -> None:
        message = pickle.dumps((kind, value))
        try:
            with self._lock:
                self._output.write(message)
                self._output.flush()
        except BrokenPipeError:
            os._exit(1)

    def tick(self, done: float) -> None:
        if (now := time.monotonic()) - self.last_tick > _TICK_SECONDS:
            self.last_tick = now
            self.send("progress", done)


def failure_of(error: Exception) -> JobFailure:
    """The kind of failure, and its cause with the innermost line outside torch that led to it."""
    if isinstance(error, CaptureError):
        return JobFailure("capture", str(error).partition("\n")[0])
    signs = ("out of memory", "can't allocate memory")
    if isinstance(error, MemoryError) or any(sign in str(error) for sign in signs):
        return JobFailure("memory", f"out of memory ({describe_briefly(error)})")
    frames = traceback.extract_tb(error.__traceback__)
    frame = next(frame for frame in reversed(frames) if "torch" not in Path(frame.filename).parts or frame is frames[0])
    return JobFailure("raised", f"{describe(error)} ({Path(frame.filename).name}:{frame.lineno})")


def _import_training() -> None:
    """Now, while the driver too is importing."""
    gc.disable()  # collecting during the imports only costs time
    for module in ("poolbench.fast.fallback", "poolbench.study.inspection"):
        import_module(module)
    gc.freeze()
    gc.enable()


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    if "--fork" in sys.argv:
        os.dup2(2, 1)  # what an import prints must not reach the command's own output
        _import_training()
        serve_forks()
    from_parent, to_parent = _take_pipes()
    channel, jobs = _Channel(to_parent), queue.SimpleQueue[tuple[Job, str]]()
    threading.Thread(target=_receive, args=[from_parent, jobs], daemon=True).start()
    _import_training()
    from poolbench.plugin.loading import reads

    channel.send("ready")
    with reads.listening(partial(channel.send, "read")):
        _serve(jobs, channel)


def _serve(jobs: queue.SimpleQueue[tuple[Job, str]], channel: _Channel) -> None:
    from poolbench.training import devices
    from poolbench.training.cohort import WorkerContext

    installed = None
    while True:
        job, device = jobs.get()
        channel.last_tick = 0.0
        try:
            if job.plugins != installed:
                for plugin in pickle.loads(job.plugins):
                    plugin.install()
                installed = job.plugins
            channel.send("result", pickle.loads(job.call)(WorkerContext(devices.set_up(device), channel.tick)))
        except StorageError as error:
            channel.send("error", error)
        except Exception as error:
            channel.send("result", failure_of(error))
        sys.stdout.flush()


if __name__ == "__main__":
    main()
