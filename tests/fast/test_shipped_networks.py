"""The shipped networks and the tutorial's operator agree with ordinary PyTorch, and stay on the fast paths."""

import re
from pathlib import Path

import pytest

from poolbench.architectures import poolbench_architectures

pytestmark = pytest.mark.usefixtures("kernels_everywhere")

ROOT = Path(__file__).parents[2]
SMALLEST = {
    "alexnet": {"input_size": 67},
    "deep-cnn": {"input_size": 16},
    "enhanced-cnn": {"input_size": 8},
    "skin-cnn": {"input_size": 16},
    "speedrun-cnn": {"width": 8},
}
WITH_SITES = [each.name for each in poolbench_architectures() if each.name not in ("torchvision", "timm", "module")]


@pytest.mark.parametrize("name", WITH_SITES)
def test_a_shipped_network_agrees_in_float64_on_the_fast_paths(name, small_study, stripes, same_as_plain):
    training = small_study["training"] | {"epochs": 1, "batch_size": 8, "learning_rate": 1e-4}
    study = small_study | {"dataset": stripes(train=8, test=6), "validation": 0, "training": training}
    study |= {"architecture": {"name": name, **SMALLEST.get(name, {})}, "execution": {"cohort_size": 2}}
    if name in ("alexnet", "resnet50"):  # their weights make each trial slow
        study["operators"] = ["t-max-avg"]
    report = same_as_plain(study)
    assert not any(trial.paths_given_up for trial in report.trials)
    paths = report.settings[0].operators[0].fast_paths
    assert [paths["stacking"], paths["kernels"], paths["convolutions"]] == [None] * 3


def test_the_tutorials_operator_gets_a_kernel(small_study, same_as_plain, write):
    code = re.search(r"```python.*?\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(encoding="utf-8"), re.S)[1]
    study = {"plugins": [write("mine.py", code)], "operators": [re.search(r'name = "(.*)"', code)[1]]}
    paths = same_as_plain(small_study | study | {"architecture": "lenet5"}).settings[0].operators[0].fast_paths
    assert [paths["stacking"], paths["kernels"]] == [None, None]
