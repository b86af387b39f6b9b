import importlib
import pickle
from contextlib import closing
from functools import partial

import pytest

from poolbench.workers.pool import LocalPool
from poolbench.workers.process import Job


@pytest.fixture
def process_id_job(write, tmp_path, monkeypatch):
    """Makes jobs whose result names the process that ran them."""
    write(
        "calls.py",
        """
        import os
        from types import SimpleNamespace

        def process_id(retires_worker, context):
            return SimpleNamespace(pid=os.getpid(), retires_worker=retires_worker)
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
