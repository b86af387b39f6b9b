import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from poolbench import InputError, create_operator

FIVE = ["max", "avg", "avg-topk", "t-max-avg", "alpha"]


@pytest.fixture(params=["torch", "kernel"])
def either_way(request):
    if request.param == "kernel":
        request.getfixturevalue("kernels_everywhere")


def by_definition(name, values, k, threshold=0.7, condition="max", alpha=0.5):
    ordered = sorted(values, reverse=True)
    top, mean = ordered[:k], sum(values) / len(values)
    gate = top[0] if condition == "max" else top[-1]
    return {
        "max": top[0],
        "avg": mean,
        "avg-topk": sum(top) / len(top),
        "t-max-avg": top[0] if gate >= threshold else sum(top) / len(top),
        "alpha": alpha * top[0] + (1 - alpha) * mean,
    }[name]


def spans(extent, size=0, stride=0, padding=0, ceil_mode=False, output_size=0):
    """Each window's positions along an axis. Their number comes from torch."""
    if output_size:
        return [
            range(math.floor(i * extent / output_size), math.ceil((i + 1) * extent / output_size))
            for i in range(output_size)
        ]
    count = F.max_pool1d(torch.zeros(1, extent), size, stride, padding, ceil_mode=ceil_mode).shape[-1]
    return [
        [p for p in range(i * stride - padding, i * stride - padding + size) if 0 <= p < extent] for i in range(count)
    ]


windowed = st.integers(1, 6).flatmap(
    lambda size: st.fixed_dictionaries(
        {
            "size": st.just(size),
            "stride": st.integers(1, 5),
            "padding": st.integers(0, size // 2),
            "ceil_mode": st.booleans(),
        }
    )
)
geometries = windowed | st.fixed_dictionaries({"output_size": st.integers(1, 7)})
sides = st.integers(6, 13)
PARAMS = {"alpha": [{"alpha": 0.3}], "t-max-avg": [{"condition": "max"}, {"condition": "all", "threshold": 0.25}]}


def coarse(height, width, channels=2):
    """Quarter steps, so that ties and values at the threshold are common."""
    return (
        torch.randint(-4, 5, (2, channels, height, width), generator=torch.Generator().manual_seed(height * width)) / 4
    )


@pytest.mark.parametrize(("name", "params"), [(name, params) for name in FIVE for params in PARAMS.get(name, [{}])])
@given(geometry=geometries, height=sides, width=sides)
def test_output_is_that_of_a_plain_loop(name, params, geometry, height, width):
    x, rows, columns = coarse(height, width, 1).double(), spans(height, **geometry), spans(width, **geometry)
    full = geometry.get("size", 0) ** 2 or max(map(len, rows)) * max(map(len, columns))
    expected = [
        [
            [
                by_definition(name, [image[r][c] for r in row for c in column], math.ceil(3 * full / 8), **params)
                for column in columns
            ]
            for row in rows
        ]
        for image in x[:, 0].tolist()
    ]
    torch.testing.assert_close(
        create_operator(name, **geometry, **params)(x)[:, 0], torch.tensor(expected, dtype=torch.float64)
    )


@pytest.mark.parametrize("name", FIVE)
@pytest.mark.parametrize(
    "geometry", [{"size": 2}, {"size": 3, "stride": 2, "padding": 1, "ceil_mode": True}, {"output_size": 1}]
)
@pytest.mark.usefixtures("either_way")
def test_the_backward_is_the_derivative(name, geometry):
    x = (torch.randperm(72, generator=torch.Generator().manual_seed(0)).double() / 37 - 1).view(1, 2, 6, 6)
    assert torch.autograd.gradcheck(create_operator(name, **geometry), x.requires_grad_())


@pytest.mark.parametrize(
    ("name", "gradient"),
    [
        ("max", [1, 0, 0, 0]),
        ("avg", [0.25] * 4),
        ("avg-topk", [0.5, 0.5, 0, 0]),
        ("alpha", [0.625, 0.125, 0.125, 0.125]),
    ],
)
@pytest.mark.usefixtures("either_way")
def test_among_ties_the_first_ranks_highest_and_the_gradient_sums_to_one(name, gradient):
    x = torch.zeros(1, 1, 2, 2, requires_grad=True)
    create_operator(name)(x).backward()
    assert x.grad.flatten().tolist() == gradient


@pytest.mark.parametrize(
    ("window", "on_max", "on_all"),
    [([0.9, 0.5, 0.1, 0.1], 0.9, 0.7), ([0.9, 0.8, 0.1, 0.1], 0.9, 0.9), ([0.6, 0.4, 0.1, 0.1], 0.5, 0.5)],
)
@pytest.mark.usefixtures("either_way")
def test_t_max_avg_has_both_published_conditions(window, on_max, on_all):
    x = torch.tensor(window).view(1, 1, 2, 2)
    assert [create_operator("t-max-avg", condition=c)(x).item() for c in ("max", "all")] == pytest.approx(
        [on_max, on_all]
    )


@pytest.mark.parametrize("name", FIVE)
@pytest.mark.parametrize("place", range(4))
@pytest.mark.usefixtures("either_way")
def test_nan_is_never_hidden(name, place):
    x = torch.tensor([1.0, 2, 3, 4]).index_fill(0, torch.tensor(place), math.nan).view(1, 1, 2, 2)
    assert create_operator(name)(x).isnan().all()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("avg-topk", {"size": 2, "k": 6}, "k = 6, but a 2×2 window holds 4 values"),
        ("max", {"size": 2, "padding": 2}, "over half of size"),
        ("max", {"size": 2, "output_size": 1}, "either size or output_size"),
        ("alpha", {"alpha": 1.5}, "less than or equal to 1"),
        ("alpha", {"alpha": [0.1, 0.2]}, "one value"),
        ("alpha", {"alpha": 1, "learnable": True}, "strictly between"),
        ("tmax-avg", {}, r"did you mean t-max-avg\?"),
    ],
)
def test_impossible_operators_are_refused(name, options, message):
    with pytest.raises(InputError, match=message):
        create_operator(name, **options)
