"""Runs jobs on a Dask cluster. Each Dask thread drives a worker process of our own, just as a local run does."""

import asyncio
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from importlib import metadata
from typing import Any

from poolbench.errors import InputError, Problems, StorageError, describe
from poolbench.workers.process import Fault, Job, Worker

_CONNECT_SECONDS = 10
_WAIT_FOR_WORKERS = 600

_own = threading.local()


def _run(job: Job, device: str) -> Any:
    """On a Dask worker."""
    from poolbench.engine import devices

    if not (hasattr(_own, "worker") and _own.worker.is_alive):
        _own.worker = Worker()
    return _own.worker.run(job, devices.choose(device)[0], lambda done: None)


def _inspect(packages: Sequence[str], device: str, job: Job) -> dict[str, Any]:
    """On a Dask worker: what it has installed, what it would train on, and what `job` finds there."""
    from poolbench.engine import devices

    found: dict[str, Any] = {"versions": {}}
    for package in packages:
        with suppress(metadata.PackageNotFoundError):
            found["versions"][package] = metadata.version(package)
    chosen, worker = devices.choose(device)[0], Worker()
    try:
        found["holdings"] = worker.run(job, chosen, lambda done: None)
    finally:
        worker.stop()
    return found | {"device": chosen.partition(":")[0], "hardware": devices.hardware(chosen)}


async def _inspect_aside(*arguments: Any) -> dict[str, Any]:
    """Off the Dask worker's event loop, which must keep answering the scheduler."""
    return await asyncio.to_thread(_inspect, *arguments)


class ClusterPool:
    def __init__(self, address: str, device: str, say: Callable[[str], None]) -> None:
        try:
            from distributed import Client
        except ImportError as error:
            raise InputError("--scheduler needs Dask: install poolbench with the extra `dask`") from error
        try:
            self._client: Any = Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(f"no Dask scheduler answers at {address}: {error}") from error
        self._device, self._say = device, say
        self._admitted: list[str] = []
        self.width = 1

    def admit(self, versions: Mapping[str, str], job: Job, expected: Mapping[str, str]) -> tuple[str, str]:
        """Check every worker before anything is trained, and return their kind of device and their hardware.

        `job` returns a digest for each piece of code and data. Workers that join later are not used.
        """
        if not self._client.nthreads():
            self._say("Waiting for the cluster's first worker")
            try:
                self._client.wait_for_workers(1, timeout=_WAIT_FOR_WORKERS)
            except TimeoutError as error:
                raise InputError(f"no worker joined the cluster in {_WAIT_FOR_WORKERS} s") from error
        threads, problems = self._client.nthreads(), Problems()
        answers = self._client.run(_inspect_aside, list(versions), self._device, job, on_error="return")
        for address, found in answers.items():
            for problem in _differences(found, versions, expected):
                problems.add(f"the worker {address}", problem)
        problems.stop_if_any()
        if len(kinds := {found["device"] for found in answers.values()}) > 1:
            raise InputError("some workers have a GPU and some have none: choose with --device")
        self._admitted, self.width = list(answers), sum(threads.values())
        return kinds.pop(), "; ".join(sorted({found["hardware"] for found in answers.values()}))

    def widen(self, jobs: int) -> None:
        """The cluster's size is its owner's choice."""

    def submit(self, job: Job, progress: Callable[[float], None]) -> Future[Any]:
        result = Future[Any]()

        def finish(remote: Any) -> None:
            try:
                result.set_result(remote.result())
            except StorageError as error:
                result.set_exception(error)
            except BaseException as error:  # the Dask worker was lost for good, or the run is closing
                result.set_result(Fault("died", describe(error)))

        self._client.submit(_run, job, self._device, pure=False, workers=self._admitted).add_done_callback(finish)
        return result

    def close(self) -> None:
        self._client.close()


def _differences(found: Any, versions: Mapping[str, str], expected: Mapping[str, str]) -> list[str]:
    if isinstance(found, BaseException):
        return [f"cannot run poolbench: {describe(found)}"]
    theirs = found["versions"]
    if wrong := [name for name, version in versions.items() if theirs.get(name) != version]:
        return [f"has {name} {theirs.get(name, 'missing')}, and this machine has {versions[name]}" for name in wrong]
    if isinstance(holdings := found["holdings"], Fault):
        return [f"lacks the data or a plugin: {holdings.cause}"]
    return [f"has a different copy of {name}" for name, mark in expected.items() if holdings.get(name) != mark]
