"""A program as machine code, with the channels in vector registers. This needs no C++ compiler."""

import ctypes
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache, reduce
from typing import Any

import torch
from llvmlite import binding, ir
from torch import Tensor

from poolbench.kernels.maps import Address, Limits, Program
from poolbench.kernels.values import Step

_WORTH_A_THREAD = 2**19
_INDEX = ir.IntType(64)
_STORED = {torch.float32: ir.FloatType(), torch.float64: ir.DoubleType(), torch.bfloat16: ir.IntType(16)}
_ARITHMETIC = {"+": "fadd", "-": "fsub", "*": "fmul", "/": "fdiv"}


def build(program: Program) -> Callable[[Sequence[Tensor]], None]:
    target, features = _host()
    register = 64 if features.get("avx512f") else 32 if features.get("avx") else 16
    module = binding.parse_assembly(str(_Writer(program, register).module))
    machine = target.create_target_machine(binding.get_host_cpu_name(), features.flatten(), jit=True)
    engine = binding.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, *[ctypes.c_void_p] * len(program.layouts))
    function: Any = signature(engine.get_function_address("kernel"))
    function.engine = engine  # which owns the code

    def run(tensors: Sequence[Tensor]) -> None:
        images, pointers = len(tensors[0]), [each.data_ptr() for each in tensors]
        threads = min(torch.get_num_threads(), images, tensors[0].numel() // _WORTH_A_THREAD)
        if threads < 2:
            function(0, images, *pointers)
            return
        shares = itertools.pairwise(images * share // threads for share in range(threads + 1))
        with ThreadPoolExecutor(threads) as executor:
            list(executor.map(lambda share: function(*share, *pointers), shares))

    return run


@cache
def _host() -> tuple[Any, Any]:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_triple(binding.get_process_triple()), binding.get_host_cpu_features()


class _Writer:
    """Writes `kernel(first image, image after the last, *tensors)`."""

    def __init__(self, program: Program, register: int) -> None:
        self.program, self.module = program, ir.Module()
        self.width = min(register // (8 if program.is_double else 4), program.channels)
        self.number = self._vector(ir.DoubleType() if program.is_double else ir.FloatType())
        pointers = [ir.PointerType()] * len(program.layouts)
        function = ir.Function(self.module, ir.FunctionType(ir.VoidType(), [_INDEX, _INDEX, *pointers]), "kernel")
        first, stop, *self.tensors = function.args
        for tensor in self.tensors:
            tensor.add_attribute("noalias")
        self.code = code = ir.IRBuilder(function.append_basic_block())
        # An access outside its tensor goes to one of these, which is cheaper than a mask or a branch.
        self.zeros, self.waste = (code.bitcast(code.alloca(self.number), ir.PointerType()) for _ in range(2))
        code.store(self.number(None), self.zeros, align=1)
        with ExitStack() as loops:
            self.image = loops.enter_context(self._loop(first, stop))
            self.point = [loops.enter_context(self._loop(_INDEX(0), _INDEX(extent))) for extent in program.grid]
            channel = loops.enter_context(self._loop(_INDEX(0), _INDEX(program.channels), self.width))
            last = _INDEX(program.channels - self.width)  # the last vector overlaps the one before
            self.channel = code.select(code.icmp_signed("<", channel, last), channel, last)
            self.starts: dict[object, Any] = {}
            values: list[Any] = []
            for step in program.steps:
                values.append(self._translate(step, *(values[number] for number in step.inputs)))
        code.ret_void()

    @contextmanager
    def _loop(self, start: Any, stop: Any, step: int = 1) -> Iterator[Any]:
        code = self.code
        before, body, after = code.block, code.append_basic_block(), code.append_basic_block()
        code.cbranch(code.icmp_signed("<", start, stop), body, after)
        code.position_at_end(body)
        counter = code.phi(_INDEX)
        yield counter
        following = code.add(counter, _INDEX(step))
        counter.add_incoming(start, before)
        counter.add_incoming(following, code.block)
        code.cbranch(code.icmp_signed("<", following, stop), body, after)
        code.position_at_end(after)

    def _translate(self, step: Step, *inputs: Any) -> Any:
        match step.name:
            case "constant":
                return self.number([step.detail] * self.width)
            case "load":
                pointer = self._pointer(step.detail, self.zeros)
                return self._widen(self.code.load(pointer, align=1, typ=self._vector(self._element(step.detail))))
            case "store":
                value = self._narrow(inputs[0], self._vector(self._element(step.detail)))
                return self.code.store(value, self._pointer(step.detail, self.waste), align=1)
            case "where":
                return self.code.select(*inputs)
            case ">" | ">=" | "==":
                return self.code.fcmp_ordered(step.name, *inputs)
            case "abs" | "floor" | "sqrt":
                name = f"llvm.{step.name.replace('abs', 'fabs')}.v{self.width}{self.number.element.intrinsic_name}"
                kind = ir.FunctionType(self.number, [self.number])
                return self.code.call(self.module.declare_intrinsic(name, fnty=kind), inputs)
            case "two to the" | "exponent":
                return self._exponent_field(step.name, *inputs)
        return getattr(self.code, _ARITHMETIC[step.name])(*inputs, flags=["contract"])

    def _exponent_field(self, name: str, value: Any) -> Any:
        size, fraction, bias = self.program.format
        code, whole = self.code, self._vector(ir.IntType(size))
        shift, offset = whole([fraction] * self.width), whole([bias] * self.width)
        if name == "exponent":
            return code.sitofp(code.sub(code.lshr(code.bitcast(value, whole), shift), offset), self.number)
        return code.bitcast(code.shl(code.add(code.fptosi(value, whole), offset), shift), self.number)

    def _within(self, limits: Limits) -> Any:
        tests = [self.code.icmp_signed(relation, self.point[axis], _INDEX(bound)) for axis, relation, bound in limits]
        return reduce(self.code.and_, tests)

    def _pointer(self, address: Address, outside: Any) -> Any:
        code, layout, kind = self.code, self.program.layouts[address.tensor], self._element(address)
        if (key := (address.tensor, address.strides)) not in self.starts:
            terms = zip([self.image, *self.point], [layout.strides[0], *address.strides], strict=True)
            start = reduce(code.add, [code.mul(index, _INDEX(stride)) for index, stride in terms])
            self.starts[key] = code.gep(
                self.tensors[address.tensor], [code.add(start, self.channel)], source_etype=kind
            )
        pointer = code.gep(self.starts[key], [_INDEX(address.offset)], source_etype=kind)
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
