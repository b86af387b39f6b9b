"""LLVM's intermediate form, turned into a function for this CPU. This needs no C++ compiler."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from llvmlite import binding, ir

INDEX = ir.IntType(64)
NUMBERS = {torch.float32: ir.FloatType(), torch.float64: ir.DoubleType()}


@cache
def _host() -> tuple[Any, Any]:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_triple(binding.get_process_triple()), binding.get_host_cpu_features()


def register_bytes() -> int:
    features = _host()[1]
    return 64 if features.get("avx512f") else 32 if features.get("avx") else 16


def begin(tensors: int, integers: int = 0) -> tuple[Any, Sequence[Any]]:
    """A builder for `kernel(first, stop, *integers, *tensors)`, and those arguments."""
    kind = ir.FunctionType(ir.VoidType(), [*[INDEX] * (2 + integers), *[ir.PointerType()] * tensors])
    function = ir.Function(ir.Module(), kind, "kernel")
    return ir.IRBuilder(function.append_basic_block()), function.args


def finish(code: Any) -> Any:
    """The kernel, which takes integers and the tensors' addresses."""
    code.ret_void()
    target, features = _host()
    machine = target.create_target_machine(binding.get_host_cpu_name(), features.flatten(), jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(code.module)), machine)
    engine.finalize_object()
    kinds = [ctypes.c_int64 if each.type == INDEX else ctypes.c_void_p for each in code.function.args]
    signature = ctypes.CFUNCTYPE(None, *kinds)
    function: Any = signature(engine.get_function_address("kernel"))
    function.engine = engine  # which owns the code
    return function


def read(code: Any, integers: Any, place: Any) -> Any:
    return code.load(code.gep(integers, [place], source_etype=INDEX), typ=INDEX)


def prefetch(code: Any, address: Any) -> None:
    """Ask for a line of memory that will be needed soon. An address past its tensor does no harm."""
    flag = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [ir.PointerType(), flag, flag, flag])
    code.call(code.module.declare_intrinsic("llvm.prefetch.p0", fnty=kind), [address, flag(0), flag(3), flag(1)])


@contextmanager
def loop(code: Any, start: Any, stop: Any, step: int = 1, carried: list[Any] | None = None) -> Iterator[Any]:
    """Yields the counter. The body runs at least once, and hands what it puts in `carried` to its next round."""
    before, body, carried = code.block, code.append_basic_block(), [] if carried is None else carried
    code.branch(body)
    code.position_at_end(body)
    firsts = [start, *carried]
    counter, *carried[:] = joins = [code.phi(value.type) for value in firsts]
    yield counter
    following, after = code.add(counter, INDEX(step)), code.append_basic_block()
    for join, first, later in zip(joins, firsts, [following, *carried], strict=True):
        join.add_incoming(first, before)
        join.add_incoming(later, code.block)
    code.cbranch(code.icmp_signed("<", following, stop), body, after)
    code.position_at_end(after)
