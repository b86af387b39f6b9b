"""A fast path is broken on purpose. The audit must find it, and the results must still be the plain ones."""

import itertools
import math
from pathlib import Path

import pytest
import torch

from poolbench.fast import audit, fallback
from poolbench.fast.convolutions.dense import Dense
from poolbench.fast.cuda import cpu_check
from poolbench.fast.fusion import layers as fused
from poolbench.fast.fusion.chain import Chain
from poolbench.fast.kernels import launching, routines
from poolbench.fast.stacking import layers, site
from poolbench.fast.stacking.graph import Stack

pytestmark = pytest.mark.usefixtures("kernels_everywhere")


@pytest.fixture
def study(small_study):
    architecture = {"name": "generated", "before": "batch-norm relu", "after": "conv dropout", "input_size": 10}
    plugins = [Path(__file__).with_name("plugins") / "generated.py"]
    return small_study | {"plugins": plugins, "architecture": architecture, "operators": ["t-max-avg", "gem"]}


@pytest.fixture
def unfused(monkeypatch):
    """Sites and dense layers run by themselves, where a test can spoil them."""
    monkeypatch.setattr(fused._Planner, "_add_site", lambda *given: False)
    monkeypatch.setattr(Dense, "pays", lambda *given: False)


@pytest.fixture
def sampled(monkeypatch):
    """Every network counts as heavy, so that most audits take a few images."""
    monkeypatch.setattr(fallback, "_HEAVY_STEP", 0)


def given_up(report):
    return {path for trial in report.trials for path in trial.paths_given_up}


def wrong_gradient(y):
    return y + (y - y.detach()) / 100


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda y: y * 1.001, "the output was off"),
        (wrong_gradient, "the gradient of"),
        (lambda y: y + 0 * torch.rand(()), "other random numbers"),
        (lambda y: y if torch.is_grad_enabled() else y * 2, "in evaluation"),
    ],
)
@pytest.mark.usefixtures("unfused")
def test_a_wrong_kernel_is_given_up_and_stacking_goes_on(spoil, reason, study, same_as_plain, monkeypatch):
    pool = site.pool
    monkeypatch.setattr(site, "pool", lambda *given: spoil(pool(*given)))
    report = same_as_plain(study)
    paths = report.settings[0].operators[0].fast_paths
    assert (given_up(report), paths["stacking"]) == ({"kernels"}, None)
    assert reason in paths["kernels"]
    assert any("started again without kernels" in note and reason in note for note in report.notes)


@pytest.mark.parametrize("factor", [1.001, math.nan])
@pytest.mark.usefixtures("unfused")
def test_a_fault_that_appears_in_a_later_epoch_is_found(factor, study, same_as_plain, monkeypatch):
    pool, calls = site.pool, itertools.count()
    monkeypatch.setattr(site, "pool", lambda *given: pool(*given) * (factor if next(calls) > 10 else 1))
    assert "kernels" in given_up(same_as_plain(study))


@pytest.mark.usefixtures("unfused")
def test_a_nan_between_two_audits_does_not_make_a_trial_diverge(study, same_as_plain, monkeypatch):
    pool, calls = site.pool, itertools.count()
    monkeypatch.setattr(site, "pool", lambda *given: pool(*given) * (math.nan if next(calls) == 4 else 1))
    assert "the trial diverged on it" in same_as_plain(study).notes[0]


@pytest.mark.usefixtures("unfused")
def test_trials_that_are_mixed_up_are_found_though_they_start_alike(study, same_as_plain, monkeypatch):
    def swapped(self, x):
        """Only at the real batch size, which the check before training does not use."""
        return self.multiply(x, self.weight.flip(0) if x.shape[1] == 16 else self.weight)

    monkeypatch.setattr(layers.Linear, "forward", swapped)
    study["training"] |= {"epochs": 1, "learning_rate": 1e-12}
    assert "stacking" in given_up(same_as_plain(study))


