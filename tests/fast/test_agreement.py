import pytest
import torch

from poolbench.fast.agreement import Rounding, disagreement, observe


@pytest.mark.parametrize(("mean", "agrees"), [(3e-8, True), (1e-3, False)])
def test_a_running_mean_of_nothing_but_rounding_is_judged_by_the_deviation(mean, agrees):
    def results(mean):
        buffers = {"norm.running_mean": torch.full([8], mean), "norm.running_var": torch.ones(8)}
        return observe(torch.ones(2, 3), {}, buffers)

    problem = disagreement(results(mean), results(1e-9), lambda: results(1e-9), Rounding(1e-4, 1e-3, 1e-6), {})
    assert (problem is None) == agrees


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_a_difference_in_a_large_gradients_last_row_is_found_at_any_scale(scale):
    right = torch.full([3000, 1000], float(scale))
    wrong = torch.cat([right[:-1], right[-1:] * 2])
    found, expected = (observe(torch.ones(2, 3), {"weight": each}, {}) for each in (wrong, right))
    assert "gradient of weight" in disagreement(found, expected, lambda: expected, Rounding(1e-4, 1e-3, 1e-6), {})[0]
