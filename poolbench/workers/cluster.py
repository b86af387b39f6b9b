"""Runs jobs on a Dask cluster. Each Dask thread drives a worker process of our own, just as a local run does."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from importlib import metadata
from typing import TYPE_CHECKING, Any

from poolbench.errors import InputError, Problems, StorageError, describe
from poolbench.workers.process import Job, JobFailure, Notice, Worker, ignore

if TYPE_CHECKING:
    from poolbench.plugin.loading.reads import Read

_CONNECT_SECONDS = 10
_WAIT_FOR_WORKERS = 600

_own = threading.local()


@dataclass(frozen=True)
class Requirements:
    """What a Dask worker must have before it trains anything."""

    versions: dict[str, str]
    inventory: Job
    """Returns a digest of each piece of code and data."""
    digests: dict[str, str]
    device: str


def _examine(worker: Worker, requirements: Requirements, notice: Notice = ignore) -> str:
    """On a Dask worker: the device that it will train on. Raises if it would compute something else."""
    from poolbench.training import devices

    theirs = {
        name: next((each.version for each in metadata.distributions(name=name)), "missing")
        for name in requirements.versions
    }
    if wrong := [name for name, version in requirements.versions.items() if theirs[name] != version]:
        raise InputError(
            *(f"has {name} {theirs[name]}, and this machine has {requirements.versions[name]}" for name in wrong)
        )
    device = devices.choose(requirements.device)[0]
    found = worker.run(requirements.inventory, device, lambda done: None, notice)
    if isinstance(found, JobFailure):
        raise InputError(f"lacks the data or a plugin: {found.cause}")
    if wrong := [name for name, mark in requirements.digests.items() if found.get(name) != mark]:
        raise InputError(*(f"has a different copy of {name}" for name in wrong))
    return device


async def _introduce(requirements: Requirements) -> tuple[str, str]:
    """On a Dask worker: its kind of device and its hardware. The event loop must keep answering meanwhile."""

    def introduce() -> tuple[str, str]:
        from poolbench.training import devices

        worker = Worker()
        try:
            device = _examine(worker, requirements)
        finally:
            worker.stop()
        return device.partition(":")[0], devices.hardware(device)

    return await asyncio.to_thread(introduce)


def _run(job: Job, requirements: Requirements) -> tuple[Any, list["Read"]]:
    """On a Dask worker, which may have joined since the others were examined: the result, and what plugins read."""
    reads: list[Read] = []
    admitted = getattr(_own, "requirements", None) == requirements
    if hasattr(_own, "worker") and not admitted:
        _own.worker.stop()  # it holds another run's plugins
    if not (hasattr(_own, "worker") and _own.worker.is_alive):
        _own.worker = Worker()
    if not admitted:
        _own.device, _own.requirements = _examine(_own.worker, requirements, reads.append), requirements
    return _own.worker.run(job, _own.device, lambda done: None, reads.append), reads


class ClusterPool:
    def __init__(self, address: str, say: Callable[[str], None]) -> None:
        try:
            from distributed import Client
        except ImportError as error:
            raise InputError("--scheduler needs Dask: install poolbench with the extra `dask`") from error
        try:
            self._client: Any = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"no Dask scheduler answers at {address}: {error}") from error
        self._say, self.width = say, 1

    def admit(self, requirements: Requirements) -> tuple[str, str]:
        """Examine every worker before anything is trained, and return their kind of device and their hardware."""
        if not self._client.nthreads():
            self._say("Waiting for the cluster's first worker")
            try:
                self._client.wait_for_workers(1, timeout=_WAIT_FOR_WORKERS)
            except TimeoutError as error:
                raise InputError(f"no worker joined the cluster in {_WAIT_FOR_WORKERS} s") from error
        answers, problems = self._client.run(_introduce, requirements, on_error="return"), Problems()
        for address, answer in answers.items():
            if isinstance(answer, BaseException):
                with problems.at(f"the worker {address}"):
                    raise (
                        answer
                        if isinstance(answer, InputError)
                        else InputError(f"cannot run poolbench: {describe(answer)}")
                    )
        problems.stop_if_any()
        kinds, hardware = map(set, zip(*answers.values(), strict=True))
        if len(kinds) > 1:
            raise InputError("some workers have a GPU and some have none: choose with --device")
        self.widen(1)
        self._requirements = replace(requirements, device=kinds.pop())
        return self._requirements.device, "; ".join(sorted(hardware))

    def widen(self, jobs: int) -> None:
        self.width = max(sum(self._client.nthreads().values()), 1)

    def submit(self, job: Job, progress: Callable[[float], None], notice: Notice = ignore) -> Future[Any]:
        result = Future[Any]()

        def finish(remote: Any) -> None:
            try:
                value, reads = remote.result()
                for read in reads:
                    notice(read)
                result.set_result(value)
            except InputError as error:
                result.set_exception(InputError(*(f"a worker that joined later {problem}" for problem in error.args)))
            except StorageError as error:
                result.set_exception(error)
            except BaseException as error:  # Dask gave up on the job, or the run is closing
                result.set_result(JobFailure("died", describe(error)))

        self._client.submit(_run, job, self._requirements, pure=False).add_done_callback(finish)
        return result

    def close(self) -> None:
        self._client.close()
