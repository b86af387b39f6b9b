"""Seeded property tests: on generated networks and reductions, fast equals plain."""

import runpy
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from poolbench.fast.kernels.shortcut import add_kernels
from poolbench.plugin import Geometry

pytestmark = pytest.mark.usefixtures("kernels_everywhere")

PLUGIN = Path(__file__).with_name("plugins") / "generated.py"
PARTS = runpy.run_path(str(PLUGIN))
SHARED_FIXTURES = [HealthCheck.function_scoped_fixture]


def some_of(*tables):
    return st.lists(st.sampled_from([name for table in tables for name in PARTS[table]]), max_size=3).map(" ".join)


layers = some_of("ORDINARY_LAYERS", "ORDINARY_LAYERS", "UNUSUAL_LAYERS")
reductions = st.fixed_dictionaries({"steps": some_of("STEPS"), "end": st.sampled_from(list(PARTS["ENDS"]))})


@settings(max_examples=20, suppress_health_check=SHARED_FIXTURES)
@given(layers, layers, reductions, st.sampled_from([{}, {"size": 3, "stride": 2, "padding": 1}]))
def test_a_generated_study_agrees_and_is_fast_if_ordinary(small_study, same_as_plain, before, after, reduction, pool):
    architecture = {"name": "generated", "before": before, "after": after, "input_size": 10}
    study = {"plugins": [PLUGIN], "architecture": architecture, "operators": [{"name": "generated", **reduction}]}
    training = small_study["training"] | {"learning_rate": 1e-4}
    report = same_as_plain(small_study | study | {"pool": pool, "baselines": ["t-max-avg"], "training": training})
    paths = report.settings[0].operators[0].fast_paths
    is_ordinary = PARTS["UNUSUAL_LAYERS"].keys().isdisjoint(f"{before} {after}".split())
    assert (paths["stacking"] is None) == is_ordinary
    assert paths["kernels"] is None or not is_ordinary


@settings(max_examples=60, suppress_health_check=SHARED_FIXTURES)
@given(reductions, st.sampled_from([1e-20, 1e-4, 1, 30, 1e4]), st.sampled_from([0, 0, -20, 100]))
def test_a_generated_kernel_is_as_precise_as_torch(reduction, scale, offset):
    """Both compute in float32, and are measured against torch in float64."""
    module = PARTS["GeneratedReduction"](**reduction).build(4, Geometry(2))
    add_kernels(module, checks_itself=False)
    x = torch.randn(8, 4, 12, 12, generator=torch.Generator().manual_seed(0)) * scale + offset

    def value_and_gradient(pool, x):
        y = pool(x.requires_grad_())
        return y.detach(), *torch.autograd.grad(y.sum(), x)

    results = [
        value_and_gradient(*each) for each in ((module, x), (module.pool, x), (module.pool, x.detach().double()))
    ]
    assert module.shortcut.refusal is None
    for found, torchs, exact in zip(*results, strict=True):
        assert found.isfinite().sum() >= torchs.isfinite().sum()
        errors = [(each - exact).abs().nan_to_num(0, 0).flatten().quantile(0.99) for each in (found, torchs)]
        assert errors[0] <= 10 * errors[1] + 2e-6 * exact.abs().max() + 1e-37
