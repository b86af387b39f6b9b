"""Writes a model with torch's own exporters, and keeps the file only if it gives what the model gives."""

import copy
import io
import json
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from poolbench.errors import InputError, describe
from poolbench.files import replacing
from poolbench.plugin import Geometry

Runner = Callable[[Tensor], Tensor]

_TOLERANCE = 1e-3
"""In any class's probability."""


def check_output(path: Path) -> None:
    """Fail before a model is loaded, which may mean training it."""
    if path.suffix.lower() not in (".pt2", ".onnx"):
        raise InputError(f"{path}: end the name with .pt2 or .onnx, which chooses the format")
    if path.suffix.lower() == ".onnx" and not all(map(find_spec, ("onnx", "onnxscript", "onnxruntime"))):
        raise InputError("ONNX needs more libraries: pip install 'poolbench[onnx]'")


def export_model(model: nn.Module, shape: tuple[int, int, int], facts: Mapping[str, object], path: Path) -> None:
    """The file takes any number of float32 images of `shape`. Each of `facts` is stored in it as JSON."""
    check_output(path)
    model, random = copy.deepcopy(model).to("cpu", torch.float32).eval(), torch.Generator().manual_seed(0)
    samples = [torch.rand(count, *shape, generator=random) for count in (1, 5)]
    with torch.no_grad():
        expected = [model(sample) for sample in samples]
        if not torch.allclose(model(samples[1]), expected[1], atol=1e-6):
            raise InputError("the model gives another result each time, even in evaluation, so no file can match it")
    write = _as_onnx if path.suffix.lower() == ".onnx" else _as_pt2
    try:
        with _quietly():
            example = torch.rand(3, *shape, generator=random)
            program = torch.export.export(
                model, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},), strict=False
            )
            content, run = write(program, {name: json.dumps(value) for name, value in facts.items()})
            with torch.no_grad():
                found = list(map(run, samples))
    except Exception as error:  # the exporters raise many kinds
        cause = describe(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(f"the model cannot be exported as {path.suffix} ({cause})") from error
    gap = (torch.cat(found).softmax(1) - torch.cat(expected).softmax(1)).abs().max()
    if not gap <= _TOLERANCE:
        raise InputError(f"as {path.suffix} the model's probabilities differ by {gap:.2g}, so no file was written")
    with replacing(path.expanduser()) as file:
        file.write(content)


def _as_pt2(program: ExportedProgram, facts: dict[str, str]) -> tuple[bytes, Runner]:
    for node in program.graph.nodes:  # it would show the user's folders
        node.meta.pop("stack_trace", None)
    torch.export.save(program, file := io.BytesIO(), extra_files=facts)
    return file.getvalue(), torch.export.load(io.BytesIO(file.getvalue())).module()


def _as_onnx(program: ExportedProgram, facts: dict[str, str]) -> tuple[bytes, Runner]:
    import onnxruntime

    if any(node.target == (adaptive := torch.ops.aten.adaptive_max_pool2d.default) for node in program.graph.nodes):
        program = program.run_decompositions({adaptive: _adaptive_max})
    exported = torch.onnx.export(program, input_names=["pixels"], output_names=["logits"], verbose=False)
    assert exported
    for node in exported.model.graph:  # these would show the user's folders
        node.metadata_props.clear()
    exported.model.metadata_props.update(facts)
    content = exported.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return content, lambda pixels: torch.from_numpy(session.run(None, {"pixels": pixels.numpy()})[0])


def _adaptive_max(x: Tensor, sides: list[int]) -> tuple[Tensor, Tensor]:
    """ONNX has no adaptive max pooling. The positions are left at 0, so a model that uses them fails the check."""
    for axis, side in zip((-2, -1), sides, strict=True):
        bounds = Geometry(output_size=side).bounds(x.shape[axis])
        x = torch.stack([x.narrow(axis, start, stop - start).amax(axis) for start, stop in bounds], axis)
    return x, torch.zeros_like(x, dtype=torch.int64)


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporters warn about their own internals. The result is checked instead."""
    level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
