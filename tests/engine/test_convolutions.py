"""The CPU's own convolutions, against torch's in float64."""

import pytest
import torch
import torch.nn.functional as F

from poolbench.engine import narrow_conv, winograd

TOLERANCES = [(torch.float64, 1e-10), (torch.float32, 1e-5)]


def assert_like_torch(convolve, shapes, dtype, tolerance, **options):
    source = torch.Generator().manual_seed(0)
    exact = [torch.randn(shape, generator=source, dtype=torch.float64) for shape in shapes]
    exact = [x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x for x in exact]
    ours, exact = [x.to(dtype, copy=True).requires_grad_() for x in exact], [x.requires_grad_() for x in exact]
    y, expected = convolve(*ours, *[None] * (3 - len(ours))), F.conv2d(*exact, **options)
    slope = torch.randn(y.shape, generator=source, dtype=torch.float64)
    found = y, *torch.autograd.grad(y, ours, slope.to(dtype))
    for a, b in zip(found, (expected, *torch.autograd.grad(expected, exact, slope)), strict=True):
        assert a.shape == b.shape
        assert (a - b).abs().max() < tolerance * b.abs().max()


@pytest.mark.parametrize(("dtype", "tolerance"), TOLERANCES)
@pytest.mark.parametrize(
    ("shapes", "padding"),
    [
        ([(3, 21, 9, 14), (5, 21, 3, 3), (5,)], 1),
        ([(2, 3, 15, 3), (17, 3, 3, 3)], 0),
        ([(9, 256, 16, 16), (8, 256, 3, 3), (8,)], 1),  # in two chunks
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
    ("shapes", "groups"), [([(4, 18, 14, 11), (48, 6, 5, 5), (48,)], 3), ([(2, 1, 6, 9), (4, 1, 2, 3)], 1)]
)
def test_a_narrow_convolution_is_torchs(shapes, groups, dtype, tolerance):
    assert_like_torch(lambda *given: narrow_conv.convolve(*given, groups), shapes, dtype, tolerance, groups=groups)
