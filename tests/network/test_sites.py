import pytest
import torch

from poolbench import InputError
from poolbench.architectures.alexnet import AlexNet
from poolbench.architectures.blocks import DeepCnn, EnhancedCnn, SimpleCnn, SkinCnn
from poolbench.architectures.lenet import LeNet5
from poolbench.architectures.resnet import ResNet18, ResNet50
from poolbench.architectures.speedrun import SpeedrunCnn
from poolbench.network.assembly import NetworkSpec, assemble
from poolbench.operators.identity import Identity
from poolbench.operators.pyramid import Spp
from poolbench.operators.standard import Avg
from poolbench.recipe.sections import Pool


def network(architecture, side=32, classes=10, operator=None, **pool):
    return assemble(NetworkSpec(architecture, Pool(**pool), operator or Avg(), (3, side, side), classes), seed=0)


def size(built):
    return sum(weight.numel() for weight in built.model.parameters())


@pytest.mark.parametrize(
    ("architecture", "side", "classes", "parameters"),
    [
        (LeNet5(), 32, 10, 62_006),
        (EnhancedCnn(), 32, 10, 3_249_994),
        (ResNet18(), 32, 1000, 11_689_512),
        (ResNet50(), 32, 1000, 25_557_032),
        (AlexNet(), 227, 1000, 62_378_344),
    ],
)
def test_networks_have_their_published_sizes(architecture, side, classes, parameters):
    assert size(network(architecture, side, classes)) == parameters


def test_speedrun_cnn_starts_with_fresh_statistics_and_passing_convolutions():
    model, x = network(SpeedrunCnn()).model, torch.rand(2, 24, 5, 5)
    norms = [module for module in model.modules() if hasattr(module, "running_var")]
    assert [(each.running_mean.any(), (each.running_var - 1).any()) for each in norms] == [(False, False)] * 7
    torch.testing.assert_close(model.conv1_1(x)[:, :24], x)


def test_each_ablation_removes_what_it_names():
    assert size(network(EnhancedCnn(batch_norm=False))) == 3_249_994 - 4 * (64 + 128 + 256)
    assert list(network(EnhancedCnn(blocks=2)).sites()) == ["pool1", "pool2", "head"]
    assert {module.p for module in network(EnhancedCnn(dropout=0)).model.modules() if hasattr(module, "p")} == {0}


@pytest.mark.parametrize(
    ("architecture", "side", "pool", "sides"),
    [
        (LeNet5(), 32, {}, {"pool1": 14, "pool2": 5}),
        (LeNet5(), 32, {"size": 3}, {"pool1": 10, "pool2": 2}),
        (LeNet5(), 32, {"size": 4}, {"pool1": 7, "pool2": 1}),
        (LeNet5(), 32, {"size": 4, "sites": "last"}, {"pool2": 3}),
        (LeNet5(), 32, {"output_size": 2}, {"pool2": 2}),
        (LeNet5(), 32, {"sites": "head"}, {"head": 1}),
        (SimpleCnn(), 32, {"sites": ["pool1", "pool3"]}, {"pool1": 15, "pool3": 2}),
        (DeepCnn(), 32, {"sites": "head", "size": 4}, {"head": 1}),
        (AlexNet(), 99, {}, {"pool1": 11, "pool2": 5, "pool3": 2}),
        (AlexNet(), 99, {"size": 2, "sites": "pool1"}, {"pool1": 11}),
        (ResNet18(), 64, {}, {"stem": 16, "head": 1}),
        (ResNet18(), 64, {"size": 2, "output_size": 2}, {"stem": 16, "head": 2}),
        (ResNet18(small_images=True), 32, {"output_size": 4}, {"head": 4}),
    ],
)
def test_the_recipe_chooses_sites_and_windows(architecture, side, pool, sides):
    assert {swap.site: swap.after[-1] for swap in network(architecture, side, **pool).swaps} == sides


@pytest.mark.parametrize(("operator", "features"), [(Avg(), 128), (Identity(), 128 * 16), (Spp(), 128 * 21)])
def test_the_classifier_sizes_itself_from_the_head(operator, features):
    model = network(SkinCnn(), classes=2, operator=operator, sites="head").model
    assert (model.dense1.in_features, model.output.out_features) == (features, 1)


@pytest.mark.parametrize(
    ("architecture", "options", "message"),
    [
        (LeNet5(), {"sites": "pol1"}, "did you mean pool1"),
        (LeNet5(), {"size": 8}, "shrinks to nothing before a convolution"),
        (SimpleCnn(), {"size": 3}, "shrinks to nothing"),
        (LeNet5(output="sigmoid"), {}, "needs 2 classes"),
        (LeNet5(), {"operator": Spp()}, "only at a head"),
    ],
)
def test_networks_that_cannot_be_built_say_why(architecture, options, message):
    with pytest.raises(InputError, match=message):
        network(architecture, **options)
