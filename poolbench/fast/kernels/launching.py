"""Builds a kernel for its tensors' layout and device, once, and runs it."""

import os
import shutil
import sysconfig
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor

from poolbench.errors import describe_briefly
from poolbench.fast.kernels.maps import Index, Layout, Map, Program

_TYPES = (torch.float32, torch.float64, torch.bfloat16)


class KernelError(Exception):
    """A kernel could not be built or launched here, as when Triton finds no libcuda. torch's own operations remain."""


@contextmanager
def kernel_errors() -> Iterator[None]:
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise KernelError(describe_briefly(error)) from error


@cache
def has_triton() -> bool:
    """Triton builds its launcher with a C compiler, against Python's headers."""
    has_headers = Path(sysconfig.get_path("include"), "Python.h").is_file()
    return bool(find_spec("triton") and shutil.which(os.environ.get("CC", "gcc")) and has_headers)


def serves(x: Tensor) -> bool:
    """Whether a kernel can take `x`. Under a trace or a transform, torch must see the operations."""
    if torch.compiler.is_compiling() or torch._C._is_tracing() or torch._C._are_functorch_transforms_active():
        return False
    placed = x.is_cpu or (x.is_cuda and has_triton() and x.numel() < 2**30)
    return type(x) is Tensor and x.dtype in _TYPES and placed and x.numel() > 0


def launch(kernel: Callable[..., None], grid: tuple[int, int], tensors: Sequence[Tensor], *settings: Hashable) -> None:
    """Run `kernel` at every point of `grid`.

    Each tensor has the images first and the channels last, with a stride of 1. None that is written may also be read.
    """
    first = tensors[0]
    if any(len(each) != len(first) or each.device != first.device for each in tensors):
        raise ValueError("a kernel's tensors must hold the same images, on one device")
    if not (len(first) and all(grid)):
        return
    layouts = tuple((each.shape[1:], each.stride(), each.dtype) for each in tensors)
    with kernel_errors():
        _built(_backend(first), kernel, grid, layouts, settings)(tensors)


def _backend(x: Tensor) -> str:
    return "gpu" if x.is_cuda else "cpu"


@lru_cache(maxsize=1024)
def _built(
    backend: str,
    kernel: Callable[..., None],
    grid: tuple[int, int],
    layouts: tuple[tuple[torch.Size, tuple[int, ...], torch.dtype], ...],
    settings: tuple[Hashable, ...],
) -> Callable[[Sequence[Tensor]], None]:
    program = Program(grid, [Layout(*each) for each in layouts])
    kernel(Index(0), Index(1), *(Map(program, number) for number in range(len(layouts))), *settings)
    run: Callable[[Sequence[Tensor]], None] = import_module(f"poolbench.fast.kernels.{backend}").build(program)
    return run
