"""Whatever a network's code does, the default run gives the numbers of the plain one."""

import runpy
from pathlib import Path

import pytest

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
