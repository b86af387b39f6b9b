"""Recipes that hold classes, instances and data, as they do in a notebook."""

import threading

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Subset, TensorDataset
from torchvision import transforms
from torchvision.datasets import FakeData
from torchvision.transforms import v2

import poolbench
from poolbench import InputError
from poolbench.operators.alpha import Alpha
from poolbench.plugin import Data, Dataset, Part, WindowOperator

CELL = """
import enum, functools
import torch
from torch import nn
from pydantic import Field
from poolbench.plugin import Architecture, Site, WindowOperator

SHARE = 0.25
TABLE = torch.tensor([1.0, 2.0])

class Kind(enum.Enum):
    TOP = "top"

@functools.cache
def share():
    return SHARE

@torch.enable_grad()
def blend(window, a):
    return a * window.amax(-1) + (1 - a) * window.mean(-1)

class Blend(WindowOperator):
    name = "blend"
    gain: float = Field(default=1, gt=0)
    kind: Kind = Kind.TOP

    def reduce(self, window):
        return self.gain * blend(window, share()) * TABLE[0]

class MixPool(nn.Module):
    def __init__(self, kernel_size=2, a=0.5):
        super().__init__()
        self.size, self.a = kernel_size, a

    def forward(self, x):
        return self.a * nn.functional.max_pool2d(x, self.size) + (1 - self.a) * nn.functional.avg_pool2d(x, self.size)

class Net(nn.Module):
    def __init__(self, num_classes=3):
        super().__init__()
        self.conv, self.pool, self.out = nn.Conv2d(1, 2, 5, 4), nn.MaxPool2d(2), nn.Linear(18, num_classes)

    def forward(self, x):
        return self.out(self.pool(self.conv(x)).flatten(1))

class Tiny(Architecture):
    def build(self, channels, outputs):
        return nn.Sequential(nn.Conv2d(channels, 2, 5, 4), Site("pool", 2), nn.Flatten(), nn.LazyLinear(outputs))
"""


def cell(text=CELL, number=1):
    namespace = {"__name__": "__main__"}
    exec(compile("\n" * number + text, f"<cell {number}>", "exec"), namespace)
    return namespace


@pytest.fixture
def small(recipe):
    return recipe | {"architecture": cell()["Tiny"], "baselines": [], "seeds": 1, "training": {"epochs": 1}}


def losses(report):
    return {trial.label: trial.history[0].train_loss for trial in report.trials}


def test_classes_and_instances_train_as_the_built_ins_that_they_equal(run, small):
    own = cell()
    operators = [own["Blend"], own["MixPool"], own["MixPool"](a=0.25), {"name": own["MixPool"], "a": [0.0]}]
    operators += [Alpha(alpha=0.25), {"name": Alpha, "alpha": 0.5}, nn.AvgPool2d, own["Blend"](gain=2)]
    found = losses(run(small | {"operators": operators}))
    blend, mix, instance, swept, quarter, half, avg, doubled = found.values()
    assert list(found)[:4] == ["blend", "MixPool", "MixPool-2", 'MixPool(args={"a":0.0})']
    assert [blend, instance, mix, swept] == pytest.approx([quarter, quarter, half, avg], rel=1e-5)
    assert len({round(each, 4) for each in (quarter, half, avg, doubled)}) == 4


@pytest.mark.parametrize("make", [lambda net: net, lambda net: net()], ids=["class", "instance"])
def test_a_plain_model_gets_its_pools_swapped_and_is_left_untouched(run, small, make):
    given = make(cell()["Net"])
    before = [each.clone() for each in given.parameters()] if isinstance(given, nn.Module) else []
    report = run(small | {"architecture": given, "operators": ["avg", "max"]})
    assert (report.ok, report.settings[0].sites, len(set(losses(report).values()))) == (True, ["pool"], 2)
    assert not before or all(map(torch.equal, before, given.parameters()))


@pytest.mark.parametrize(
    ("old", "new", "retrained"),
    [
        ("", "", set()),
        ("class MixPool", "# a remark\n\n\nclass MixPool", set()),
        ("self.gain * blend", "2 * self.gain * blend", {"blend"}),
        ("a * window.amax", "a * window.amin", {"blend"}),
        ("SHARE = 0.25", "SHARE = 0.75", {"blend"}),
        ("[1.0, 2.0]", "[3.0, 2.0]", {"blend"}),
        ("a=0.5", "a=0.6", {"MixPool"}),
        ('Site("pool", 2)', 'Site("pool", 2), nn.ReLU()', {"blend", "MixPool", "max"}),
    ],
)
def test_editing_a_cell_retrains_only_its_trials(run, small, trained, old, new, retrained):
    def study(own):
        return run(small | {"architecture": own["Tiny"], "operators": [own["Blend"], own["MixPool"], "max"]})

    before = losses(study(cell()))
    trained.clear()
    after = losses(study(cell(CELL.replace(old, new), number=7)))
    assert {trial.variant.label for cohort in trained for trial in cohort.trials.values()} == retrained
    assert {label for label in before if before[label] != after[label]} == retrained


