"""The product kernel against einsum. The values are small whole numbers, so every order of summing is exact."""

import math
import random

import pytest
import torch

from poolbench.fast.convolutions.products import multiply

RULES = ["pij,pjk->pik", "pji,pjk->pik", "nghwijc,gijck->nghwk", "nhwjc,nhwk->njck", "nj,jk->nk", "nhjk,jk->nhk"]
GUARD = 777.0


def guarded(shape, dtype):
    """A view, and the larger tensor in whose middle it lies."""
    around = torch.full([extent + 2 for extent in shape], GUARD, dtype=dtype)
    view = around[(slice(1, -1),) * len(shape)]
    return view.copy_(torch.randint(-3, 4, shape)), around


@pytest.mark.parametrize("size", [16, 32, 64])
@pytest.mark.parametrize("rule", RULES)
def test_any_shape_gives_einsum_and_writes_nothing_else(rule, size, registers):
    registers(size)
    source, names = random.Random(rule), rule.replace("->", ",").split(",")
    torch.manual_seed(0)
    for columns in (1, 3, 16, 17, 50, 64, 65, 150):
        dtype, mode = source.choice([torch.float32, torch.float64]), source.choice(["fresh", "add", "bias"])
        choices = [1, 2, 3, 5] if len(names[0]) > 3 else [1, 2, 7, 19, 41]
        extents = {name: source.choice(choices) for name in names[0]} | {"k": columns}
        (a, _), (b, _), (out, around) = (guarded([extents[name] for name in each], dtype) for each in names)
        start = {"fresh": None, "add": out, "bias": torch.arange(columns, dtype=dtype)}[mode]
        expected = torch.einsum(rule, a, b) + (0 if start is None else start)
        assert torch.equal(multiply(rule, a, b, out, start), expected)
        out.fill_(GUARD)
        assert around.eq(GUARD).all()


def test_a_nan_stays_in_its_own_row_and_column():
    a, b = torch.ones(2, 9, 4), torch.ones(2, 4, 21)
    a[0, 3, 1], b[0, 2, 20] = math.nan, math.inf
    torch.testing.assert_close(multiply("pij,pjk->pik", a, b, torch.empty(2, 9, 21)), a @ b, equal_nan=True)


@pytest.mark.parametrize(
    "b", [torch.empty(2, 5, 6), torch.empty(1, 4, 6), torch.empty(2, 4, 6).double(), torch.empty(2, 6, 4).mT]
)
def test_tensors_that_do_not_fit_the_rule_are_refused(b):
    with pytest.raises(ValueError, match="pij,pjk->pik"):
        multiply("pij,pjk->pik", torch.empty(2, 3, 4), b, torch.empty(2, 3, 6))
