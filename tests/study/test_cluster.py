import os
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from distributed import Client, LocalCluster

import poolbench
from poolbench import InputError

PLUGIN = """
    from poolbench.plugin import WindowOperator, hookimpl

    class Mine(WindowOperator):
        name = "mine"
        def reduce(self, window):
            return window.amax(-1) - window.mean(-1)

    @hookimpl
    def poolbench_operators():
        return [Mine]
"""


@contextmanager
def cluster(*environments):
    """A real scheduler, and a worker process for each environment."""
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with (
        LocalCluster(n_workers=0, protocol="tcp", **options) as scheduler,
        Client(scheduler, set_as_default=False) as client,
    ):
        words = [
            sys.executable,
            "-m",
            "distributed.cli.dask_worker",
            scheduler.scheduler_address,
            "--host",
            "127.0.0.1",
        ]
        words += ["--nthreads", "1", "--no-nanny", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        workers = [subprocess.Popen(words, env=os.environ | each, stderr=subprocess.DEVNULL) for each in environments]
        try:
            client.wait_for_workers(len(workers), timeout=120)
            yield scheduler.scheduler_address, workers
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


def test_a_cluster_that_loses_a_worker_gives_the_numbers_of_a_local_run(recipe, write, numbers):
    plugin = write("code/mine.py", PLUGIN)
    recipe |= {"plugins": [plugin], "operators": ["mine"], "seeds": 6, "training": {"epochs": 6}}
    local = poolbench.run(recipe, store="local", quiet=True)

    def interfere(victim):
        while not list(Path(".poolbench").glob("trials/*.json")):
            time.sleep(0.02)
        victim.kill()

    with cluster({"POOLBENCH_CACHE": "first"}, {"POOLBENCH_CACHE": "second"}) as (address, workers):
        threading.Thread(target=interfere, args=[workers[0]], daemon=True).start()
        remote = poolbench.run(recipe, scheduler=address, quiet=True)
        assert workers[0].poll() == -9
    assert remote.ok
    assert numbers(remote) == numbers(local)


def test_a_worker_with_other_versions_or_without_the_data_is_refused_before_training(
    recipe, write, tmp_path, monkeypatch
):
    dataset = """
        from poolbench.datasets.npz import Npz
        from poolbench.plugin import Dataset, data_home, hookimpl

        class Mine(Dataset):
            name = "mine"
            def load(self):
                return Npz(path=data_home() / "stripes.npz").load()

        @hookimpl
        def poolbench_datasets():
            return [Mine]
    """
    write("other/poolbench-0.0.1.dist-info/METADATA", "Metadata-Version: 2.1\nName: poolbench\nVersion: 0.0.1\n")
    monkeypatch.setenv("POOLBENCH_DATA", str(tmp_path))
    recipe |= {"plugins": [write("mine.py", dataset)], "dataset": "mine"}
    with (
        cluster({"PYTHONPATH": "other"}, {"POOLBENCH_DATA": "empty"}) as (address, _),
        pytest.raises(InputError) as caught,
    ):
        poolbench.run(recipe, scheduler=address, quiet=True)
    assert "has poolbench 0.0.1, and this machine has" in str(caught.value)
    assert "lacks the data or a plugin: InputError: no file at empty/stripes.npz" in str(caught.value)
    assert not Path(".poolbench/trials").exists()
