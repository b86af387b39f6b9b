import pytest
import torch
import torch.nn.functional as F
from torch import nn

from poolbench.conformance import assert_conforms, check, kernel_checks, module_checks, value_checks
from poolbench.conformance.findings import run_checks
from poolbench.conformance.operator_under_test import OperatorUnderTest
from poolbench.fast.kernels import shortcut
from poolbench.operators import poolbench_operators
from poolbench.operators.alpha import Alpha
from poolbench.plugin import Operator, WindowOperator


@pytest.mark.parametrize(
    "operator",
    [
        *(model() for model in poolbench_operators() if model.name not in ("module", "per-site")),
        Alpha(learnable=True, per="channel"),
    ],
    ids=lambda each: each.name,
)
def test_every_built_in_conforms_compiles_and_never_waits_for_the_device(operator):
    assert [finding for finding in check(operator) if finding.status != "pass"] == []


def reduction(function, start=None):
    class Broken(WindowOperator):
        name = "broken"

        def weights(self, channels):
            return start or {}

        def reduce(self, window, **weights):
            return function(window, **weights)

    return Broken()


def module(function, state=None):
    class Layer(nn.Module):
        def __init__(self, geometry):
            super().__init__()
            self.geometry, self.state = geometry, state() if state else None

        def forward(self, x):
            return function(self, x)

    class Broken(Operator):
        name = "broken"

        def build(self, channels, geometry):
            return Layer(geometry)

    return Broken()


def mean(self, x):
    return self.geometry.reduce(x, lambda window: window.mean(-1))


def zero_padded(self, x):
    g = self.geometry
    return F.max_pool2d(F.pad(x, [g.padding] * 4), g.size, g.stride) if g.size else mean(self, x)


def overhanging(self, x):
    g = self.geometry
    if not (g.ceil_mode and g.padding):
        return mean(self, x)
    return F.max_pool2d(F.pad(x, [g.padding] * 4, value=-torch.inf), g.size, g.stride, ceil_mode=True)


class HalfGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient / 2


BROKEN = [
    ("builds", reduction(lambda w: w.mean(7))),
    ("samples-apart", reduction(lambda w: w.mean(-1) / w.abs().amax((0, 2, 3, 4))[:, None, None])),
    ("channels-apart", reduction(lambda w: (w * w.sum(1, keepdim=True).softmax(-1)).sum(-1))),
    ("shape", module(lambda self, x: F.max_pool2d(x, self.geometry.size or 2))),
    ("overflow", reduction(lambda w: (w * w.exp()).sum(-1) / w.exp().sum(-1))),
    ("finite", reduction(lambda w: w.square().mean(-1).sqrt())),
    ("finite", reduction(lambda w: w.pow(1.5).mean(-1))),
    ("one-value", reduction(lambda w: w.std(-1))),
    ("padding", module(zero_padded)),
    ("empty-windows", module(overhanging)),
    ("gradient", reduction(lambda w: HalfGradient.apply(w).mean(-1))),
    ("weights-train", module(lambda self, x: mean(self, nn.Conv2d(3, 3, 1, groups=3)(x)))),
    ("weights-train", reduction(lambda w, gain: w.mean(-1) * gain.detach(), {"gain": torch.ones(1)})),
    ("steady-in-evaluation", reduction(lambda w: F.dropout(w).mean(-1))),
    ("input-intact", module(lambda self, x: mean(self, x.relu_()))),
    ("any-layout", module(lambda self, x: mean(self, x.as_strided(x.shape, torch.empty(x.shape).stride())))),
    ("any-layout", module(lambda self, x: mean(self, x.view(len(x), -1).view(x.shape)))),
    ("dtypes", reduction(lambda w: w.float().mean(-1))),
    ("devices", reduction(lambda w: (w * torch.ones(w.shape[-1])).mean(-1))),
    ("state-dict", module(lambda self, x: mean(self, x) * self.state, state=lambda: torch.rand(()).item())),
]


@pytest.mark.parametrize(("name", "operator"), BROKEN, ids=[name for name, _ in BROKEN])
def test_each_kind_of_fault_is_caught_and_shown_on_an_input(name, operator):
    checks = [each for each in value_checks.CHECKS + module_checks.CHECKS if each.__name__ == name.replace("-", "_")]
    (finding,) = run_checks(checks, OperatorUnderTest(operator))
    assert finding.status == "fail"
    assert "size=" in finding.message or "8×8" in finding.message
    assert finding.message.startswith("It raised") == (name == "builds")


def reshaping(self, x):
    """It takes every window to be full, and divides by the window's sum."""
    size = self.geometry.size
    windows = x.reshape(*x.shape[:2], x.shape[2] // size, size, x.shape[3] // size, size)
    return windows.square().sum((3, 5)) / windows.abs().sum((3, 5))


@pytest.mark.parametrize(
    ("operator", "failed"),
    [
        (module(reshaping), ["shape", "finite"]),
        (reduction(lambda w: w.std(-1)), ["one-value"]),
        (reduction(lambda w: w.pow(1.5).mean(-1)), ["finite"]),
        (reduction(lambda w: w.float().mean(-1)), ["dtypes"]),
        (module(lambda self, x: mean(self, nn.Conv2d(3, 3, 1, groups=3)(x))), ["weights-train"]),
    ],
    ids=["reshape", "std", "power", "float", "inner-layer"],
)
def test_one_cause_gives_one_line_and_hides_no_other(operator, failed):
    checks = [each for each in value_checks.CHECKS + module_checks.CHECKS if each is not module_checks.compiles]
    assert [each.check for each in run_checks(checks, OperatorUnderTest(operator)) if each.status == "fail"] == failed


def test_reading_values_in_python_is_a_note_and_not_a_fault():
    findings = check(reduction(lambda w: w.mean(-1) if w.sum().item() < 1e9 else w.amax(-1)))
    assert {each.check: each.status for each in findings if each.status != "pass"} == {
        "no-host-sync": "note",
        "compiles": "note",
        "kernel": "note",
    }


def test_an_authors_test_fails_with_the_advice():
    with pytest.raises(AssertionError, match=r"overflow: On all 100 .* Subtract the window's maximum"):
        assert_conforms(dict(BROKEN)["overflow"])


def test_a_kernel_that_differs_from_torch_on_large_inputs_is_found(monkeypatch):
    pool = shortcut.pool
    monkeypatch.setattr(shortcut, "pool", lambda *given: pool(*given).clamp(max=20))
    (finding,) = run_checks(kernel_checks.CHECKS, OperatorUnderTest(Alpha(learnable=True)))
    assert (finding.status, finding.message[:20]) == ("note", "For inputs in -30…30")
