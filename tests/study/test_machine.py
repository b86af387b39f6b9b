import os

import pytest
import torch

from poolbench import InputError
from poolbench.recipe.document import read
from poolbench.recipe.plan import draft_plan
from poolbench.study.machine import local_machine, machine_notes
from poolbench.study.options import Options
from poolbench.training import devices


@pytest.fixture
def three_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda name: "a GPU")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90", "compute_120"])
    capabilities = [(8, 6), (9, 0), (13, 0)]
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda name: capabilities[int(str(name)[-1])])
    return capabilities


def notes(recipe, device="auto"):
    return machine_notes(Options(device), draft_plan(read(recipe, None)), devices.choose(device))


def test_a_gpu_that_torch_has_no_code_for_is_left_out_and_named(three_gpus, recipe):
    three_gpus[1] = (7, 0)
    assert devices.choose("auto") == devices.choose("cuda") == ["cuda:0", "cuda:2"]
    assert ["no code for cuda:1 (a GPU, sm_70)" in note for note in notes(recipe)] == [True]
    with pytest.raises(InputError, match="no code for cuda:1"):
        devices.choose("cuda:1")


def test_with_an_old_driver_auto_takes_the_cpu_and_cuda_is_refused(three_gpus, recipe, monkeypatch):
    def fail(name):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040). Please update it.")

    monkeypatch.setattr(torch.cuda, "get_device_name", fail)
    assert local_machine("auto", 1)[1] == ["cpu"]
    assert ["driver on your system is too old" in note for note in notes(recipe)] == [True]
    with pytest.raises(InputError, match="CUDA cannot start"):
        devices.choose("cuda")


def test_mixed_precision_before_ampere_is_announced(three_gpus, recipe):
    three_gpus[2] = (7, 5)
    mixed = recipe | {"training": {"precision": "mixed"}}
    assert notes(recipe) == notes(mixed, "cuda:0") == []
    assert [note.startswith("cuda:2 has no bfloat16") for note in notes(mixed)] == [True]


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
    assert [(cohort.first.seed, len(cohort.trials)) for cohort in trained] == [(0, 3), (1, 3), (2, 1), (2, 2)]
