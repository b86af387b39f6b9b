"""Starts workers as copies of one process that has already imported torch, which saves each of them seconds.

That process does nothing else, so a copy is as fresh as a new process. Only Linux can fork it safely.
"""

import multiprocessing.connection
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO

from poolbench.files import SCRATCH_VARIABLE

CAN_FORK = sys.platform == "linux"

_NUMBER = struct.Struct("i")
_LONGEST_PATH = 4096


class Forked:
    """A copy, with the part of `subprocess.Popen` that workers need.

    The original writes the copy's process ID, and later its exit status, to the pipe `status`.
    """

    def __init__(self, server: "ForkServer", stdin: int, stdout: int, status: int) -> None:
        self.stdin: IO[bytes] = os.fdopen(stdin, "wb")
        self.stdout: IO[bytes] = os.fdopen(stdout, "rb")
        self.returncode: int | None = None
        self._server, self._status, self._pid = server, os.fdopen(status, "rb", buffering=0), 0
        self._lock = threading.Lock()

    def poll(self, patience: float = 0) -> int | None:
        with self._lock:
            while self.returncode is None and multiprocessing.connection.wait([self._status.fileno()], patience):
                message = self._status.read(_NUMBER.size)
                if message and not self._pid:
                    (self._pid,) = _NUMBER.unpack(message)
                    continue
                if not message:  # the original is gone, and nobody else would report this copy's end
                    self._signal()
                self.returncode = _NUMBER.unpack(message)[0] if message else 1
                self._status.close()
            return self.returncode

    def kill(self) -> None:
        if self.poll() is None:
            self._signal()
            if not self._pid:  # the original is still importing, perhaps for ever
                self._server.close()

    def wait(self) -> None:
        while self.poll(patience=1) is None:
            pass

    def _signal(self) -> None:
        if self._pid:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)


class ForkServer:
    """The parent's handle on the original process, which starts with the first copy that is asked for."""

    def __init__(self) -> None:
        self._running: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._lock = threading.Lock()

    def fork(self, command: Sequence[str], environment: Mapping[str, str], scratch: str) -> Forked:
        """Returns at once. `command` and `environment` serve to start the original."""
        with self._lock:
            if not self._running or self._running[0].poll() is not None:
                self._stop()
                ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
                with theirs:
                    self._running = subprocess.Popen([*command, "--fork"], stdin=theirs.fileno(), env=environment), ours
            (job_reader, job_writer), *outputs = (os.pipe() for _ in range(3))
            given = [job_reader, *(writer for _, writer in outputs)]
            with suppress(OSError):  # if the original has just died, the copy shows as one that died
                socket.send_fds(self._running[1], [os.fsencode(scratch)], given)
            for descriptor in given:
                os.close(descriptor)
            return Forked(self, job_writer, *(reader for reader, _ in outputs))

    def close(self) -> None:
        with self._lock:
            self._stop()

    def _stop(self) -> None:
        if self._running:
            process, requests = self._running
            requests.close()
            process.kill()
            process.wait()
        self._running = None


def serve_forks() -> None:
    """In the original: make a copy for each request on standard input. This returns only in a copy, as a new worker."""
    statuses: dict[int, int] = {}

    def report_ends() -> None:
        for pid in list(statuses):
            if (ended := os.waitpid(pid, os.WNOHANG))[0]:
                _tell(status := statuses.pop(pid), os.waitstatus_to_exitcode(ended[1]))
                os.close(status)

    requests, (wake_reader, wake_writer) = socket.socket(fileno=os.dup(0)), socket.socketpair()
    wake_writer.setblocking(False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(wake_writer.fileno())
    while True:
        if wake_reader in select.select([requests, wake_reader], [], [])[0]:
            wake_reader.recv(_LONGEST_PATH)
            report_ends()
            continue
        scratch, descriptors, _, _ = socket.recv_fds(requests, _LONGEST_PATH, 3)
        if not descriptors:  # the parent has ended
            os._exit(0)
        stdin, stdout, status = descriptors
        if not (pid := os.fork()):
            break
        statuses[pid] = status
        _tell(status, pid)
        os.close(stdin)
        os.close(stdout)
    signal.set_wakeup_fd(-1)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.environ[SCRATCH_VARIABLE] = os.fsdecode(scratch)
    os.dup2(stdin, 0)
    os.dup2(stdout, 1)
    for descriptor in (
        *descriptors,
        *statuses.values(),
        *(each.detach() for each in (requests, wake_reader, wake_writer)),
    ):
        os.close(descriptor)


def _tell(status: int, number: int) -> None:
    with suppress(BrokenPipeError):  # the parent has ended, which the copy sees for itself
        os.write(status, _NUMBER.pack(number))
