import onnxruntime
import pytest
import torch
from torch import nn

from poolbench import InputError, create_operator
from poolbench.inference.exporting import export_model
from poolbench.plugin.registry import Registry

X = torch.randn(4, 8, 6, 6, generator=torch.Generator().manual_seed(0))


class SideBySide(nn.Module):
    """One export of all operators is much quicker than one of each."""

    def __init__(self, modules):
        super().__init__()
        self.operators = nn.ModuleDict(modules)

    def forward(self, x):
        return torch.cat([operator(x).flatten(1) for operator in self.operators.values()], 1)


def built_ins():
    """Each at a 2×2 window, or else globally."""
    for each in Registry().registrations("operator"):
        if each.origin.name == "poolbench" and not any(f.is_required() for f in each.model.model_fields.values()):
            try:
                yield each.name, create_operator(each.name, channels=8, output_size=1 if each.model.head_only else None)
            except InputError:
                yield each.name, create_operator(each.name, channels=8, output_size=1)


def test_every_built_in_operator_exports_also_after_it_was_traced(tmp_path):
    modules = dict(built_ins()) | {"sorting": create_operator("t-max-avg", output_size=1)}
    model = SideBySide(modules | {"a model's own": nn.AdaptiveMaxPool2d((4, 2))}).eval()
    expected = model(X).detach()
    torch.jit.trace(model, X, check_trace=False)
    program = torch.export.export(model, (X,))
    torch.testing.assert_close(program.module()(X), expected, atol=1e-4, rtol=1e-4)
    export_model(model, X.shape[1:], {}, tmp_path / "all.onnx")
    [found] = onnxruntime.InferenceSession(tmp_path / "all.onnx").run(None, {"pixels": X.numpy()})
    torch.testing.assert_close(torch.from_numpy(found), expected, atol=1e-4, rtol=1e-4)


class Noisy(nn.Module):
    def forward(self, x):
        return torch.rand_like(x).flatten(1)


class OtherWhenExported(nn.Module):
    def forward(self, x):
        return x.flatten(1) * (-9 if torch.compiler.is_exporting() else 9)


@pytest.mark.parametrize(("model", "message"), [(Noisy, "another result each time"), (OtherWhenExported, "differ by")])
def test_a_file_that_would_not_match_is_not_written(tmp_path, model, message):
    with pytest.raises(InputError, match=message):
        export_model(model(), (1, 2, 2), {}, tmp_path / "model.pt2")
    assert not (tmp_path / "model.pt2").exists()
