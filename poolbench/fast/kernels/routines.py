"""A series of CPU kernels, recorded once and then run by one call into machine code.

A layer that works on a few images at a time makes hundreds of short calls. From Python, with their views and checks,
those would take a fifth of a small network's step.
"""

import ctypes
import threading
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numpy.typing import NDArray
from torch import Tensor

from poolbench.fast.kernels.machine_code import INDEX, begin, finish, loop, read

Groups = Sequence[Sequence[Tensor]]
Argument = Tensor | NDArray[np.int64] | int
"""An array is a table that never changes."""

_MOST_ARGUMENTS = 10
_ALIGNMENT = 64


class _Recording:
    """Each call is a row of pairs, a slot and an offset, which stand for that slot's address plus the offset.

    The pairs are the kernel, its count of images, and its arguments. Slot 0 has the address 0, for plain numbers.
    """

    def __init__(self, given: Sequence[Tensor]) -> None:
        self.storages = [tensor.untyped_storage() for tensor in given]
        """Of the slots from 1 on: the routine's own tensors, then the scratch tensors that it made."""
        self.calls: list[NDArray[np.int64]] = []
        self.kept: list[Any] = []
        """The kernels and tables whose addresses the calls hold."""

    def add(self, kernel: Any, count: int, arguments: Sequence[Argument]) -> None:
        pairs: list[tuple[int, object]] = [(0, ctypes.cast(kernel, ctypes.c_void_p).value), (0, count)]
        pairs += [
            (self.slot(each), each.storage_offset() * each.itemsize) if isinstance(each, Tensor) else (0, _number(each))
            for each in arguments
        ]
        self.calls.append(np.array([pairs + [(0, 0)] * (_MOST_ARGUMENTS - len(arguments))], np.int64))
        self.kept += [kernel, *(each for each in arguments if isinstance(each, np.ndarray))]

    def slot(self, tensor: Tensor) -> int:
        if (storage := tensor.untyped_storage()) not in self.storages:
            self.storages.append(storage)
        return 1 + self.storages.index(storage)


class _Scratch(threading.local):
    """All of a thread's routines work in the same memory, which therefore stays in the cache."""

    memory = torch.empty(0, dtype=torch.uint8)


_scratch = _Scratch()
_recording = ContextVar[_Recording | None]("recording", default=None)


def is_recording() -> bool:
    return _recording.get() is not None


def call(kernel: Any, count: int, arguments: Sequence[Argument]) -> None:
    """Run a kernel on `count` images, or add it to the routine that is being recorded."""
    if recording := _recording.get():
        recording.add(kernel, count, arguments)
    else:
        kernel(0, count, *map(_number, arguments))


def _number(argument: Argument) -> int:
    if isinstance(argument, np.ndarray):
        return argument.ctypes.data
    return argument.data_ptr() if isinstance(argument, Tensor) else argument


def in_chunks(body: Callable[[slice], None], images: int, chunk: int, tensors: Sequence[Tensor]) -> None:
    """In a routine, apply `body` to each chunk of the images. `tensors` are those that it takes that slice of."""
    recording = _recording.get()
    assert recording
    whole, rest = divmod(images, chunk)
    if whole:
        first = len(recording.calls)
        body(slice(chunk))
        calls, steps = np.concatenate(recording.calls[first:]), {recording.slot(t): t for t in tensors}
        moves = np.zeros_like(calls)
        for slot, tensor in steps.items():
            moves[calls[..., 0] == slot, 1] = chunk * tensor.stride(0) * tensor.itemsize
        recording.calls += [calls + number * moves for number in range(1, whole)]
    if rest:
        body(slice(images - rest, images))


def run(function: Callable[..., None], groups: Groups, *settings: Hashable) -> None:
    """As `function(groups, *settings)`, which may do nothing but make empty tensors, take views and launch kernels."""
    layouts = tuple(tuple([(each.shape, each.stride(), each.dtype) for each in group]) for group in groups)
    calls, scratch_bytes, _ = _recorded(function, layouts, settings)
    if len(_scratch.memory) < scratch_bytes:
        _scratch.memory = torch.empty(scratch_bytes, dtype=torch.uint8)
    addresses = [0, *[each.data_ptr() for group in groups for each in group], _scratch.memory.data_ptr()]
    _player()(0, len(calls), calls.data_ptr(), (ctypes.c_int64 * len(addresses))(*addresses))


@lru_cache(maxsize=1024)
def _recorded(
    function: Callable[..., None],
    layouts: tuple[tuple[tuple[torch.Size, tuple[int, ...], torch.dtype], ...], ...],
    settings: tuple[Hashable, ...],
) -> tuple[Tensor, int, list[Any]]:
    """The calls, the bytes of scratch memory that their last slot must point to, and what they keep alive."""
    groups = [[torch.empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in own] for own in layouts]
    recording, given = _Recording([each for group in groups for each in group]), sum(map(len, groups))
    token = _recording.set(recording)
    try:
        function(groups, *settings)
    finally:
        _recording.reset(token)
    sizes = [storage.nbytes() + -storage.nbytes() % _ALIGNMENT for storage in recording.storages[given:]]
    calls, starts = np.concatenate(recording.calls), np.cumsum([0] * (given + 2) + sizes)
    calls[..., 1] += starts[calls[..., 0]]
    calls[..., 0] = np.minimum(calls[..., 0], given + 1)
    return torch.from_numpy(calls), int(starts[-1]), recording.kept


@cache
def _player() -> Any:
    """`player(0, count of calls, calls, addresses)`. By C's convention, a kernel ignores the arguments past its own."""
    code, (first, stop, calls, addresses) = begin(2)

    width = 2 * (2 + _MOST_ARGUMENTS)
    with loop(code, first, stop) as number:
        row = code.gep(calls, [code.mul(number, INDEX(width))], source_etype=INDEX)
        kernel, *arguments = (
            code.add(read(code, addresses, read(code, row, INDEX(place))), read(code, row, INDEX(place + 1)))
            for place in range(0, width, 2)
        )
        kind = ir.FunctionType(ir.VoidType(), [INDEX] * (2 + _MOST_ARGUMENTS))
        code.call(code.inttoptr(kernel, kind.as_pointer()), [INDEX(0), *arguments])
    return finish(code)
