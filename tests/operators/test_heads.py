"""The heads for maps and tokens, against timm's layers or their papers' formulas, in values and in gradients."""

import pytest
import torch
import torch.nn.functional as F
from timm import layers

from poolbench import InputError, create_operator

CHANNELS = 16


def head(name, **params):
    torch.manual_seed(0)
    module = create_operator(name, channels=CHANNELS, output_size=1, **params).double()
    for weight in module.parameters():
        weight.data += 0.3 * torch.randn_like(weight)
    return module


def tokens(x):
    return x.flatten(2).transpose(1, 2)


def assert_same_function(ours, oracle):
    x = torch.randn(3, CHANNELS, 5, 4, dtype=torch.float64, requires_grad=True)
    found, expected = ours(x).flatten(1), oracle(x).flatten(1)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), x) for y in (found, expected)))


def test_avg_max():
    assert_same_function(head("avg-max"), layers.SelectAdaptivePool2d(pool_type="catavgmax"))


def test_mean_std():
    assert_same_function(head("mean-std"), lambda x: torch.cat(torch.std_mean(x, (2, 3))[::-1], 1))


@pytest.mark.parametrize("side", [1, 3])
def test_mean_std_has_a_finite_gradient_on_a_constant_map(side):
    x = torch.full((1, CHANNELS, side, side), 2.0, requires_grad=True)
    (y := head("mean-std")(x)).sum().backward()
    assert y.flatten().tolist() == [2] * CHANNELS + [0] * CHANNELS
    torch.testing.assert_close(x.grad, torch.full_like(x, side**-2))


def test_lse_starts_at_10_and_also_pools_windows():
    assert_same_function(create_operator("lse", output_size=1).double(), layers.LsePlus2d().double())
    assert_same_function(
        create_operator("lse", size=2, r=3).double(), lambda x: F.avg_pool2d((3 * x).exp(), 2).log() / 3
    )


def test_attention():
    ours, oracle = head("attention", heads=4), layers.AttentionPoolLatent(CHANNELS, num_heads=4).double()
    pool = ours.pool
    weights = {"latent": pool.latent, "kv.weight": torch.cat([pool.key.weight, pool.value.weight])}
    weights["kv.bias"] = torch.cat([torch.randn(CHANNELS), pool.value.bias])  # the keys' bias has no effect
    for name, layer in {"q": pool.query, "proj": pool.output, "mlp.fc1": pool.mlp[0], "mlp.fc2": pool.mlp[2]}.items():
        weights |= {f"{name}.weight": layer.weight, f"{name}.bias": layer.bias}
    oracle.load_state_dict(weights)
    assert_same_function(ours, lambda x: oracle(tokens(x)))


@pytest.mark.parametrize(("heads", "gamma"), [(1, None), (4, None), (2, 2.0)])
def test_simpool(heads, gamma):
    ours, oracle = head("simpool", heads=heads, gamma=gamma), layers.SimPool2d(CHANNELS, heads, gamma=gamma).double()
    oracle.load_state_dict({k.replace("query", "q").replace("key", "k"): v for k, v in ours.pool.state_dict().items()})
    assert_same_function(ours, oracle)


def test_gated_attention():
    ours = head("gated-attention", hidden=7)
    v, u, w = ours.pool.content.weight, ours.pool.gate.weight, ours.pool.score.weight[0]

    def pooled(bag):
        scores = torch.stack([w @ ((v @ each).tanh() * (u @ each).sigmoid()) for each in bag])
        return scores.softmax(0) @ bag

    assert_same_function(ours, lambda x: torch.stack(list(map(pooled, tokens(x)))))


def test_efficient_probing():
    ours = head("efficient-probing", queries=4)

    def oracle(x):
        queries, shares = ours.pool.queries, ours.pool.value(tokens(x)).chunk(4, 2)
        pairs = zip(queries, shares, strict=True)
        return torch.cat([F.scaled_dot_product_attention(q.expand(3, 1, -1), tokens(x), v) for q, v in pairs], 2)

    assert_same_function(ours, oracle)


def test_heads_that_do_not_divide_the_channels_are_refused():
    with pytest.raises(InputError, match="heads = 5 does not divide the 16 channels"):
        head("attention", heads=5)
