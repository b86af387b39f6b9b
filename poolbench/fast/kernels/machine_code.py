"""LLVM's intermediate form, turned into a function for this CPU. This needs no C++ compiler."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

from llvmlite import binding, ir

INDEX = ir.IntType(64)


@cache
def _host() -> tuple[Any, Any]:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_triple(binding.get_process_triple()), binding.get_host_cpu_features()


def register_bytes() -> int:
    features = _host()[1]
    return 64 if features.get("avx512f") else 32 if features.get("avx") else 16


def begin(tensors: int) -> tuple[Any, Sequence[Any]]:
    """A builder for `kernel(first, stop, *tensors)`, and those arguments."""
    kind = ir.FunctionType(ir.VoidType(), [INDEX, INDEX, *[ir.PointerType()] * tensors])
    function = ir.Function(ir.Module(), kind, "kernel")
    return ir.IRBuilder(function.append_basic_block()), function.args


def finish(code: Any) -> Any:
    """The kernel, which takes two integers and the tensors' addresses."""
    code.ret_void()
    target, features = _host()
    machine = target.create_target_machine(binding.get_host_cpu_name(), features.flatten(), jit=True)
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(code.module)), machine)
    engine.finalize_object()
    pointers = [ctypes.c_void_p] * (len(code.function.args) - 2)
    signature = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, *pointers)
    function: Any = signature(engine.get_function_address("kernel"))
    function.engine = engine  # which owns the code
    return function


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
