"""The CPU's own convolutions and dense layers, against torch's in float64."""

import itertools

import pytest
import torch
import torch.nn.functional as F

from poolbench.fast.convolutions import dense, narrow, winograd
from poolbench.fast.stacking.convolution import Conv
from poolbench.fast.stacking.parameter_buffer import ParameterBuffer

TOLERANCES = [(torch.float64, 1e-10), (torch.float32, 1e-5)]


def assert_like_torch(convolve, shapes, dtype, tolerance, **options):
    source = torch.Generator().manual_seed(0)
    exact = [torch.randn(shape, generator=source, dtype=torch.float64) for shape in shapes]
    exact = [x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x for x in exact]
    ours, exact = [x.to(dtype, copy=True).requires_grad_() for x in exact], [x.requires_grad_() for x in exact]
    y, expected = convolve(*ours, *[None] * (3 - len(ours))), F.conv2d(*exact, **options)
    grad = torch.randn(y.shape, generator=source, dtype=torch.float64)
    found = y, *torch.autograd.grad(y, ours, grad.to(dtype))
    for a, b in zip(found, (expected, *torch.autograd.grad(expected, exact, grad)), strict=True):
        assert a.shape == b.shape
        assert (a - b).abs().max() < tolerance * b.abs().max()


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize(
    ("shapes", "padding"),
    [
        ([(3, 21, 9, 14), (5, 21, 3, 3), (5,)], 1),
        ([(2, 3, 15, 3), (17, 3, 3, 3)], 0),
        ([(9, 256, 16, 16), (8, 256, 3, 3), (8,)], 1),  # in three chunks
    ],
)
def test_winograd_convolves_as_torch_does(shapes, padding, dtype, tolerance):
    def convolve(x, weight, bias):
        return winograd.convolve(
            x, weight.permute(0, 2, 3, 1), bias, padding, [extent + 2 * padding - 2 for extent in x.shape[2:]]
        )

    assert_like_torch(convolve, shapes, dtype, tolerance, padding=padding)


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize(
    ("shapes", "groups", "padding"),
    [
        ([(4, 18, 14, 11), (48, 6, 5, 5), (48,)], 3, (0, 0)),
        ([(2, 1, 6, 9), (4, 1, 2, 3)], 1, (0, 0)),
        ([(3, 6, 7, 5), (70, 3, 3, 3), (70,)], 2, (1, 2)),
        ([(1, 2, 4, 1), (2, 1, 1, 1), (2,)], 2, (0, 0)),
    ],
)
def test_a_narrow_convolution_is_torchs(shapes, groups, padding, dtype, tolerance):
    def convolve(*given):
        return narrow.convolve(*given, 1, padding, groups)

    assert_like_torch(convolve, shapes, dtype, tolerance, groups=groups, padding=padding)


@pytest.mark.usefixtures("kernels_everywhere")
def test_a_narrow_convolution_takes_a_stride_only_over_images():
    x, weight = torch.randn(2, 3, 13, 10).double(), torch.randn(20, 3, 7, 7).double().requires_grad_()
    results = narrow.convolve(x, weight, None, 2, (3, 3), 1), F.conv2d(x, weight, None, 2, 3)
    torch.testing.assert_close(*((y, *torch.autograd.grad(y.square().sum(), weight)) for y in results))
    assert narrow.pays(x, weight, 2)
    assert not narrow.pays(x.requires_grad_(), weight, 2)


@pytest.mark.usefixtures("kernels_everywhere")
@pytest.mark.parametrize("shape", [(3, 21, 37, 5), (1, 1, 1, 1), (2, 70, 1, 9)])
def test_dense_layers_are_torchs(shape):
    members, images, inputs, outputs = shape
    shapes = (members, images, inputs), (members, outputs, inputs), (members, outputs)
    leaves = [torch.randn(each, dtype=torch.float64, requires_grad=True) for each in shapes]
    results = dense.multiply(*leaves), torch.stack([F.linear(*member) for member in zip(*leaves, strict=True)])
    assert "_Product" in results[0].grad_fn.next_functions[0][0].name()
    torch.testing.assert_close(*((y, *torch.autograd.grad(y.square().sum(), leaves)) for y in results))


@pytest.mark.usefixtures("kernels_everywhere")
@pytest.mark.parametrize(("size", "stride", "padding"), [(3, 1, 1), (3, 2, 1), (1, 2, 0), (2, 3, 2), (3, 1, 0)])
def test_a_stacked_convolution_is_torchs_on_the_smallest_maps(size, stride, padding):
    layers = [torch.nn.Conv2d(5, 7, size, stride, padding).double() for _ in range(2)]
    table = ParameterBuffer([list(layer.parameters()) for layer in layers], layers[0].weight, channels_last=True)
    conv = Conv(layers, table, shared_input=False, own=True)
    for shape in itertools.product(range(max(size - 2 * padding, 1), 5), repeat=2):
        x = torch.randn(3, 10, *shape, dtype=torch.float64, requires_grad=True)
        results = conv(x), F.conv2d(x, conv.weight.flatten(0, 1), conv.bias.flatten(), stride, padding, groups=2)
        leaves = x, conv.weight, conv.bias
        torch.testing.assert_close(*((y, *torch.autograd.grad(y.square().sum(), leaves)) for y in results))
