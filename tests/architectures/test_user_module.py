"""Users' own models, as people write them."""

import pytest
import torch
import torch.nn.functional as F

from poolbench.architectures.user_module import ModuleArchitecture
from poolbench.errors import InputError
from poolbench.network.assembly import NetworkSpec, assemble
from poolbench.operators.heads import AvgMax
from poolbench.operators.order import Min
from poolbench.operators.per_site import PerSite
from poolbench.operators.standard import Avg
from poolbench.recipe.sections import Pool

MODELS = """
    import torch
    import torch.nn.functional as F
    from torch import nn

    from poolbench.plugin import Architecture, Site, hookimpl


    class Tutorial(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv1, self.conv2, self.pool = nn.Conv2d(1, 6, 5), nn.Conv2d(6, 16, 5), nn.MaxPool2d(2, 2)
            self.fc1, self.fc2 = nn.Linear(400, 32), nn.Linear(32, 10)

        def forward(net, x):
            x = net.pool(F.relu(net.conv1(x)))
            x = net.pool(F.relu(net.conv2(x)))
            return net.fc2(F.relu(net.fc1(x.view(-1, 400))))


    class Functional(nn.Module):
        def __init__(self, num_classes, in_channels=3, width=4):
            super().__init__()
            self.a, self.b = nn.Conv2d(in_channels, width, 3, padding=1), nn.Conv2d(width, width, 3, padding=1)
            self.drop, self.fc = nn.Dropout(0.2), nn.Linear(width, num_classes)

        def forward(self, x):
            x = F.max_pool2d(self.a(x).relu(), 3, 2, 1)
            x = x * x.mean((2, 3), keepdim=True).sigmoid()
            x = F.avg_pool2d(self.b(x).relu(), kernel_size=2)
            return self.fc(self.drop(x.mean([-2, -1])))


    class Awkward(Functional):
        def forward(self, x):
            x = F.max_pool2d(self.a(x), 2, dilation=2)
            if x.isfinite().all():
                x = F.max_pool2d(x, 2)
            if self.training:
                x = F.avg_pool2d(x, 2)
            return self.fc(self.b(x).mean(3).mean(2))


    class Auxiliary(Functional):
        def forward(self, x):
            logits = super().forward(x)
            return (logits, logits) if self.training else logits


    class HalfRewritten(Functional):
        def __init__(self, *args):
            super().__init__(*args)
            self.site = Site("first", 2)

        def forward(self, x):
            return self.fc(F.max_pool2d(self.b(self.site(self.a(x))), 2)[:, :, 0, 0])


    class Half(Architecture):
        name = "half"

        def build(self, channels, outputs):
            return HalfRewritten(outputs, channels)


    @hookimpl
    def poolbench_architectures():
        return [Half]
"""


@pytest.fixture
def build(write):
    path = write("model.py", MODELS)

    def build(name, operator, seed=0, args=None, **pool):
        architecture = ModuleArchitecture(source=f"{path}:{name}", args=args or {})
        return assemble(NetworkSpec(architecture, Pool(**pool), operator, (1, 32, 32), 3), seed)

    return build


def test_one_module_called_twice_is_two_sites(build):
    network = build("Tutorial", PerSite(sites={"pool-1": Avg(), "pool-2": Min()}))
    net, x = network.layers, torch.rand(4, 1, 32, 32)
    features = -F.max_pool2d(-net.conv2(F.avg_pool2d(net.conv1(x).relu(), 2)).relu(), 2)
    torch.testing.assert_close(network.model(x), net.fc2(net.fc1(features.flatten(1)).relu()))
    assert net.fc2.out_features == 3


@pytest.mark.parametrize(
    ("pool", "width"), [({"size": 3}, 16), ({"sites": "head"}, 16), ({"sites": "last", "output_size": 3}, 144)]
)
def test_a_width_that_is_written_into_the_model_follows_the_pooling(build, pool, width):
    network = build("Tutorial", Avg(), **pool)
    assert network.layers.fc1.in_features == width
    assert network.model(torch.rand(5, 1, 32, 32)).shape == (5, 3)


