"""Traced reductions against the same code run by torch."""

import copy
import cProfile
import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import PrivateAttr
from torch.utils.checkpoint import checkpoint

from poolbench import create_operator
from poolbench.fast.kernels.planning import has_kernel
from poolbench.fast.kernels.shortcut import add_kernels
from poolbench.fast.stacking.site import StackedSite
from poolbench.operators.rank_pool import Mix, RankPool
from poolbench.plugin import Geometry, WindowOperator

pytestmark = pytest.mark.usefixtures("kernels_everywhere")

BUILT_IN = ["min", "median", "rank-weighted", "lp", "gem", "softpool", "adapool", "detail-preserving", "gated"]
ON_TIES_TOO = {
    "softmax": lambda w: (w * (w / 2).softmax(-1)).sum(-1) + w.log_softmax(-1)[..., 0] + w.logsumexp(-1),
    "extremes": lambda w: w.amax(-1) - 2 * w.amin(-1) + 3 * w.max(-1).values * w.min(-1).values,
    "pairs": lambda w: torch.maximum(w[..., 0], w[..., 1]) + 2 * torch.minimum(*w[..., 2:].unbind(-1)),
    "sorted": lambda w: (w.sort(dim=-1, stable=True).values * torch.arange(4)).cumsum(-1).flip(-1).mean(-1),
    "moments": lambda w: w.var(-1) + w.std(-1, correction=0) + w.norm(dim=-1) + w.norm(p=1, dim=-1),
    "corners": lambda w: (w.clamp(-0.5, 0.5) + w.abs() * w.sign() + w.relu() + F.leaky_relu(w, 0.2)).sum(-1),
    "smooth": lambda w: (F.softplus(w) + F.silu(w) + w.tanh() + (2 - w).rsqrt() + 1 / (w + 3)).sum(-1),
    "powers": lambda w: (w**2 + w**3 + (w + 2) ** -1.5 + 2**w + (w - 2) ** -3 + w.abs() ** 1.5).sum(-1),
    "masks": lambda w: (w.masked_fill((w > 0) & ~(w == 1) | (w <= -1), 2) * ((w != 0) + (w < 0.5))).sum(-1),
    "gathered": lambda w: w.gather(-1, w.abs().argmax(-1, keepdim=True)).squeeze(-1),
    "shapes": lambda w: torch.cat([w, torch.stack([w[..., 0]] * 2, -1)], -1).unflatten(-1, (2, 3)).amax(-2).sum(-1),
    "held": lambda w: (w * w.detach() + torch.ones_like(w) + torch.full_like(w, 2) % 4).sum(-1),
}
WITHOUT_TIES = {  # torch does not say which of equal values these take
    "topk": lambda w: w.topk(2).values.mean(-1) + w.topk(1, largest=False).values[..., 0],
    "middle": lambda w: w.median(-1).values + 2 * w.kthvalue(3, -1).values,
}


class Straight(torch.autograd.Function):
    forward = staticmethod(lambda context, x: x.sign())
    backward = staticmethod(lambda context, grad: grad)


