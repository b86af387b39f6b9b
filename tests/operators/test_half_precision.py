import pytest
import torch

from poolbench import InputError, create_operator
from poolbench.operators import poolbench_operators

BUILT_IN = [each.name for each in poolbench_operators() if not any(f.is_required() for f in each.model_fields.values())]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", BUILT_IN)
def test_no_built_in_overflows_where_the_answer_fits(name, dtype):
    checked = 0
    for geometry in ({"size": 3, "stride": 2, "padding": 1}, {"size": 2}, {"output_size": 1}):
        for scale in (1, 300, 30_000):
            x = (scale * (1 + torch.rand(2, 16, 8, 8, generator=torch.Generator().manual_seed(0)))).to(dtype)
            try:
                module = create_operator(name, channels=16, **geometry).eval().to(dtype)
                found = module(x)
            except InputError:  # it does not take this geometry
                continue
            exact = module.double()(x.double())
            if exact.abs().max() < torch.finfo(dtype).max:
                assert found.dtype == dtype
                torch.testing.assert_close(found.double(), exact, rtol=0.05, atol=0.05 * scale)
                checked += 1
    assert checked
