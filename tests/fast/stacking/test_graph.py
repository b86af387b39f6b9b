import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from poolbench.architectures.blocks import SimpleCnn
from poolbench.architectures.resnet import ResNet18
from poolbench.architectures.speedrun import SpeedrunCnn
from poolbench.fast import compilation
from poolbench.fast.buffered_model import BufferedModel
from poolbench.fast.eligibility import examine
from poolbench.fast.fusion import algorithms
from poolbench.network.assembly import NetworkSpec
from poolbench.operators.alpha import Alpha
from poolbench.operators.attention import Universal
from poolbench.operators.soft import SoftPool
from poolbench.operators.standard import AvgTopK, Max
from poolbench.plugin import Architecture, Site
from poolbench.recipe.sections import Pool, Training
from poolbench.training.trial_state import TrialState


class Branching(nn.Module):
    """Written as people write `forward`, with layers that have no stacked form of their own."""

    def __init__(self, outputs, twist):
        super().__init__()
        self.twist, self.site = twist, Site("pool", 2)
        self.first, self.depthwise = nn.Conv2d(3, 4, 3, padding="same"), nn.Conv2d(4, 4, 3, padding=1, groups=4)
        self.norm, self.grad, self.whole = nn.GroupNorm(2, 4), nn.PReLU(), nn.LazyConv2d(6, 4)
        self.dense_norm, self.out = nn.BatchNorm1d(14), nn.Linear(14, outputs)

    def forward(self, x):
        x = self.grad(self.norm(self.first(x - 0.5)))
        x = self.site(F.relu(torch.cat([x, x + self.depthwise(x)], dim=1)))
        x = torch.cat([torch.tanh(self.whole(x)).view(x.size(0), -1), x.mean((2, 3))], 1)
        return self.out(self.twist(self, self.dense_norm(x)))


def branching(twist=lambda module, x: x):
    class Plugin(Architecture):
        name = "branching"

        def build(self, channels, outputs):
            return Branching(outputs, twist)

    return Plugin()


WITH_DROPOUT = branching(lambda module, x: F.dropout(x, 0.5, module.training))


def specs(architecture, operators, side=9):
    return [NetworkSpec(architecture, Pool(), operator, (3, side, side), 5) for operator in operators]


def stack_of(specs, device="cpu", compile=False, own_layers=True):
    """The stacked model, and a second copy of each of its networks. Each has a seed of its own."""
    optimizer = "rmsprop" if device == "meta" else "sgd"
    training = Training(optimizer=optimizer, learning_rate=0.01, batch_size=6, precision="float64")
    stacked, plain = (
        [TrialState(each, training, seed, torch.device(device)) for seed, each in enumerate(specs)] for _ in range(2)
    )
    model = BufferedModel(stacked, ["stacking", "kernels", *["convolutions"] * own_layers, *["compile"] * compile])
    model.start_epoch(0)
    return model, [trial.network.model for trial in plain]


def batch(device="cpu"):
    images = torch.rand(6, 3, 9, 9, generator=torch.Generator().manual_seed(0))
    return images.to(device, torch.float64), torch.eye(6, 5).to(device, torch.float64)


@pytest.mark.parametrize("architecture", [branching(), ResNet18(), SpeedrunCnn(width=4)], ids=lambda each: each.name)
@pytest.mark.usefixtures("kernels_everywhere")
def test_a_stack_computes_and_differentiates_each_trial_as_its_own_module_does(architecture):
    stack, models = stack_of(specs(architecture, [Alpha(), SoftPool()]))
    images, targets = batch()
    for scores, trial, model in zip(stack.step(images, targets), stack.trials, models, strict=True):
        expected = model.train()(images).log_softmax(1)
        (-(expected * targets).sum() / 6).backward()
        torch.testing.assert_close(scores, expected)
        torch.testing.assert_close(
            list(trial.network.model.parameters()), [w - 0.01 * w.grad for w in model.parameters()]
        )