def counting():
    calls = itertools.count()
    return lambda w: w.mean(-1) * (1 + next(calls) // 5)


def privately_random():
    source = random.Random(0)
    return lambda w: w.mean(-1) if source.random() < 0.5 else w.amax(-1)


def hooked(w):
    doubled = w * 2
    if doubled.requires_grad:
        doubled.register_hook(torch.neg)
    return doubled.sum(-1)


LEFT_TO_TORCH = {
    "random": lambda w: w.mean(-1) + 0 * torch.rand(()),
    "python-random": lambda w: w.mean(-1) * (random.random() < 2),
    "privately-random": privately_random(),
    "counting": counting(),
    "across-channels": lambda w: w.softmax(1).sum(-1),
    "across-images": lambda w: w.sum(-1) * (w.amax(0).amax(-1) < 100),
    "flipped": lambda w: w.flip(2).sum(-1),
    "branching": lambda w: w.sum(-1) if w.max() < 100 else w.mean(-1),
    "by-batch": lambda w: w.sum(-1) * (2 if len(w) == 7 else 1),
    "by-map": lambda w: w.sum(-1) / w.shape[2],
    "through-numpy": lambda w: w.sum(-1) * float(w.detach().numpy().max()),
    "in-place": lambda w: w.mul_(2).sum(-1),
    "own-gradient": lambda w: Straight.apply(w).sum(-1),
    "hooked": hooked,
    "truncating": lambda w: w.sum(-1) + (w / 100).long().sum(-1),
    "no-rule": lambda w: w.erf().sum(-1),
}


def pool_of(reduction, weights=None):
    class Plugin(WindowOperator):
        name = "plugin"

        def weights(self, channels):
            return weights or {}

        def reduce(self, window, **own):
            return reduction(window, **own)

    return add_kernels(Plugin().build(5, Geometry(2)))


def coarse(*shape):
    """Multiples of a quarter, so that ties, zeros and values at a threshold are common."""
    return torch.randint(-4, 5, shape, generator=torch.Generator().manual_seed(sum(shape))).double() / 4


def assert_same(fast, plain, leaves):
    grad = torch.randn(plain.shape, generator=torch.Generator().manual_seed(0)).to(plain)
    torch.testing.assert_close(fast, plain)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, grad) for y in (fast, plain)))


@pytest.mark.parametrize("name", [*ON_TIES_TOO, *WITHOUT_TIES])
def test_each_rule_has_torchs_value_and_gradient(name):
    pool, x = pool_of((ON_TIES_TOO | WITHOUT_TIES)[name]), coarse(4, 5, 12, 12)
    x = (x if name in ON_TIES_TOO else x + torch.rand(x.shape) / 10).requires_grad_()
    assert_same(pool(x), pool.pool(x), x)
    assert pool.shortcut.refusal is None


@pytest.mark.parametrize("name", LEFT_TO_TORCH)
def test_what_a_kernel_could_get_wrong_is_left_to_torch(name):
    states = torch.get_rng_state(), random.getstate()
    assert not has_kernel(pool_of(LEFT_TO_TORCH[name]), coarse(7, 5, 4, 4).requires_grad_())
    assert torch.equal(torch.get_rng_state(), states[0])
    assert random.getstate() == states[1]


def test_an_operator_that_keeps_state_runs_at_every_call():
    state = {"calls": 0}

    class Private(WindowOperator):
        name = "private"
        _calls: list = PrivateAttr(default_factory=list)

        def reduce(self, window):
            self._calls.append(1)
            return window.mean(-1) * (len(self._calls) <= 100)

    class Outside(WindowOperator):
        name = "outside"

        def reduce(self, window):
            state["calls"] += 1
            return window.mean(-1) * (state["calls"] <= 100)

    for pool in (add_kernels(each().build(1, Geometry(2))) for each in (Private, Outside)):
        assert sum(pool(torch.ones(1, 1, 2, 2)).item() for _ in range(110)) == 100


def test_weights_of_every_usual_shape_learn():
    def reduction(w, one, each, flat, place, both):
        return (w * place + w.square() * both * flat.view(1, -1, 1, 1, 1)).sum(-1) * each.exp() + one

    shapes = {"one": (), "each": (5, 1, 1), "flat": (5,), "place": (4,), "both": (5, 1, 1, 4)}
    pool, x = (
        pool_of(reduction, {name: torch.randn(shape) for name, shape in shapes.items()}).double(),
        coarse(2, 5, 6, 6),
    )
    assert_same(pool(x), pool.pool(x), list(pool.parameters()))
    assert pool.shortcut.refusal is None


@pytest.mark.parametrize("name", BUILT_IN)
def test_built_in_reductions_share_a_site_with_its_relu(name):
    pools = [create_operator(each, channels=3, size=2, padding=1).double() for each in (name, "t-max-avg", "lip", name)]
    x, site = coarse(2, 12, 5, 4).requires_grad_(), StackedSite(pools)
    fast = site(x, "relu")
    plain = [getattr(pool, "pool", pool)(part) for pool, part in zip(pools, x.relu().chunk(4, 1), strict=True)]
    assert [bool(group.plan) for groups in site._groups.values() for group in groups] == [True, False, True]
    assert_same(fast, torch.cat(plain, 1), [x, *site.parameters()])


