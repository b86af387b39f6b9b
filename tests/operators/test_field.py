import numpy as np
import pytest
import scipy.signal
import torch
import torch.nn.functional as F
from timm.layers import BlurPool2d
from timm.layers.median_pool import MedianPool2d

from poolbench import create_operator
from poolbench.operators.filters import reflected
from poolbench.operators.ranking import ranked


def sample(height=8, width=8):
    return torch.randn(2, 3, height, width, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def pool(name, **options):
    return create_operator(name, channels=3, **options).double().eval()


def randomised(module):
    torch.manual_seed(0)
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    return module


def windows(x):
    """2×2 windows, by torch's own `unfold`."""
    return F.unfold(x, 2, stride=2).view(len(x), x.shape[1], 4, x.shape[2] // 2, -1).movedim(2, -1)


@pytest.mark.parametrize(
    ("name", "params", "window", "value"),
    [
        ("min", {}, [1, 2, 3, 4], 1),
        ("median", {}, [1, 2, 3, 4], 2),
        ("softpool", {}, [1, 2, 3, 4], 3.492653),
        ("adapool", {"beta": 1}, [1, 2, 3, 4], 2.572250),
        ("adapool", {"beta": 0}, [1, 2, 3, 4], 3.492653),
        ("stochastic", {}, [1, 2, 3, 4], 3),
        ("stochastic", {}, [-1, 2, -3, 4], 20 / 6),
        ("stochastic", {}, [-1, -2, -3, -4], -2.5),
        ("rank-weighted", {}, [1, 1, 1, 1], 0.9375),
        ("rank-weighted", {}, [2, 4, 1, 3], 2 + 0.75 + 0.25 + 0.0625),
        ("gem", {}, [-1, 2, 0, 0], 2 ** (1 / 3)),
        ("lp", {"p": 0.5}, [-1, 4, 0, 9], 2.25),
    ],
)
def test_known_values(name, params, window, value):
    x = torch.tensor(window, dtype=torch.float32).view(1, 1, 2, 2)
    assert create_operator(name, **params).eval()(x).item() == pytest.approx(value, abs=2e-6)


def test_softpool_with_overlapping_windows():
    y = create_operator("softpool", size=2, stride=1)(torch.arange(1.0, 10).view(1, 1, 3, 3))
    assert y.flatten().tolist() == pytest.approx([4.5888, 5.5888, 7.5888, 8.5888], abs=1e-4)


ORACLES = [
    ("median", {"size": 3, "stride": 2}, MedianPool2d(3, 2)),
    ("median", {"size": 6, "stride": 1}, MedianPool2d(6, 1)),
    ("min", {"size": 3}, lambda x: x.unfold(2, 3, 3).unfold(3, 3, 3).amin((-1, -2))),
    ("lp", {"p": 3}, lambda x: F.lp_pool2d(x.abs(), 3, 2) / 4 ** (1 / 3)),
    ("gem", {"output_size": 1}, lambda x: x.clamp(min=1e-6).pow(3).mean((2, 3), keepdim=True).pow(1 / 3)),
    ("identity", {}, lambda x: x),
    ("lip", {"size": 3, "padding": 1}, lambda x: F.avg_pool2d(x, 3, padding=1, count_include_pad=False)),
    ("universal", {"output_size": 3}, lambda x: F.adaptive_avg_pool2d(x, 3)),
    ("blur", {}, BlurPool2d(3).double()),
    ("blur", {"taps": 5}, BlurPool2d(3, filt_size=5).double()),
    ("blur", {"border": "zeros"}, BlurPool2d(3, pad_mode="constant").double()),
    ("max-blur", {}, lambda x: BlurPool2d(3).double()(F.max_pool2d(x, 2, 1))),
    ("spp", {}, lambda x: torch.cat([F.adaptive_max_pool2d(x, n).flatten(1) for n in (1, 2, 4)], 1)[..., None, None]),
    (
        "fractional-max",
        {"ratio": 1.5},
        lambda x: F.fractional_max_pool2d(
            x, 2, output_ratio=(0.6667, 0.6667), _random_samples=torch.full((2, 3, 2), 0.5).double()
        ),
    ),
    ("s3pool", {}, lambda x: F.avg_pool2d(F.max_pool2d(F.pad(x, (0, 1, 0, 1), value=-99), 2, 1), 2)),
]


@pytest.mark.parametrize("sides", [(8, 8), (9, 14)])
@pytest.mark.parametrize(("name", "options", "oracle"), ORACLES, ids=[each[0] for each in ORACLES])
def test_agrees_with_an_independent_oracle(name, options, oracle, sides):
    x = sample(*sides)
    torch.testing.assert_close(pool(name, **options)(x), oracle(x))


@pytest.mark.parametrize(("sides", "size"), [((8, 8), 4), ((9, 10), 4), ((8, 11), 3), ((4, 6), 6)])
def test_spectral_is_scipys_resampling(sides, size):
    x = sample(*sides)
    expected = scipy.signal.resample(scipy.signal.resample(x.numpy(), size, axis=2), size, axis=3)
    np.testing.assert_allclose(pool("spectral", output_size=size)(x), expected, atol=1e-9)


def test_gated_mixes_by_its_mask_and_a_border_window_uses_the_part_that_lies_on_the_map():
    module, x = randomised(pool("gated", size=3, stride=2, padding=1)), sample(7, 7)
    gate = F.conv2d(x, module.mask.expand(3, 1, 3, 3), stride=2, padding=1, groups=3).sigmoid()
    expected = gate * F.max_pool2d(x, 3, 2, 1) + (1 - gate) * F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)
    torch.testing.assert_close(module(x), expected)


def test_detail_preserving_follows_its_formula():
    module, x = randomised(pool("detail-preserving")), sample()
    alpha, power, w = module.weights["log_alpha"].exp(), module.weights["log_lambda"].exp(), windows(x)
    detail = (w - w.mean(-1, keepdim=True)) ** 2 + 0.001
    weights = alpha + (detail / detail.mean(-1, keepdim=True)) ** (power / 2)
    torch.testing.assert_close(module(x), (weights * w).sum(-1) / weights.sum(-1))


def test_trained_lip_and_universal_weigh_by_a_softmax_of_their_logits():
    lip, universal, x = randomised(pool("lip")), randomised(pool("universal")), sample()
    importance = 12 * F.instance_norm(lip.conv(x), weight=lip.norm.weight, bias=lip.norm.bias).sigmoid()
    for module, logits in ((lip, importance), (universal, universal.conv(x))):
        torch.testing.assert_close(module(x), (windows(logits).softmax(-1) * windows(x)).sum(-1))


def test_stochastic_draws_in_proportion_to_the_values():
    torch.manual_seed(0)
    draws = create_operator("stochastic")(torch.tensor([[1.0, 0], [3, 4]]).expand(20_000, 1, 2, 2))
    assert [(draws == value).float().mean() for value in (0, 1, 3, 4)] == pytest.approx(
        [0, 1 / 8, 3 / 8, 4 / 8], abs=0.01
    )


def test_s3pool_keeps_sorted_distinct_rows_from_each_strip():
    torch.manual_seed(0)
    module, x = (
        create_operator("s3pool", size=1, stride=2, strip=2),
        torch.arange(8.0).view(1, 1, 8, 1).expand(1, 1, 8, 8),
    )
    kept = {tuple(module(x)[0, 0, :, 0].tolist()) for _ in range(400)}
    assert len(kept) == 36  # two of four rows, in each of two strips
    assert all(a < b < 4 <= c < d for a, b, c, d in kept)


def test_fractional_max_moves_its_windows_in_training():
    torch.manual_seed(0)
    module, x = create_operator("fractional-max"), sample(12, 12)
    assert len({module(x).sum().item() for _ in range(10)}) > 1


@pytest.mark.parametrize(("per", "count"), [("layer", 1), ("channel", 3)])
def test_a_learned_alpha_starts_as_the_fixed_one(per, count):
    module = pool("alpha", alpha=0.25, learnable=True, per=per)
    assert sum(weight.numel() for weight in module.parameters()) == count
    torch.testing.assert_close(module(sample()), pool("alpha", alpha=0.25)(sample()), atol=1e-6, rtol=0)


def test_the_reflection_for_gpus_is_torchs():
    assert torch.equal(reflected(sample(5, 7), 1, 2), F.pad(sample(5, 7), (1, 2, 1, 2), "reflect"))


def test_large_windows_rank_as_a_stable_sort_does():
    values = torch.tensor([-0.0, 0, 1, -1, 1e-40, -1e-40, 2.5, -3e38, -torch.inf, torch.nan, -torch.nan])
    x = values[torch.randint(len(values), (50, 40), generator=torch.Generator().manual_seed(0))].requires_grad_()
    ours, theirs = ranked(x)[0], x.sort(dim=-1, descending=True, stable=True).values
    slope = torch.arange(40.0).expand(50, -1)
    assert torch.equal(*(torch.autograd.grad(each, x, slope)[0] for each in (ours, theirs)))
