"""The operator `module`: anyone's pooling layer, as its author wrote it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from poolbench import InputError, create_operator
from poolbench.architectures.blocks import SkinCnn
from poolbench.conformance import check
from poolbench.network.assembly import NetworkSpec, assemble
from poolbench.operators.user_module import ModuleOperator
from poolbench.plugin import Operator
from poolbench.recipe.sections import Pool

LAYERS = """
    import torch
    import torch.nn.functional as F
    from torch import nn


    class MixPool(nn.Module):
        def __init__(self, channels, kernel_size=2, stride=None, padding=0, start=0.5):
            super().__init__()
            self.windows, self.share = (kernel_size, stride, padding), nn.Parameter(torch.full((channels, 1, 1), start))

        def forward(self, x):
            mean = F.avg_pool2d(x, *self.windows, count_include_pad=False)
            return self.share * F.max_pool2d(x, *self.windows) + (1 - self.share) * mean


    class Odd(MixPool):
        def __init__(self, width, k):
            super().__init__(width, k)


    class Halving(nn.Module):
        def forward(self, x):
            return F.max_pool2d(x, 2)


    class Root(nn.Module):
        def forward(self, x):
            return x.square().mean((2, 3)).sqrt()
"""


@pytest.fixture(autouse=True)
def _layers(write):
    write("pool.py", LAYERS)


def swapped(operator, **pool):
    return assemble(NetworkSpec(SkinCnn(), Pool(**pool), operator, (1, 32, 32), 3), 0)


def test_channels_and_windows_reach_the_usual_arguments():
    pool = create_operator(
        "module", source="pool.py:MixPool", args={"start": 1.0}, channels=5, size=3, stride=2, padding=1
    )
    x = torch.randn(2, 5, 9, 9)
    torch.testing.assert_close(pool(x), F.max_pool2d(x, 3, 2, 1))


def test_unusual_arguments_are_asked_for_and_can_be_stated():
    with pytest.raises(InputError, match=r"Odd needs the argument width and k: .* from_site"):
        create_operator("module", source="pool.py:Odd")
    pool = create_operator(
        "module", source="pool.py:Odd", from_site={"width": "channels", "k": "size"}, channels=5, size=3
    )
    assert pool(torch.rand(1, 5, 9, 9)).shape == (1, 5, 3, 3)


@pytest.mark.parametrize(
    "source",
    ["pool.py:MixPool", "pool.py:Root", "torch.nn:MaxPool2d", "torch.nn.AdaptiveAvgPool2d", "timm.layers:SimPool2d"],
)
def test_at_a_global_head_a_layer_pools_the_whole_map(source):
    (swap,) = swapped(ModuleOperator(source=source), sites="head").swaps
    assert (swap.before[1:], swap.after) == ((4, 4), (swap.before[0], 1, 1))


def test_a_layer_for_tokens_gets_them():
    operator = ModuleOperator(source="timm.layers:AttentionPoolLatent", input="tokens", args={"num_heads": 2})
    assert swapped(operator, sites="head").swaps[0].after[1:] == (1, 1)


def test_a_layer_that_cannot_follow_the_sites_windows_is_refused():
    assert len(swapped(ModuleOperator(source="pool.py:Halving"), sites="pool1").swaps) == 1
    with pytest.raises(InputError, match="into 16×16 where the site gives 10×10, and it takes no size"):
        swapped(ModuleOperator(source="pool.py:Halving"), sites="pool1", size=3)


class Wrapper(Operator):
    name = "wrapper"

    def build(self, channels, geometry):
        return nn.MaxPool2d(geometry.size, geometry.stride, geometry.padding, ceil_mode=geometry.ceil_mode)


def test_the_obvious_wrapper_works_at_a_global_head_and_conforms():
    assert swapped(Wrapper(), sites="head").swaps[0].after[1:] == (1, 1)
    assert {each.check: each.status for each in check(Wrapper()) if each.status != "pass"} == {"shape": "note"}


def test_check_takes_a_class_in_a_file(cli):
    done = cli("check", "pool.py:MixPool")
    assert (done.exit_code, "operator pool.py:MixPool" in done.output) == (0, True), done.output
    done = cli("check", "pool.py:Root")
    assert (done.exit_code, "finite: On all zeros" in done.output) == (1, True), done.output


def test_it_trains_from_a_file_beside_the_recipe_and_an_edit_is_another_trial(run, write, stripes, trained):
    write("study/pool.py", LAYERS)
    lines = f"dataset: {stripes()}\narchitecture: lenet5\nseeds: 1\nbaselines: []\ntraining: {{epochs: 1}}\n"
    recipe = write("study/r.yaml", lines + "operators: [{name: module, source: 'pool.py:MixPool'}]")
    (trial,) = run(recipe).trials
    assert (trial.label, len(trial.learned["pool2.share"])) == ("module(source=pool.py:MixPool)", 16)
    write("study/pool.py", LAYERS.replace("start=0.5", "start=0.9"))
    assert min(run(recipe).trials[0].learned["pool1.share"]) > 0.8
