import torch
import torch.nn.functional as F

from poolbench.fast.stacking.batch_norm import batch_norm, is_needed


def test_large_maps_are_normalised_as_precisely_as_in_torchs_usual_layout():
    source = torch.Generator().manual_seed(0)
    x = (torch.randn(30, 8, 96, 100, generator=source) + 5).contiguous(memory_format=torch.channels_last)
    weight, bias, dy = (torch.randn(shape, generator=source) for shape in ([8], [8], x.shape))

    def results(normalise, dtype):
        leaves = [each.to(dtype, copy=True).requires_grad_() for each in (x, weight, bias)]
        running = torch.zeros(8, dtype=dtype), torch.ones(8, dtype=dtype)
        y = normalise(leaves[0], running, *leaves[1:])
        return (
            y.detach(),
            *running,
            *torch.autograd.grad(y, leaves, dy.to(y).contiguous(memory_format=torch.channels_last)),
        )

    found = results(lambda *given: batch_norm(*given, 0.1, 1e-5), torch.float32)
    exact = results(lambda x, running, *weights: F.batch_norm(x, *running, *weights, True, 0.1, 1e-5), torch.float64)
    errors = [float((ours - theirs).norm() / theirs.norm()) for ours, theirs in zip(found, exact, strict=True)]
    assert is_needed(x)
    assert max(errors[:4]) < 3e-6
    assert max(errors[4:]) < 1e-4
