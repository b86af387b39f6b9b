"""The CPU's own convolutions and dense layers, against torch's in float64."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

from poolbench.fast.convolutions import dense
from poolbench.fast.convolutions.dense import Dense
from poolbench.fast.convolutions.depthwise import Depthwise
from poolbench.fast.convolutions.direct import Direct, WinogradRows
from poolbench.fast.convolutions.winograd import Winograd
from poolbench.fast.fusion.chain import Chain
from poolbench.fast.stacking.convolution import Conv
from poolbench.fast.stacking.parameter_buffer import ParameterBuffer

TOLERANCES = [(torch.float64, 1e-10), (torch.float32, 1e-5)]


def assert_like_torch(kind, x_shape, filters, stride, padding, dtype, tolerance, has_bias=True, cut=0, needs_dx=True):
    """`filters` is M×K×i×j×C. The last `cut` rows and columns of the result are left out."""
    source, channels = torch.Generator().manual_seed(0), filters[0] * filters[1]
    shapes = [x_shape, filters, (channels,)][: 2 + has_bias]
    exact = [torch.randn(shape, generator=source, dtype=torch.float64) for shape in shapes]
    ours = [each.to(dtype, copy=True) for each in exact]
    leaves = [[each.requires_grad_() for each in own[not needs_dx :]] for own in (ours, exact)]
    weight, groups = exact[1].flatten(0, 1).permute(0, 3, 1, 2), x_shape[1] // filters[4]
    expected = F.conv2d(exact[0], weight, exact[2] if has_bias else None, stride, padding, groups=groups)
    size = tuple(max(extent - cut, 1) for extent in expected.shape[2:])
    stage = kind((*x_shape[2:], x_shape[1]), filters, stride, padding, size, has_bias)
    y, expected = Chain(stage.shape, [stage])(ours[0], [ours[1:]])[0], expected[..., : size[0], : size[1]]
    grad = torch.randn(y.shape, generator=source, dtype=torch.float64)
    found = y, *torch.autograd.grad(y, leaves[0], grad.to(dtype))
    for a, b in zip(found, (expected, *torch.autograd.grad(expected, leaves[1], grad)), strict=True):
        assert a.shape == b.shape
        assert (a - b).abs().max() <= tolerance * b.abs().max(), stage


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize(
    ("kind", "x_shape", "filters", "padding"),
    [
        (Winograd, (11, 256, 16, 16), (1, 8, 3, 3, 256), (1, 1)),
        (WinogradRows, (7, 48, 14, 14), (8, 16, 5, 5, 6), (0, 0)),
        (Direct, (5, 6, 32, 32), (2, 16, 3, 3, 3), (1, 1)),
        (Depthwise, (9, 72, 16, 16), (1, 72, 5, 5, 1), (2, 2)),
        (Dense, (400, 1100, 1, 1), (2, 130, 1, 1, 550), (0, 0)),
    ],
)
def test_layers_of_real_sizes_in_several_chunks_are_as_precise_as_promised(
    kind, x_shape, filters, padding, dtype, tolerance
):
    assert_like_torch(kind, x_shape, filters, 1, padding, dtype, tolerance)


@pytest.mark.parametrize("kind", [Winograd, WinogradRows, Direct, Depthwise, Dense])
def test_any_geometry_is_torchs(kind, monkeypatch):
    monkeypatch.setattr(dense, "_BLOCK_INPUTS", 4)
    source = random.Random(kind.__name__)
    for _ in range(8):
        trials, outputs, inputs = source.choice([1, 3]), source.choice([1, 6, 17]), source.choice([1, 3, 10])
        taps = {Winograd: (3, 3), WinogradRows: (5, source.choice([2, 5]))}.get(kind) or source.choices([1, 2, 3], k=2)
        stride = 1 if kind in (Winograd, WinogradRows) else source.choice([1, 2, 3])
        padding = tuple(source.randrange(count // 2 + 1) for count in taps)
        size = [count + source.randrange(3 if kind is Dense else 9) for count in taps]
        is_shared = kind in (Direct, WinogradRows) and source.random() < 0.3
        channels = trials * outputs if kind is Depthwise else inputs if is_shared else trials * inputs
        filters = trials, outputs, *taps, 1 if kind is Depthwise else inputs
        options = {"has_bias": source.random() < 0.7, "cut": source.choice([0, 0, 2]), "needs_dx": not is_shared}
        x_shape = source.choice([1, 5]), channels, *size
        assert_like_torch(kind, x_shape, filters, stride, padding, torch.float64, 1e-10, **options)


@pytest.mark.parametrize(("size", "stride", "padding"), [(3, 1, 1), (3, 2, 1), (1, 2, 0), (2, 3, 2), (3, 1, 0)])
def test_a_stacked_convolution_is_torchs_on_the_smallest_maps(size, stride, padding):
    layers = [torch.nn.Conv2d(5, 7, size, stride, padding).double() for _ in range(2)]
    table = ParameterBuffer([list(layer.parameters()) for layer in layers], layers[0].weight, channels_last=True)
    conv = Conv(layers, table, shared_input=False)
    for shape in itertools.product(range(max(size - 2 * padding, 1), 5), repeat=2):
        x = torch.randn(3, 10, *shape, dtype=torch.float64, requires_grad=True)
        results = conv(x), F.conv2d(x, conv.weight.flatten(0, 1), conv.bias.flatten(), stride, padding, groups=2)
        leaves = x, conv.weight, conv.bias
        torch.testing.assert_close(*((y, *torch.autograd.grad(y.square().sum(), leaves)) for y in results))
