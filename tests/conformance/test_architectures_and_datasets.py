import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from poolbench.architectures import poolbench_architectures
from poolbench.conformance import check
from poolbench.plugin import Architecture, Data, Dataset, Part, Site


def unusual(subject):
    return {finding.check: finding.status for finding in check(subject) if finding.status != "pass"}


@pytest.mark.parametrize(
    "model", [each for each in poolbench_architectures() if not each.finds_pools], ids=lambda model: model.name
)
def test_every_built_in_architecture_conforms_and_stacks(model):
    assert unusual(model(input_size=67 if model.name == "alexnet" else 32)) == {}


class Function(nn.Module):
    def __init__(self, function, spare=None):
        super().__init__()
        self.function, self.spare = function, spare

    def forward(self, x):
        return self.function(x)


def unseeded():
    layer = nn.Conv2d(4, 4, 1)
    layer.weight.data = torch.tensor(np.random.default_rng().normal(size=(4, 4, 1, 1))).float()
    return layer


@pytest.mark.parametrize(
    ("middle", "classifier", "expected"),
    [
        (nn.Identity, lambda outputs: nn.LazyLinear(outputs + 1), ("builds", "fail")),
        (nn.Identity, lambda outputs: nn.Linear(4 * 15 * 15, outputs), ("sizes-itself", "fail")),
        (unseeded, nn.LazyLinear, ("same-start", "fail")),
        (lambda: Function(torch.relu, nn.Linear(1, 1)), nn.LazyLinear, ("weights-train", "fail")),
        (lambda: Function(F.dropout), nn.LazyLinear, ("steady-in-evaluation", "fail")),
        (lambda: Function(lambda x: x if x.shape[2] > 1 else -x), nn.LazyLinear, ("stacks", "note")),
    ],
)
def test_an_architectures_faults_are_caught(middle, classifier, expected):
    class Broken(Architecture):
        name = "broken"

        def build(self, channels, outputs):
            return nn.Sequential(
                nn.Conv2d(channels, 4, 3), middle(), Site("pool", 2), nn.Flatten(), classifier(outputs)
            )

    assert expected in unusual(Broken).items()


def part(count=20, seed=0, labels=None):
    images = np.random.default_rng(seed).integers(0, 256, (count, 4, 4), dtype=np.uint8)
    return Part(images, np.arange(count) % 2 if labels is None else labels)


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        (lambda: [part(), part(seed=1)], {}),
        (lambda: [part(), part(4)], {"no-overlap": "fail"}),
        (lambda: [part(seed=None)], {"repeatable": "fail"}),
        (lambda: [part(labels=np.arange(20))], {"loads": "fail"}),
        (lambda: [Part(np.zeros((4, 4, 4)), [0, 1, 0, 1])], {"loads": "fail"}),
        (lambda: [part(labels=[1] + [0] * 19)], {"splits": "fail"}),
    ],
)
def test_a_datasets_faults_are_caught(parts, expected):
    class Broken(Dataset):
        name = "broken"

        def load(self):
            return Data(["a", "b"], *parts())

    assert unusual(Broken) == expected
