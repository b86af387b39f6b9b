"""A program as machine code, with the channels in vector registers."""

import itertools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import reduce
from typing import Any

import torch
from llvmlite import ir
from torch import Tensor

from poolbench.fast.kernels import routines
from poolbench.fast.kernels.machine_code import INDEX, NUMBERS, begin, finish, loop, register_bytes
from poolbench.fast.kernels.maps import Address, Limits, Program
from poolbench.fast.kernels.values import UNFUSED, Instruction

_WORTH_A_THREAD = 2**19
_CACHE_LINE = 64
_STORED = {**NUMBERS, torch.bfloat16: ir.IntType(16)}
_ARITHMETIC = {"+": "fadd", "-": "fsub", "*": "fmul", "/": "fdiv"}


def build(program: Program) -> Callable[[Sequence[Tensor]], None]:
    function = finish(_Writer(program).code)

    def run(tensors: Sequence[Tensor]) -> None:
        images = len(tensors[0])
        threads = min(torch.get_num_threads(), images, tensors[0].numel() // _WORTH_A_THREAD)
        if threads < 2 or routines.is_recording():
            routines.call(function, images, tensors)
            return
        pointers = [each.data_ptr() for each in tensors]
        shares = itertools.pairwise(images * share // threads for share in range(threads + 1))
        with ThreadPoolExecutor(threads) as executor:
            list(executor.map(lambda share: function(*share, *pointers), shares))

    return run


class _Writer:
    """Writes `kernel(first image, image after the last, *tensors)`."""

    def __init__(self, program: Program) -> None:
        self.program = program
        sums = [each.detail for each in program.instructions if each.name == "add up"]
        # Sums go along the columns before the channels, and so take a whole line of the cache at a time.
        vector_bytes = _CACHE_LINE if sums else register_bytes()
        self.width = min(vector_bytes // (8 if program.is_double else 4), program.channels)
        self.number = self._vector(ir.DoubleType() if program.is_double else ir.FloatType())
        code, (first, stop, *self.tensors) = begin(len(program.layouts))
        self.code = code
        for tensor in self.tensors:
            tensor.add_attribute("noalias")
        # An access outside its tensor goes to one of these, which is cheaper than a mask or a branch.
        self.zeros, self.discard = (code.bitcast(code.alloca(self.number), ir.PointerType()) for _ in range(2))
        code.store(self.number(None), self.zeros, align=1)
        with ExitStack() as loops:
            self.image = loops.enter_context(loop(code, first, stop))
            self.point = [loops.enter_context(loop(code, INDEX(0), INDEX(n))) for n in program.grid[: 1 if sums else 2]]
            channel = loops.enter_context(loop(code, INDEX(0), INDEX(program.channels), self.width))
            last = INDEX(program.channels - self.width)  # the last vector overlaps the one before
            self.channel = code.select(code.icmp_signed("<", channel, last), channel, last)
            self.starts: dict[object, Any] = {}
            self.tests: dict[Limits, Any] = {}
            totals = [self.number(None) for _ in sums]
            with ExitStack() as columns:
                if sums:
                    self.point.append(columns.enter_context(loop(code, INDEX(0), INDEX(program.grid[1]), 1, totals)))
                values: list[Any] = []
                for instruction in program.instructions:
                    inputs = [values[number] for number in instruction.inputs]
                    if instruction.name == "add up":
                        place = sums.index(instruction.detail)
                        totals[place] = code.fadd(totals[place], *inputs, flags=["contract"])
                    values.append(None if instruction.name == "add up" else self._translate(instruction, *inputs))
            for address, total in zip(sums, totals, strict=True):
                self._translate(Instruction("store", (), address), total)

    def _translate(self, instruction: Instruction, *inputs: Any) -> Any:
        match instruction.name:
            case "constant":
                return self.number([instruction.detail] * self.width)
            case "load":
                pointer = self._pointer(instruction.detail, self.zeros)
                return self._widen(
                    self.code.load(pointer, align=1, typ=self._vector(self._element(instruction.detail)))
                )
            case "store":
                value = self._narrow(inputs[0], self._vector(self._element(instruction.detail)))
                return self.code.store(value, self._pointer(instruction.detail, self.discard), align=1)
            case "where":
                return self.code.select(*inputs)
            case ">" | ">=" | "==":
                return self.code.fcmp_ordered(instruction.name, *inputs)
            case "abs" | "floor" | "sqrt":
                name = (
                    f"llvm.{instruction.name.replace('abs', 'fabs')}.v{self.width}{self.number.element.intrinsic_name}"
                )
                kind = ir.FunctionType(self.number, [self.number])
                return self.code.call(self.code.module.declare_intrinsic(name, fnty=kind), inputs)
            case "two to the" | "exponent":
                return self._exponent_field(instruction.name, *inputs)
        return getattr(self.code, _ARITHMETIC[instruction.name])(
            *inputs, flags=[] if instruction.detail == UNFUSED else ["contract"]
        )

    def _exponent_field(self, name: str, value: Any) -> Any:
        size, fraction, bias = self.program.format
        code, whole = self.code, self._vector(ir.IntType(size))
        shift, offset = whole([fraction] * self.width), whole([bias] * self.width)
        if name == "exponent":
            return code.sitofp(code.sub(code.lshr(code.bitcast(value, whole), shift), offset), self.number)
        return code.bitcast(code.shl(code.add(code.fptosi(value, whole), offset), shift), self.number)

    def _within(self, limits: Limits) -> Any:
        if limits not in self.tests:
            (axis, relation, bound), rest = limits[-1], limits[:-1]
            if rest:
                self.tests[limits] = self.code.and_(self._within(rest), self._within(limits[-1:]))
            else:
                self.tests[limits] = self.code.icmp_signed(relation, self.point[axis], INDEX(bound))
        return self.tests[limits]

    def _pointer(self, address: Address, outside: Any) -> Any:
        code, layout, kind = self.code, self.program.layouts[address.tensor], self._element(address)
        if (key := (address.tensor, address.strides)) not in self.starts:
            terms = zip([self.image, *self.point], [layout.strides[0], *address.strides], strict=True)
            start = reduce(code.add, [code.mul(index, INDEX(stride)) for index, stride in terms])
            self.starts[key] = code.gep(
                self.tensors[address.tensor], [code.add(start, self.channel)], source_etype=kind
            )
        pointer = code.gep(self.starts[key], [INDEX(address.offset)], source_etype=kind)
        return code.select(self._within(address.limits), pointer, outside) if address.limits else pointer

    def _element(self, address: Address) -> Any:
        return _STORED[self.program.layouts[address.tensor].dtype]

    def _widen(self, value: Any) -> Any:
        if isinstance(value.type.element, ir.IntType):  # bfloat16 is the upper half of a float32
            bits = self.code.shl(self.code.zext(value, self._bits(0).type), self._bits(16))
            value = self.code.bitcast(bits, self._vector(ir.FloatType()))
        return self.code.fpext(value, self.number)

    def _narrow(self, value: Any, kind: Any) -> Any:
        code = self.code
        if not isinstance(kind.element, ir.IntType):
            return code.fptrunc(value, kind)
        bits = code.bitcast(code.fptrunc(value, self._vector(ir.FloatType())), self._bits(0).type)
        odd = code.and_(code.lshr(bits, self._bits(16)), self._bits(1))
        nearest = code.add(code.add(bits, self._bits(0x7FFF)), odd)  # ties go to even
        return code.trunc(code.lshr(nearest, self._bits(16)), kind)

    def _vector(self, element: Any) -> Any:
        return ir.VectorType(element, self.width)

    def _bits(self, value: int) -> Any:
        return self._vector(ir.IntType(32))([value] * self.width)
