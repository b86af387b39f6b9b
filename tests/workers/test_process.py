import importlib
import pickle
import sys
from contextlib import closing
from functools import partial

import psutil
import pytest

from poolbench import InputError
from poolbench.workers import process
from poolbench.workers.forking import CAN_FORK, ForkServer
from poolbench.workers.pool import LocalPool
from poolbench.workers.process import Job, Worker, worker_environment


@pytest.fixture
def process_id_job(write, tmp_path, monkeypatch):
    """Makes jobs whose result names the process that ran them."""
    write(
        "calls.py",
        """
        import os
        from types import SimpleNamespace

        def die(context):
            os.kill(os.getpid(), 9)

        def process_id(retires_worker, context):
            return SimpleNamespace(pid=os.getpid(), stdin_is_null=os.path.samestat(os.fstat(0), os.stat(os.devnull)),
                                   retires_worker=retires_worker)
        """,
    )
    monkeypatch.syspath_prepend(tmp_path)
    call = importlib.import_module("calls").process_id
    return lambda retires_worker=False, **options: Job(
        pickle.dumps([]), pickle.dumps(partial(call, retires_worker)), 60, **options
    )


def test_a_process_is_reused_unless_a_job_wants_its_own_or_a_result_retires_it(process_id_job):
    job = process_id_job
    with closing(LocalPool(["cpu"])) as pool:
        pool.widen(1)
        jobs = [job(), job(), job(own_process=True), job(retires_worker=True), job()]
        first, second, *others = (pool.submit(each, lambda done: None).result().pid for each in jobs)
    assert first == second
    assert len({first, *others}) == 4


@pytest.mark.skipif(not CAN_FORK, reason="needs Linux")
def test_forked_workers_tell_how_they_died_and_outlive_neither_their_pool_nor_their_original(process_id_job):
    def result(job):
        return pool.submit(job, lambda done: None).result()

    with closing(LocalPool(["cpu"])) as pool:
        pool.widen(1)
        first = result(process_id_job())
        original = psutil.Process(first.pid).parent()
        assert first.stdin_is_null
        assert "Killed" in result(Job(pickle.dumps([]), pickle.dumps(sys.modules["calls"].die), 60)).cause
        second = psutil.Process(result(process_id_job()).pid)
        assert second.parent() == original
        original.kill()
        original.wait(10)
        third = psutil.Process(result(process_id_job()).pid)
        processes = [second, third, third.parent()]
    assert third != second
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in psutil.wait_procs(processes, timeout=1)[1])


def test_a_worker_starts_with_a_path_in_sys_path_and_keeps_its_pipe_off_standard_input(process_id_job, tmp_path):
    sys.path.append(tmp_path)  # the fixture restores it
    worker = Worker()
    try:
        assert worker.run(process_id_job(), "cpu", lambda done: None).stdin_is_null
    finally:
        worker.stop()


@pytest.mark.parametrize("forks", [None, ForkServer()], ids=["started", "forked"])
def test_a_worker_that_hangs_while_it_starts_is_given_up(forks, write, tmp_path, monkeypatch):
    write("llvmlite/__init__.py", "import time\ntime.sleep(600)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(process, "_START_SECONDS", 1)
    worker = Worker(forks)
    with pytest.raises(InputError, match="did not start within 1 s"):
        worker.run(Job(b"", bytes(2**20), 60), "cpu", lambda done: None)
    assert not worker.is_alive


def test_our_malloc_setting_gives_way_to_the_users_but_not_to_dasks(monkeypatch):
    pytest.importorskip("distributed")
    name = "MALLOC_TRIM_THRESHOLD_"
    of_dask = importlib.import_module("dask").config.get("distributed.nanny.pre-spawn-environ")[name]
    monkeypatch.setenv(name, str(of_dask))
    assert worker_environment()[name] == process.ENVIRONMENT[name]
    monkeypatch.setenv(name, "0")
    assert worker_environment()[name] == "0"
