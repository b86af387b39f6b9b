"""Runs of layers that are computed together, against the same modules in ordinary PyTorch, in float64."""

import copy
import random

import pytest
import torch
from torch import nn

from poolbench import create_operator
from poolbench.fast.fusion.chain import Chain
from poolbench.fast.kernels import stage
from poolbench.fast.stacking.graph import Stack
from poolbench.fast.stacking.parameter_buffer import ParameterBuffer
from poolbench.plugin import Site

pytestmark = pytest.mark.usefixtures("kernels_everywhere")

LAYERS = {
    "3": lambda: nn.LazyConv2d(9, 3, padding=1),
    "valid": lambda: nn.LazyConv2d(9, 3, bias=False),
    "5": lambda: nn.LazyConv2d(9, 5, padding="same"),
    "1": lambda: nn.LazyConv2d(9, 1),
    "strided": lambda: nn.LazyConv2d(9, 3, 2, 1),
    "dilated": lambda: nn.LazyConv2d(9, 3, dilation=2),
    "depthwise": lambda: nn.Conv2d(9, 9, 3, 2, 1, groups=9),
    "norm": nn.LazyBatchNorm2d,
    "norm1d": nn.LazyBatchNorm1d,
    "dense": lambda: nn.LazyLinear(7),
    **{"relu": nn.ReLU, "tanh": nn.Tanh, "silu": nn.SiLU, "relu6": nn.ReLU6, "hardswish": nn.Hardswish},
    "flatten": nn.Flatten,
}
OPERATORS = [("t-max-avg", {}), ("alpha", {"learnable": True, "per": "channel"}), ("max", {})]


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.relu = nn.Conv2d(9, 9, 3, padding=1), nn.ReLU()

    def forward(self, x):
        first, second = self.conv(x), self.conv(x.tanh())
        return self.relu(first) + second  # a ReLU that may work in place, but does not come next


def network(words, operator, x):
    layers = []
    for number, word in enumerate(words.split()):
        layers.append(Site(f"pool{number}", 2) if word == "pool" else Twice() if word == "twice" else LAYERS[word]())
        if word == "pool":
            layers[-1].operator = create_operator(operator[0], channels=9, **operator[1])
            layers[-1].operator.shortcut = None
    model = nn.Sequential(*layers).double()
    with torch.no_grad():
        model(x)
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight) / 4)
    return model


@pytest.mark.parametrize("trials", [1, 3])
@pytest.mark.parametrize(
    "words",
    [
        "5 tanh pool 5 tanh pool flatten dense tanh dense",
        "valid relu pool valid relu pool flatten dense relu dense",
        "3 norm relu 3 norm relu pool flatten dense norm1d silu dense",
        "3 relu norm 3 relu norm pool norm flatten dense",
        "strided norm hardswish 1 norm relu6 depthwise norm silu 1 flatten dense",
        "dilated norm tanh relu pool twice 3 pool pool flatten dense",
    ],
)
def test_outputs_gradients_and_statistics_are_torchs(words, trials, monkeypatch):
    monkeypatch.setattr(stage, "_CHUNK_VALUES", 2 * 9 * 15 * 14 * trials)  # five images are then several chunks
    torch.manual_seed(0)
    x = torch.randn(5, 3, 15, 14, dtype=torch.float64)
    plain = [network(words, operator, x) for operator in random.Random(words).sample(OPERATORS, trials)]
    models = copy.deepcopy(plain)
    of_layers = [[weight for name, weight in each.named_parameters() if "operator" not in name] for each in models]
    buffer = ParameterBuffer(of_layers, x, channels_last=True)
    stack, dy = (
        Stack(models, buffer, kernels=True, own_layers=True, batch_size=5),
        torch.randn(trials, 5, 7, dtype=torch.float64),
    )
    for training in (True, False):
        for each in (stack, *models, *plain):
            each.train(training)
        with torch.set_grad_enabled(training):
            found, expected = stack(x), torch.stack([each(x) for each in plain])
        torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)
        if training:
            (found + expected).backward(dy)
    for leaf, place in buffer.leaves.values():
        place.copy_(leaf.grad)
    for ours, theirs in zip(models, plain, strict=True):
        gradients = [buffer.gradient_places.get(id(weight), weight.grad) for weight in ours.parameters()]
        torch.testing.assert_close(gradients, [weight.grad for weight in theirs.parameters()], rtol=1e-8, atol=1e-8)
        torch.testing.assert_close(dict(ours.named_buffers()), dict(theirs.named_buffers()), rtol=1e-9, atol=1e-9)
    assert stack.has_used_own_layers()


def test_a_large_mean_does_not_swamp_the_variance():
    x = torch.randn(30, 8, 96, 100, generator=torch.Generator().manual_seed(0)) + 1000
    found = Chain((96, 100, 8), [], with_moments=True)(x, [])[1]
    variance, mean = torch.var_mean(x.double(), (0, 2, 3), correction=0)
    torch.testing.assert_close(found.double(), torch.stack([mean, variance]), rtol=3e-6, atol=0)
