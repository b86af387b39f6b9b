"""A program as a Triton kernel, with one lane for each image, point and channel."""

import linecache
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
from torch import Tensor

from poolbench.fast.kernels.maps import Address, Limits, Program
from poolbench.fast.kernels.values import Instruction
from poolbench.files import digest

_LANES = 512
_AXES = ("row", "column")
_HEAD = """\
def kernel({tensors}, count):
    lane = tl.program_id(0) * {lanes} + tl.arange(0, {lanes})
    live = lane < count * {size}
    channel = lane % {channels}
    column = lane // {channels} % {columns}
    row = lane // {band} % {rows}
    image = (lane // {size}).to(tl.int64)
"""


def build(program: Program) -> Callable[[Sequence[Tensor]], None]:
    function, size = translate(program), program.grid[0] * program.grid[1] * program.channels

    def run(tensors: Sequence[Tensor]) -> None:
        images = len(tensors[0])
        with torch.cuda.device_of(tensors[0]):
            function[(triton.cdiv(images * size, _LANES),)](*tensors, images, enable_fp_fusion=False)

    return run


def translate(program: Program) -> Any:
    (rows, columns), channels = program.grid, program.channels
    tensors = ", ".join(f"tensor{number}" for number in range(len(program.layouts)))
    sizes = {"rows": rows, "columns": columns, "channels": channels, "band": columns * channels}
    source = _HEAD.format(tensors=tensors, lanes=_LANES, size=rows * columns * channels, **sizes)
    source += "".join(
        f"    {_statement(program, f'v{number}', instruction)}\n"
        for number, instruction in enumerate(program.instructions)
    )
    name = f"<kernel {digest(source)}>"
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name  # Triton reads the source
    namespace: dict[str, Any] = {"tl": triton.language, "__name__": __name__}
    exec(compile(source, name, "exec"), namespace)
    return triton.jit(namespace["kernel"], do_not_specialize=["count"])


def _statement(program: Program, result: str, instruction: Instruction) -> str:
    inputs, (size, fraction, bias) = [f"v{each}" for each in instruction.inputs], program.format
    number, whole = f"tl.float{size}", f"tl.int{size}"
    match instruction.name:
        case "constant":
            return f"{result} = tl.full([{_LANES}], float('{instruction.detail!r}'), {number})"
        case "load":
            pointer, mask = _pointer(program, instruction.detail), _mask(instruction.detail.limits)
            return f"{result} = tl.load({pointer}, {mask}, 0).to({number})"
        case "store":
            return f"tl.store({_pointer(program, instruction.detail)}, {inputs[0]}, {_mask(instruction.detail.limits)})"
        case "/" | "sqrt" if not program.is_double:  # in float32, Triton's usual forms are approximate
            return f"{result} = tl.{'div' if instruction.name == '/' else 'sqrt'}_rn({', '.join(inputs)})"
        case "where" | "abs" | "floor" | "sqrt":
            return f"{result} = tl.{instruction.name}({', '.join(inputs)})"
        case "two to the":
            return f"{result} = (({inputs[0]}.to({whole}) + {bias}) << {fraction}).to({number}, bitcast=True)"
        case "exponent":
            return f"{result} = (({inputs[0]}.to({whole}, bitcast=True) >> {fraction}) - {bias}).to({number})"
    return f"{result} = {inputs[0]} {instruction.name} {inputs[1]}"


def _mask(limits: Limits) -> str:
    return " & ".join(["live", *(f"({_AXES[axis]} {relation} {bound})" for axis, relation, bound in limits)])


def _pointer(program: Program, address: Address) -> str:
    image, (row, column) = program.layouts[address.tensor].strides[0], address.strides
    return f"tensor{address.tensor} + image * {image} + (row * {row} + column * {column} + {address.offset} + channel)"
