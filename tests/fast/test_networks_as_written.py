"""Whatever a network's code does, the default run gives the numbers of the plain one."""

import runpy
from pathlib import Path

import pytest
from torch import nn

from poolbench.fast.eligibility import examine
from poolbench.network.assembly import NetworkSpec
from poolbench.operators.standard import Max
from poolbench.plugin import Architecture, Site
from poolbench.recipe.sections import Pool

PLUGIN = Path(__file__).with_name("plugins") / "quirky_networks.py"
QUIRKS = runpy.run_path(str(PLUGIN))


def paths(report):
    return report.settings[0].operators[0].fast_paths


@pytest.mark.parametrize("quirk", QUIRKS["NETWORKS"])
def test_a_quirky_network_trains_as_it_is_written(quirk, small_study, same_as_plain):
    architecture = {"name": "quirky", "quirk": quirk, "input_size": 8}
    report = same_as_plain(small_study | {"plugins": [PLUGIN], "architecture": architecture})
    if quirk in QUIRKS["STACKED"]:
        assert paths(report)["stacking"] is None
    if quirk in QUIRKS["RUN_AS_WRITTEN"]:
        assert any(paths(report)["stacking"] in note for note in report.notes)


@pytest.mark.parametrize(
    ("layer", "is_state"), [(nn.PReLU(), True), (nn.BatchNorm2d(1, affine=False), True), (nn.ReLU(), False)]
)
def test_a_layer_that_every_copy_of_a_network_shares_is_found(layer, is_state):
    class Sharing(Architecture):
        name = "sharing"

        def build(self, channels, outputs):
            return nn.Sequential(layer, Site("pool", 2), nn.Flatten(), nn.LazyLinear(outputs))

    assert examine(NetworkSpec(Sharing(), Pool(), Max(), (1, 4, 4), 3), for_gpu=False).has_shared_state == is_state
