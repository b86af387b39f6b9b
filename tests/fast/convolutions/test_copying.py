import math

import pytest
import torch

from poolbench.fast.convolutions.copying import clear, transpose


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 16, 5), (2, 37, 20)])
def test_a_transpose_is_exact_and_writes_nothing_else(shape, dtype):
    x, bias = torch.randn(shape, dtype=dtype), torch.randn(shape[1], dtype=dtype)
    x[0, 0, 0] = math.inf
    around = torch.full([extent + 2 for extent in x.mT.shape], 7.0, dtype=dtype)
    transpose(x, around[1:-1, 1:-1, 1:-1], bias)
    assert torch.equal(around, torch.nn.functional.pad(x.mT + bias, [1] * 6, value=7))


def test_clearing_keeps_to_its_rows():
    around = torch.ones(5, 9)
    clear(around[1:4, 2:7])
    assert around.sum() == 45 - 15
    assert not around[1:4, 2:7].any()


def test_tensors_that_do_not_fit_are_refused():
    with pytest.raises(ValueError, match="does not fit"):
        transpose(torch.empty(1, 3, 4), torch.empty(1, 3, 4))
    with pytest.raises(ValueError, match="contiguous rows"):
        clear(torch.empty(3, 4).T)
