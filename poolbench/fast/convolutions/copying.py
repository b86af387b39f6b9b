"""Transposing and clearing, in kernels that a routine can record. Each serves all shapes, so it is built only once."""

from functools import cache
from typing import Any

import torch
from llvmlite import ir
from torch import Tensor

from poolbench.fast.kernels import launching, routines
from poolbench.fast.kernels.machine_code import INDEX, NUMBERS, begin, finish, loop

_BLOCK = 16
"""Rows that are read side by side, so that each line of the cache is written whole."""


def transpose(x: Tensor, out: Tensor, bias: Tensor | None = None) -> None:
    """Write `x.mT + bias` into `out`. Both are stacks of matrices, and every last axis has a stride of 1."""
    tensors = (x, out) if bias is None else (x, out, bias)
    is_dense = all(each.stride(-1) == 1 or each.shape[-1] == 1 for each in tensors)
    if x.mT.shape != out.shape or not is_dense or (bias is not None and bias.shape != x.shape[1:2]):
        raise ValueError("a transpose does not fit its tensors")
    rows, whole = x.shape[1], x.shape[1] - x.shape[1] % _BLOCK
    for start, stop, block in ((0, whole, _BLOCK), (whole, rows, rows - whole)):
        if start < stop:
            sizes = start, stop, x.shape[2], *x.stride()[:2], *out.stride()[:2]
            routines.call(_transposing(x.dtype, block, bias is not None), len(x), (*sizes, *tensors))


@cache
def _transposing(dtype: torch.dtype, block: int, has_bias: bool) -> Any:
    code, (first, count, start, stop, columns, x_step, x_row, out_step, out_row, x, out, *bias) = begin(2 + has_bias, 7)

    def at(tensor: Any, *terms: tuple[Any, Any]) -> Any:
        for index, stride in terms:
            tensor = code.gep(tensor, [code.mul(index, stride)], source_etype=NUMBERS[dtype])
        return tensor

    with (
        loop(code, first, count) as matrix,
        loop(code, start, stop, block) as top,
        loop(code, INDEX(0), columns) as column,
    ):
        source = at(x, (matrix, x_step), (top, x_row), (column, INDEX(1)))
        target = at(out, (matrix, out_step), (column, out_row), (top, INDEX(1)))
        vector = ir.VectorType(NUMBERS[dtype], block)
        values = vector(None)
        for row in range(block):
            value = code.load(at(source, (INDEX(row), x_row)), typ=NUMBERS[dtype])
            values = code.insert_element(values, value, INDEX(row))
        for each in bias:
            values = code.fadd(values, code.load(at(each, (top, INDEX(1))), align=1, typ=vector))
        code.store(values, target, align=1)
    with launching.kernel_errors():
        return finish(code)


def clear(x: Tensor) -> Tensor:
    """Fill a contiguous tensor, or a matrix with contiguous rows, with zeros."""
    rows = x.view(1, -1) if x.is_contiguous() else x
    if rows.dim() != 2 or not rows[0].is_contiguous():
        raise ValueError("only contiguous rows can be cleared")
    routines.call(_clearing(), len(rows), (rows.stride(0) * x.itemsize, rows.shape[1] * x.itemsize, rows))
    return x


@cache
def _clearing() -> Any:
    code, (first, count, step, length, x) = begin(1, 2)
    byte, flag = ir.IntType(8), ir.IntType(1)
    kind = ir.FunctionType(ir.VoidType(), [x.type, byte, INDEX, flag])
    memset = code.module.declare_intrinsic("llvm.memset.p0.i64", fnty=kind)
    with loop(code, first, count) as row:
        code.call(memset, [code.gep(x, [code.mul(row, step)], source_etype=byte), byte(0), length, flag(0)])
    with launching.kernel_errors():
        return finish(code)