@pytest.mark.usefixtures("kernels_everywhere")
def test_rows_that_no_window_reads_are_not_computed(monkeypatch):
    stack, models = stack_of(specs(SimpleCnn(), [Alpha(), SoftPool()], side=32))
    sizes, choose, images = [], algorithms.choose, torch.rand(6, 3, 32, 32).double()
    monkeypatch.setattr(algorithms, "choose", lambda *given: sizes.append(given[2][:2]) or choose(*given))
    stack.step(images, batch()[1])
    assert sizes[:3] == [(28, 28), (12, 12), (4, 4)]
    for trial, model in zip(stack.trials, models, strict=True):
        (-(model(images).log_softmax(1) * batch()[1]).sum() / 6).backward()
        expected = [w - 0.01 * w.grad for w in model.parameters()]
        torch.testing.assert_close(list(trial.network.model.parameters()), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("twist", "reason"),
    [
        (lambda module, x: F.dropout(x, 0.5, module.training), None),
        (lambda module, x: x if x.sum() > 0 else -x, "values or size in Python"),
        (lambda module, x: x * random.uniform(1, 2) if module.training else x, "random choices"),
        (lambda module, x: x + torch.randn_like(x) * module.training, "random numbers"),
        (lambda module, x: x * module.out.bias[0], "directly"),
    ],
)
def test_what_cannot_be_stacked_safely_is_found(twist, reason):
    found = examine(*specs(branching(twist), [Max()]), for_gpu=False).ruled_out.get("stacking")
    assert reason in found if reason else found is None


def test_what_cannot_be_stacked_trains_alone(run, recipe, write, trained):
    plugin = """
        from torch import nn
        from poolbench.plugin import Architecture, Site, hookimpl

        class Fussy(nn.Sequential):
            def forward(self, x):
                return super().forward(x if x.max() < 2 else x / 255)

        class Plugin(Architecture):
            name = "fussy"
            def build(self, channels, outputs):
                return Fussy(nn.Conv2d(channels, 2, 3), Site("pool", 4), nn.Flatten(), nn.LazyLinear(outputs))

        @hookimpl
        def poolbench_architectures():
            return [Plugin]
    """
    training = {"epochs": 8, "learning_rate": 0.02}
    report = run(
        recipe | {"plugins": [write("fussy.py", plugin)], "architecture": "fussy", "seeds": 1, "training": training}
    )
    assert [len(cohort.trials) for cohort in trained] == [1, 1, 1]
    assert "one trial at a time" in report.notes[0]
    assert min(each.mean for each in report.leaderboard) > 0.9


def test_a_step_never_reads_a_value_from_the_device():
    """The meta device holds no values and does not mix with the CPU."""
    stack, _ = stack_of(specs(WITH_DROPOUT, [Max(), AvgTopK(), SoftPool()]), "meta")
    assert stack.step(*batch("meta")).shape == (3, 6, 5)


@pytest.mark.skipif(not compilation.can_compile("cpu"), reason="needs a C++ compiler")
@pytest.mark.usefixtures("kernels_everywhere")
@pytest.mark.parametrize("own_layers", [True, False], ids=["the operators alone", "the whole network"])
def test_compiling_changes_nothing_beyond_rounding(own_layers, monkeypatch):
    if not own_layers:  # as on a GPU; building C++ for a whole network would take a minute
        whole = torch.compile
        monkeypatch.setattr(torch, "compile", lambda model, **_: whole(model, backend="aot_eager"))

    def steps(compile):
        stack, _ = stack_of(
            specs(WITH_DROPOUT, [AvgTopK(), SoftPool(), Universal()]), compile=compile, own_layers=own_layers
        )
        torch.manual_seed(0)
        return [stack.step(*batch()) for _ in range(3)]

    counters = torch._dynamo.utils.counters
    counters.clear()
    torch.testing.assert_close(steps(True), steps(False), rtol=0, atol=1e-9)
    assert counters["stats"]["unique_graphs"] > 0


def test_by_default_only_long_trainings_on_a_gpu_compile():
    cases = [(1e16, "cuda"), (1e13, "cuda"), (1e16, "cpu")]
    assert [compilation.pays(*case) for case in cases] == [True, False, False]


def test_a_network_too_large_to_share_a_cohort_is_still_told_why_it_does_not_stack():
    (spec,) = specs(branching(lambda module, x: x if x.sum() > 0 else -x), [Max()])
    assert "values or size in Python" in examine(spec, for_gpu=False, is_large=True).ruled_out["stacking"]


def test_without_a_compiler_a_study_still_runs(run, recipe, trained, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert run(recipe | {"execution": {"compile": True}}).ok
    assert {cohort.ruled_out["compile"] for cohort in trained} == {"no compiler is installed"}