@pytest.mark.usefixtures("unfused")
def test_a_wrong_buffer_is_found(study, same_as_plain, monkeypatch):
    forward = layers.BatchNorm.forward
    monkeypatch.setattr(layers.BatchNorm, "forward", lambda self, x: (self.mean.data.mul_(1.1), forward(self, x))[1])
    assert "the buffer" in same_as_plain(study).settings[0].operators[0].fast_paths["stacking"]


def test_a_kernel_that_cannot_be_launched_fails_no_trial(study, same_as_plain, monkeypatch):
    def without_driver(*given):
        raise OSError("libcuda.so cannot be found")

    monkeypatch.setattr(launching, "_built", without_driver)
    routines._recorded.cache_clear()
    assert "libcuda.so cannot be found" in same_as_plain(study).settings[0].operators[0].fast_paths["kernels"]


@pytest.mark.parametrize("heavy_step", [0, math.inf], ids=["sampled", "whole batches"])
def test_the_audit_changes_no_number(heavy_step, study, run, numbers, monkeypatch):
    monkeypatch.setattr(fallback, "_HEAVY_STEP", heavy_step)
    study |= {"operators": ["stochastic", "gem"], "training": {"epochs": 2}}
    audited = run(study)
    monkeypatch.setattr(fallback, "AuditedModel", lambda model, batches, **_: model)
    assert numbers(run(study, store="other")) == numbers(audited)


def test_every_epoch_is_audited_at_the_real_batch_size(study, run, monkeypatch):
    sizes, step = [], audit.Audit.step
    monkeypatch.setattr(audit.Audit, "step", lambda self, x, targets: sizes.append(len(x)) or step(self, x, targets))
    run(study)
    assert sizes.count(16) == 1 + study["training"]["epochs"]


@pytest.mark.usefixtures("sampled")
def test_a_heavy_network_is_audited_in_every_epoch_and_on_a_whole_batch_now_and_then(study, run, monkeypatch):
    sizes, check = [], audit.Audit._check

    def noting(self, compute, images, targets):
        if targets is not None and images.dtype == torch.float64:
            sizes.append(len(images))
        return check(self, compute, images, targets)

    monkeypatch.setattr(audit.Audit, "_check", noting)
    monkeypatch.setattr(audit, "_STEPS_BETWEEN_FULL_AUDITS", 6)
    run(study)
    assert sizes == [16, 2, 16, 2]


@pytest.mark.usefixtures("sampled")
def test_a_few_images_show_a_fault_that_appears_late_in_fused_layers(study, same_as_plain, monkeypatch):
    call, calls = Chain.__call__, itertools.count()

    def spoiled(*given):
        y, moments = call(*given)
        return (wrong_gradient(y) if next(calls) > 40 else y), moments

    monkeypatch.setattr(Chain, "__call__", spoiled)
    assert "convolutions" in given_up(same_as_plain(study))


def test_a_plain_run_reuses_no_fast_result_and_takes_no_fast_path(study, run, trained, monkeypatch):
    run(study)
    trained.clear()
    monkeypatch.delattr(Stack, "forward")
    monkeypatch.delattr(launching, "_built")
    report = run(study, plain=True)
    assert (report.ok, [len(cohort.trials) for cohort in trained]) == (True, [1, 1])
    assert set(report.settings[0].operators[0].fast_paths.values()) == {"the run is plain"}


@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_device_whose_own_gradients_are_wrong_fails_its_trials(is_faulty, study, run, monkeypatch):
    """A second network on the CPU stands in for the one on the GPU."""
    make_model = fallback._make_model

    def twin(trial, device=None):
        made = audit.Twin(trial, device)
        if is_faulty and device is None:
            made.trial.network.sites()["pool"].register_forward_hook(lambda site, x, y: wrong_gradient(y))
        return made

    def checked(cohort, trials, batches):
        cpu_check.check_against_cpu(trials[0], batches)
        return make_model(cohort, trials, batches)

    monkeypatch.setattr(cpu_check, "Twin", twin)
    monkeypatch.setattr(cpu_check, "_checked", set())
    monkeypatch.setattr(fallback, "_make_model", checked)
    (trial,) = run(study | {"operators": ["avg"]}).trials
    assert "differently on the GPU than on the CPU" in trial.error if is_faulty else trial.status == "ok"
