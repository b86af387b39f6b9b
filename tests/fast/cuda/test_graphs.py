from types import SimpleNamespace

import pytest
import torch

from poolbench import create_operator
from poolbench.fast import fallback
from poolbench.fast.cuda import capture
from poolbench.operators import poolbench_operators
from poolbench.training import checkpoint, loop

OPERATORS = ["t-max-avg", "stochastic", "gem", {"name": "alpha", "learnable": True}]
STUDIES = {
    "adam": {"architecture": {"name": "lenet5", "dropout": 0.2}, "training": {"learning_rate": [0.001, 0.003]}},
    "stopping": {"training": {"epochs": 4, "learning_rate": [1e-30, 0.01], "early_stopping": 1, "monitor": "loss"}},
    "plateau": {"training": {"epochs": 4, "optimizer": "rmsprop", "schedule": "plateau", "plateau_patience": 1}},
    "speedrun": {
        "architecture": {"name": "speedrun-cnn", "width": 4},
        "augment": {"flip": True, "crop": 2, "rotate": 5},
        "training": {"optimizer": "sgd", "nesterov": True, "schedule": "one-cycle", "precision": "mixed"},
    },
    "batch-norm": {"architecture": {"name": "speedrun-cnn", "width": 4}, "training": {"l2": {"layer": "conv1_1"}}},
}
AWKWARD = """
    import random
    from torch import nn
    from poolbench.plugin import Operator, hookimpl

    class Pool(nn.AvgPool2d):
        calls = 0

        def forward(self, x):
            self.calls += self.training and COUNTS
            return super().forward(x) * (FACTOR)

    class Awkward(Operator):
        name = "awkward"
        def build(self, channels, geometry):
            return Pool(2)

    @hookimpl
    def poolbench_operators():
        return [Awkward]
"""


@pytest.fixture
def study(recipe, stripes):
    recipe |= {"dataset": stripes(train=60, test=12)}

    def study(name):
        training = {"epochs": 2, **STUDIES[name]["training"]}
        return recipe | STUDIES[name] | {"operators": OPERATORS, "baselines": ["max"], "seeds": 1, "training": training}

    return study


def losses(report):
    assert report.ok, [trial.error for trial in report.trials]
    return [
        loss
        for trial in report.trials
        for loss in (trial.metrics["loss"], *(each.train_loss for each in trial.history))
    ]


@pytest.mark.parametrize("name", STUDIES)
def test_captured_equals_uncaptured(name, gpu, graphs, run, study):
    plain = run(study(name) | {"execution": {"capture": False}}, device=gpu, store="plain")
    assert graphs == []
    assert losses(run(study(name), device=gpu)) == pytest.approx(losses(plain), rel=1e-6)
    assert min(graphs) > 3
    assert len(graphs) > (name == "stopping")


def test_cohorts_side_by_side_repeat_and_equal_cohorts_alone(gpu, run, study, numbers, monkeypatch):
    monkeypatch.setattr(loop, "_TURN_STEPS", 2)
    sizes, interleave = [], fallback.interleave
    monkeypatch.setattr(fallback, "interleave", lambda all, device: sizes.append(len(all)) or interleave(all, device))
    together, again = (numbers(run(study("adam") | {"seeds": 2}, device=gpu, store=store)) for store in "ab")
    alone = [numbers(run(study("adam") | {"seeds": [seed]}, device=gpu, store="c")) for seed in range(2)]
    assert sizes == [2, 2, 1, 1]
    assert together == again == alone[0] | alone[1]


def test_a_resumed_study_gives_the_same_numbers(gpu, graphs, run, study, numbers, monkeypatch):
    recipe, save = study("batch-norm") | {"seeds": 2, "execution": {"checkpoint_seconds": 0}}, checkpoint.save
    unbroken = run(recipe, device=gpu, store="unbroken")

    def save_and_stop(*given):
        save(*given)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "save", save_and_stop)
        with pytest.raises(KeyboardInterrupt):
            run(recipe, device=gpu)
    assert numbers(run(recipe, device=gpu)) == numbers(unbroken)
    assert sum(graphs[-2:]) < sum(graphs[:2])


@pytest.mark.parametrize(
    ("factor", "reason"),
    [
        ("1 + 0 * x.max().item()", "it reads values on the host"),
        ("1 + 0 * x[x > 0].sum()", "it reads values on the host"),
        ("1 + self.training * random.random()", "it draws random numbers on the host"),
        ("1 + self.calls // 1000", "it keeps state in operator.calls"),
    ],
)
def test_what_cannot_be_captured_runs_uncaptured_and_apart(factor, reason, gpu, graphs, run, recipe, write, trained):
    plugin = write("awkward.py", AWKWARD.replace("FACTOR", factor).replace("COUNTS", str("calls" in factor)))
    report = run(recipe | {"plugins": [plugin], "operators": ["awkward"], "seeds": 1}, device=gpu)
    assert report.ok
    assert report.settings[0].operators[0].fast_paths["graph"].startswith(reason)
    assert any(note.startswith("With awkward") for note in report.notes)
    assert sorted((len(cohort.trials), "graph" not in cohort.ruled_out) for cohort in trained) == [
        (1, False),
        (2, True),
    ]
    assert len(graphs) == 1


def test_a_graph_that_computes_something_else_is_not_used(gpu, run, recipe, numbers, monkeypatch, capsys):
    plain = run(recipe | {"execution": {"capture": False}}, device=gpu, store="plain")
    monkeypatch.setattr(capture, "record", lambda step, sources: (SimpleNamespace(replay=list, reset=list), step()))
    assert numbers(run(recipe, device=gpu, quiet=False)) == numbers(plain)
    assert "tried again without a CUDA graph: replayed, a step computes something else" in capsys.readouterr().err


BUILT_IN = [each for each in poolbench_operators() if each.name not in ("module", "per-site")]


def test_every_operator_can_be_captured(gpu, graphs, run, recipe, trained):
    names = [each.name for each in BUILT_IN if not each.head_only and each.name != "identity"]
    report = run(recipe | {"operators": names, "baselines": [], "seeds": 1, "training": {"epochs": 1}}, device=gpu)
    assert report.ok
    assert {operator.fast_paths["graph"] for operator in report.settings[0].operators} == {None}
    assert len(graphs) == len(trained)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("architecture", ["lenet5", {"name": "skin-cnn", "input_size": 16, "dropout": 0}])
def test_cuda_agrees_with_the_cpu(run, recipe, architecture):
    recipe |= {"architecture": architecture, "operators": ["t-max-avg", "avg-topk", "softpool", "lip"], "seeds": 1}
    recipe |= {"training": {"epochs": 2, "precision": "float64", "optimizer": "sgd", "learning_rate": 2**-10}}
    assert losses(run(recipe, device="cuda")) == pytest.approx(losses(run(recipe, device="cpu")), rel=1e-7)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", [each.name for each in BUILT_IN])
def test_on_cuda_an_operator_conforms_and_agrees_with_the_cpu(name, cli):
    assert cli("check", name).exit_code == 0
    x, found = torch.randn(8, 16, 12, 12, generator=torch.Generator().manual_seed(0), dtype=torch.float64), []
    for device in ("cpu", "cuda"):
        pool = create_operator(name, channels=16, size=3, stride=2, padding=1).to(device, x.dtype).eval()
        y = pool(source := x.to(device, copy=True).requires_grad_())
        found.append([each.cpu() for each in (y, *torch.autograd.grad(y.square().sum(), [source, *pool.parameters()]))])
    torch.testing.assert_close(*found)
