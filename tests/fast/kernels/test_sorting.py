"""Global pooling by rank, against torch's stable sort."""

import math

import pytest
import torch

from poolbench import create_operator
from poolbench.fast.stacking.site import StackedSite

pytestmark = pytest.mark.usefixtures("kernels_everywhere")


def by_sorting(x, name, params):
    values = x.flatten(2).sort(descending=True, stable=True).values
    count = values.shape[2]
    if name == "median":
        return values[..., count // 2]
    if name == "rank-weighted":
        return (values * 0.5 ** torch.arange(1, count + 1)).sum(2)
    top = values[..., : params.get("k", math.ceil(3 * count / 8))]
    reached = top[..., -1 if params.get("condition") == "all" else 0] >= params.get("threshold", math.inf)
    return torch.where(reached, top[..., 0], top.mean(2))


def tied(*shape):
    """Many equal values, with both zeros among them."""
    source = torch.Generator().manual_seed(0)
    x = torch.randint(-9, 9, shape, generator=source) / 4 * torch.randn(*shape[:2], 1, 1, generator=source)
    return x.requires_grad_()


@pytest.mark.parametrize(
    ("name", "params"),
    [
        ("avg-topk", {}),
        ("t-max-avg", {"threshold": 1.5}),
        ("t-max-avg", {"threshold": 0.5, "k": 9, "condition": "all"}),
        ("median", {}),
        ("rank-weighted", {}),
    ],
)
@pytest.mark.parametrize("shape", [(3, 19, 7, 7), (2, 3, 4, 8), (2, 32, 14, 14), (1, 1, 16, 16), (2, 9, 3, 43)])
def test_values_and_gradients_are_those_of_a_stable_sort(name, params, shape):
    pool, x = create_operator(name, output_size=1, **params), tied(*shape)
    found, expected = pool(x).flatten(1), by_sorting(x, name, params)
    dy = torch.randn(expected.shape)
    assert pool.shortcut.refusal is None
    torch.testing.assert_close(*((y, *torch.autograd.grad(y, x, dy)) for y in (found, expected)))


@pytest.mark.parametrize("name", ["avg-topk", "median"])
@pytest.mark.parametrize("size", [16, 64])
def test_infinite_values_and_nan_rank_as_in_torch_with_any_registers(name, size, registers):
    registers(size)
    pool, x = create_operator(name, output_size=1), tied(2, 21, 7, 7).detach()
    x[0, 0, 3, 3], x[0, 1, 2, :], x[0, 2, 0, 0], x[0, 3, 1, 1] = math.inf, -math.inf, math.nan, -math.nan
    torch.testing.assert_close(pool(x).flatten(1), by_sorting(x, name, {}), equal_nan=True)
    assert pool.shortcut.refusal is None


def test_a_cohorts_heads_each_sort_their_own_channels():
    pools = [
        create_operator(name, output_size=1) for name in ("max", "avg", "avg-topk", "t-max-avg", "alpha", "median")
    ]
    site, x = StackedSite(pools), tied(2, 60, 6, 6)
    results = site(x), torch.cat([pool.pool(part) for pool, part in zip(pools, x.chunk(6, 1), strict=True)], 1)
    torch.testing.assert_close(*((y, *torch.autograd.grad(y.square().sum(), x)) for y in results))
    assert site.refusals == [None] * 6
