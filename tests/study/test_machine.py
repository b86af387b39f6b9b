import os

import pytest
import torch

from poolbench import InputError
from poolbench.study.machine import local_machine
from poolbench.training import devices


@pytest.fixture
def three_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda name: "a GPU")


def test_every_gpu_gets_a_worker(three_gpus):
    assert local_machine("auto", None)[1] == ["cuda:0", "cuda:1", "cuda:2"]
    assert local_machine("cuda:2,cuda:0", 3)[1] == ["cuda:2", "cuda:0", "cuda:2"]


@pytest.mark.parametrize("wanted", ["cuda:3", "gpu"])
def test_a_device_that_is_not_there_is_refused(three_gpus, wanted):
    with pytest.raises(InputError, match=f"--device {wanted}"):
        devices.choose(wanted)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs CPU affinity")
def test_cpu_workers_respect_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        assert devices.choose("cpu") == ["cpu"]
    finally:
        os.sched_setaffinity(0, allowed)


def test_the_last_round_of_cohorts_is_divided_among_idle_cores(run, recipe, trained, monkeypatch):
    monkeypatch.setattr(devices, "choose", lambda wanted: ["cpu"] * 2)
    run(recipe | {"seeds": 3}, workers=1)
    assert [(cohort.seed, len(cohort.entrants)) for cohort in trained] == [(0, 3), (1, 3), (2, 1), (2, 2)]