@pytest.mark.parametrize("activation", [None, "relu", "tanh"])
@settings(max_examples=8, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(1, 4), st.integers(1, 5), st.integers(0, 2), st.booleans(), st.integers(4, 9), st.integers(4, 9))
def test_the_rank_family_agrees_in_any_geometry(activation, size, stride, padding, ceil_mode, height, width):
    mixes = [
        Mix(max_share=1),
        Mix(),
        Mix(max_share=0.3),
        Mix(k="default"),
        Mix(k="default", threshold=0.5, condition="all"),
    ]
    pools = [RankPool(Geometry(size, stride, min(padding, size // 2), ceil_mode), mix) for mix in mixes]
    x = coarse(2, 10, height, width).float().requires_grad_()
    parts = (getattr(x, activation)() if activation else x).chunk(len(pools), 1)
    plain = torch.cat([pool(part) for pool, part in zip(pools, parts, strict=True)], 1)
    assert_same(StackedSite(pools)(x, activation), plain, x)


def test_a_gradient_that_relu_blocks_is_not_nan():
    x = torch.full((1, 5, 2, 2), -1.0, requires_grad=True)
    StackedSite([pool_of(lambda w: w.square().mean(-1).sqrt())])(x, "relu").sum().backward()
    assert not x.grad.any()


@pytest.mark.parametrize("name", [*BUILT_IN, "avg-topk"])
def test_nan_and_infinity_go_where_torch_sends_them(name):
    pool, x = create_operator(name, channels=2), coarse(3, 2, 4, 4).float()
    x[0, 0, 0, 1], x[1, 0, 1, 1], x[2, 1, 3, 2] = math.nan, math.inf, -math.inf
    torch.testing.assert_close(pool(x), pool.pool(x), equal_nan=True)


def test_a_module_with_a_kernel_is_still_an_ordinary_module():
    pool, x = create_operator("gem", channels=2).double(), (coarse(1, 2, 4, 4) + 2).requires_grad_()
    assert torch.autograd.gradgradcheck(pool, x)
    assert torch.equal(copy.deepcopy(pool)(x).relu_(), pool(x))
    with torch.inference_mode():
        torch.testing.assert_close(create_operator("gem", channels=2)(x.float()), pool(x).float())


@pytest.mark.parametrize("first", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_the_mode_of_the_first_call_does_not_stick(first):
    pool, x = create_operator("alpha", learnable=True).double(), coarse(2, 3, 4, 4).requires_grad_()
    with first():
        fast = checkpoint(pool, x, use_reentrant=False)
    assert_same(fast if fast.requires_grad else pool(x), pool.pool(x), [x, pool.logit])


def test_a_kernel_is_built_under_a_profiler():
    pool, x = pool_of(lambda w: w.mean(-1)), coarse(2, 5, 4, 4)
    with cProfile.Profile():
        torch.testing.assert_close(pool(x), F.avg_pool2d(x, 2))
    assert pool.shortcut.refusal is None


@pytest.mark.parametrize(
    ("reduction", "value"),
    [
        (lambda w: (10 * w.double()).exp().mean(-1).log().div(10).to(w.dtype), 9.0),
        (lambda w: (F.softplus(4 * w) * w).sum(-1) / F.softplus(4 * w).sum(-1), -5.0),
        (lambda w: w.abs().log1p().mean(-1), 1e-12),
    ],
)
def test_a_reduction_keeps_its_precision_on_inputs_unlike_its_first(reduction, value):
    pool = pool_of(reduction)
    pool(coarse(2, 5, 4, 4).float())
    assert pool(torch.full((2, 5, 4, 4), value)).flatten().tolist() == pytest.approx([value] * 40, rel=1e-5, abs=0)