def test_functions_and_means_are_sites_but_an_excitation_is_swapped_only_by_name(build):
    network = build("Functional", Min(), args={"width": 6})
    net, x = network.layers, torch.rand(4, 1, 32, 32)
    assert [pool.name for pool in network.prototype.pools] == ["max_pool2d", "mean", "avg_pool2d", "head"]
    y = -F.max_pool2d(-net.a(x).relu(), 3, 2, 1)
    y = -F.max_pool2d(-net.b(y * y.mean((2, 3), keepdim=True).sigmoid()).relu(), 2)
    torch.testing.assert_close(network.model(x), net.fc(y.amin((2, 3))))
    assert [swap.site for swap in build("Functional", Min(), sites="mean").swaps] == ["mean"]


def test_layers_start_alike_for_every_operator_and_differently_for_every_seed(build):
    first, wider, other = (
        build("Functional", *each, sites="head").layers for each in [(Avg(),), (AvgMax(),), (Avg(), 1)]
    )
    assert torch.equal(first.b.weight, wider.b.weight)
    assert not torch.equal(first.b.weight, other.b.weight)
    assert (first.fc.in_features, wider.fc.in_features) == (4, 8)


def test_a_pool_that_cannot_be_swapped_is_refused_by_name_with_the_reason(build):
    assert [swap.site for swap in build("Awkward", Min()).swaps] == ["max_pool2d-2", "head"]
    with pytest.raises(InputError, match=r"max_pool2d-1 \(max_pool2d at model.py:\d+\) cannot be swapped: .* dilated"):
        build("Awkward", Min(), sites="max_pool2d-1")


@pytest.mark.parametrize(
    ("name", "args", "message"),
    [
        ("Auxiliary", {}, "one tensor of logits in training too, not a tuple"),
        ("Functional", {"widht": 3}, "no argument 'widht': did you mean width"),
        ("Functionl", {}, "there is no model.py:Functionl: did you mean Functional"),
    ],
)
def test_a_model_that_cannot_be_used_says_why(build, name, args, message):
    with pytest.raises(InputError, match=message):
        build(name, Avg(), args=args)


@pytest.mark.parametrize(
    ("changes", "shown"),
    [
        (
            "architecture: {name: module, source: 'model.py:Awkward'}",
            ["max_pool2d-2 max 2×2, stride 2 yes", "its windows are dilated", "it runs only in training"],
        ),
        ("architecture: half\nplugins: [model.py]", ["max_pool2d max 2×2, stride 2 cannot be", "it is not a Site"]),
    ],
)
def test_a_dry_run_shows_the_sites_and_the_pools_that_stay(cli, write, stripes, changes, shown):
    write("study/model.py", MODELS)
    recipe = write("study/r.yaml", f"dataset: {stripes()}\noperators: [gem]\nbaselines: [max]\n{changes}\n")
    done = cli("run", recipe, "--dry-run")
    assert done.exit_code == 0, done.output
    for text in [*shown, "is not swapped, since"]:
        assert text in " ".join(done.output.split())
    assert "operator" not in done.output.partition("Pools in")[2]


@pytest.mark.parametrize("name", ["Tutorial", "Functional"])
def test_an_unchanged_model_trains_in_cohorts_and_agrees_with_a_plain_run(run, recipe, write, name):
    write("model.py", MODELS)
    recipe |= {"architecture": {"name": "module", "source": f"model.py:{name}"}, "seeds": 1, "baselines": ["max"]}
    recipe["training"] = {"epochs": 1, "precision": "float64"}
    fast, plain = run(recipe), run(recipe, plain=True)
    assert all(operator.fast_paths["stacking"] is None for operator in fast.settings[0].operators)
    losses = [[trial.metrics["loss"] for trial in report.trials] for report in (fast, plain)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-9)
    assert losses[0][0] != pytest.approx(losses[0][1], rel=1e-6)


def test_an_edited_model_is_built_anew(build, write):
    assert build("Tutorial", Avg()).layers.fc1.out_features == 32
    write("model.py", MODELS.replace("400, 32), nn.Linear(32", "400, 8), nn.Linear(8"))
    assert build("Tutorial", Avg()).layers.fc1.out_features == 8
