import pytest
import torch

from poolbench import create_operator
from poolbench.fast.kernels import custom_ops, launching


def value_and_gradient(pool, x):
    y = pool(x)
    return y, *torch.autograd.grad(y.square().sum(), x)


@pytest.mark.parametrize(("images", "is_broken"), [(64, False), (1, False), (64, True)])
def test_under_torch_compile_top_k_keeps_its_kernels_and_its_values(images, is_broken, monkeypatch):
    pool, launches, built = create_operator("t-max-avg", size=3, stride=2, padding=1), [], launching._built
    x = torch.randn(images, 5, 9, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)

    def noting(*given):
        launches.append(given)
        return 1 / 0 if is_broken else built(*given)

    monkeypatch.setattr(launching, "_built", noting)
    monkeypatch.setattr(custom_ops, "_plans", {})
    torch.compiler.reset()
    compiled = torch.compile(pool, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(value_and_gradient(compiled, x), value_and_gradient(pool.pool, x))
    assert bool(launches) == (images > 1)


def test_the_custom_operator_passes_torchs_own_checks():
    description = custom_ops.describe_pool(create_operator("avg-topk"))
    results = torch.library.opcheck(custom_ops.rank_pool, (torch.randn(8, 9, 16, 16, requires_grad=True), description))
    assert set(results.values()) == {"SUCCESS"}


def test_an_export_holds_only_torchs_own_operators():
    assert (
        "poolbench"
        not in torch.export.export(create_operator("t-max-avg"), (torch.randn(2, 3, 8, 8),)).graph_module.code
    )