def test_a_class_still_sees_its_globals_after_a_run(run, small):
    own = cell()
    before = losses(run(small | {"operators": [own["Blend"]]}))
    own["TABLE"] = torch.tensor([2.0])
    assert own["Blend"]().reduce(torch.ones(4)) == 2
    assert losses(run(small | {"operators": [own["Blend"]]})) != before


def test_create_operator_takes_classes_and_instances():
    own, x = cell(), torch.randn(2, 3, 6, 6)
    expected = poolbench.create_operator("alpha", alpha=0.25, size=3)(x)
    for operator, params in ((own["Blend"], {}), (own["Blend"](), {}), (own["MixPool"], {"a": 0.25})):
        torch.testing.assert_close(poolbench.create_operator(operator, size=3, **params)(x), expected)
    torch.testing.assert_close(poolbench.create_operator(own["MixPool"](3, 0.25), size=3)(x), expected)


def test_arrays_and_torch_datasets_are_the_same_data_as_their_file(run, small):
    with np.load(small["dataset"]["path"]) as file:
        arrays = dict(file)
    train, test = ((arrays[f"x_{part}"], arrays[f"y_{part}"]) for part in ("train", "test"))

    def tensors(x, y):
        return Subset(TensorDataset(torch.from_numpy(x)[:, None] / 255, torch.from_numpy(y)), range(len(x)))

    class Pictures(torch.utils.data.Dataset):
        classes = ("0", "1", "2")

        def __len__(self):
            return len(test[0])

        def __getitem__(self, index):
            return Image.fromarray(test[0][index]), int(test[1][index])

    class Own(Dataset):
        def load(self):
            return Data(["0", "1", "2"], Part(*train), Part(*test))

    ways = [arrays, {"train": (train[0], train[1].tolist()), "test": Pictures()}, Own, Own()]
    ways.append({"train": tensors(*train), "test": tensors(*test)})
    assert len({run(small | {"dataset": way}).settings[0].data for way in [small["dataset"], *ways]}) == 1
    swept = run(small | {"dataset": [train, tensors(*train), (*test, np.arange(45) // 3)]}).settings
    assert swept[0].data == swept[1].data != swept[2].data
    assert swept[2].data_summary.groups.total == 15


@pytest.mark.parametrize("library", [transforms, v2])
def test_a_dataset_that_normalises_is_read_as_the_pixels_that_predict_will_get(library, run, small):
    normalized = library.Compose([transforms.ToTensor(), library.Normalize((0.49, 0.46, 0.41), (0.23, 0.22, 0.26))])
    datasets = [Subset(FakeData(40, (3, 32, 32), 2, transform), range(40)) for transform in (None, normalized)]
    plain, undone = run(small | {"dataset": datasets, "architecture": "lenet5"}).settings
    assert plain.data == undone.data


class Jittered(torch.utils.data.Dataset):
    def __len__(self):
        return 10

    def __getitem__(self, index):
        return torch.rand(1, 8, 8), index % 2


class Unfinished(WindowOperator):
    pass


class Taken(WindowOperator):
    name = "max"

    def reduce(self, window):
        return window.mean(-1)


class Locked(nn.MaxPool2d):
    lock = threading.Lock()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"operators": [int]}, "int is no operator"),
        ({"operators": [Unfinished]}, "Unfinished does not define reduce"),
        ({"operators": [Taken]}, "the operator name max is taken"),
        ({"operators": [Locked]}, "Locked cannot be sent to a worker"),
        ({"operators": [{"name": Alpha(), "alpha": 0.1}]}, "is an instance"),
        ({"architecture": Alpha}, "Alpha is no architecture"),
        ({"dataset": np.zeros((9, 8, 8))}, "the images need labels"),
        ({"dataset": Jittered()}, "remove its random transforms"),
        ({"dataset": DataLoader(Jittered())}, r"DataLoader's \.dataset"),
        ({"dataset": Jittered}, "Jittered is no dataset"),
    ],
)
def test_an_unusable_object_is_named(run, small, change, message):
    with pytest.raises(InputError, match=message):
        run(small | change)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"recipe": ["alpha"]}, "the recipe is a list"),
        ({"overrides": ["seeds=1"]}, "overrides must map"),
        ({"workers": "2"}, "workers = '2'"),
        ({"out": True}, "out is a bool"),
        ({"store": None}, "store is a NoneType"),
    ],
)
def test_a_wrong_argument_is_named(run, small, arguments, message):
    with pytest.raises(InputError, match=message):
        run(**{"recipe": small} | arguments)


def test_failed_trials_are_announced(run, small, capsys):
    class Broken(WindowOperator):
        def reduce(self, window):
            raise ValueError("not today")

    report = run(small | {"operators": [Broken]})
    assert "Broken: 1 trial failed" in capsys.readouterr().err
    assert "1 failed" in repr(report)
