"""Identifies a live class, function or object by what it does, as a file's digest identifies a plugin.

A pickle would not serve: it changes with a cell's number, a line's place and the addresses of objects.
"""

import dis
import functools
import hashlib
import inspect
import sys
import uuid
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import torch
from pydantic import BaseModel
from pydantic.fields import ModelPrivateAttr

from poolbench.files import digest
from poolbench.plugin.loading import libraries

CachedFunction = type(functools.cache(len))

_BOOKKEEPING = ("__pydantic_", "_abc_", "__class_vars__", "__signature__", "__static_attributes__", "__annotat")
_PLACES = {"__dict__", "__weakref__", "__module__", "__firstlineno__", "__doc__", "__slotnames__", "__orig_bases__"}


def is_own(module_name: str | None) -> bool:
    """Whether a module holds the user's own code, as a notebook or a script does and a library does not."""
    module = sys.modules.get(module_name or "")
    if module_name == "__main__" or module is None:
        return module_name is not None
    file = getattr(module, "__file__", None)
    is_source = isinstance(file, str) and file.endswith(".py") and not libraries.is_installed(file)
    return is_source and module.__name__.partition(".")[0] != "poolbench"


class Contents:
    """An object, with the helpers and global values that its code refers to."""

    def __init__(self, root: object) -> None:
        self.definitions: list[Any] = []
        """The user's own classes and functions."""
        self.modules: set[str] = set()
        """The names of all modules that anything was found in."""
        self.imported_later: set[str] = set()
        """Those that functions import when they run."""
        self._seen: dict[int, tuple[int, object]] = {}
        self.digest = digest(self._describe(root))

    def _describe(self, value: Any) -> object:
        if value is None or type(value) in (bool, int, float, complex, str):
            return repr(value)
        if isinstance(value, bytes | bytearray):
            return hashlib.sha256(value).hexdigest()
        if isinstance(value, Path):
            return str(value)
        if type(value) is tuple:
            return list(map(self._describe, value))
        if type(value) in (set, frozenset):
            return ["set", sorted(str(self._describe(item)) for item in sorted(value, key=repr))]
        if id(value) in self._seen:
            return self._seen[id(value)][0]
        self._seen[id(value)] = len(self._seen), value  # holding it keeps its identity its own
        return self._describe_once(value)

    def _describe_once(self, value: Any) -> object:
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
            own = {name: each for name, each in vars(value).items() if not name.startswith("__")}
            return [value.__name__, self._describe(own) if is_own(value.__name__) else None]
        if inspect.isclass(value) or isinstance(value, FunctionType):
            return self._definition(value)
        if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
            memory = value.detach().cpu().to_dense().contiguous().reshape(-1).view(torch.uint8).numpy()
            return [str(value.dtype), value.shape, value.requires_grad, hashlib.sha256(memory.data).hexdigest()]
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return [str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
        if type(value) is list:
            return ["list", *map(self._describe, value)]
        if type(value) in (dict, MappingProxyType):
            return ["dict", *map(self._describe, value.items())]
        return self._describe(_parts(value))

    def _definition(self, value: Any) -> object:
        home = value.__module__ if inspect.isclass(value) else value.__globals__.get("__name__")
        self.modules.add(str(home))
        is_wrapper = not inspect.isclass(value) and value.__closure__  # a library's decorator may hold users' code
        if is_own(home):
            self.definitions.append(value)
        elif not is_wrapper or _is_importable(value):
            return f"{home}.{value.__qualname__}"
        if inspect.isclass(value):
            return [value.__name__, self._describe((type(value), value.__bases__, _attributes(value)))]
        used = {}
        for instruction in _instructions(value.__code__):
            if instruction.opname == "IMPORT_NAME":
                self.imported_later.add(instruction.argval)
            elif instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME") and instruction.argval in value.__globals__:
                used[instruction.argval] = value.__globals__[instruction.argval]
        closure = []
        for cell in value.__closure__ or ():
            with suppress(ValueError):  # the cell is empty
                closure.append(cell.cell_contents)
        parts = value.__code__, value.__defaults__, value.__kwdefaults__, vars(value), closure
        return self._describe((*parts, used if is_own(home) else None))


def _is_importable(function: FunctionType) -> bool:
    return not is_own(function.__module__) and "<locals>" not in function.__qualname__


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _attributes(cls: type) -> dict[str, object]:
    found = {name: each for name, each in vars(cls).items() if not (name in _PLACES or name.startswith(_BOOKKEEPING))}
    if issubclass(cls, BaseModel):
        found["fields"] = [
            (name, field.annotation, field.default, field.default_factory, field.metadata)
            for name, field in cls.model_fields.items()
        ]
    return found


def _parts(value: Any) -> tuple[object, ...]:
    """What an object is made of."""
    if isinstance(value, CodeType):
        counts = (
            value.co_argcount,
            value.co_kwonlyargcount,
            value.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS),
        )
        return value.co_code, value.co_consts, value.co_names, value.co_varnames, value.co_exceptiontable, counts
    if isinstance(value, property):
        return value.fget, value.fset
    if isinstance(value, functools.cached_property):
        return (value.func,)
    if isinstance(value, ModelPrivateAttr):
        return value.default, value.default_factory
    if isinstance(value, staticmethod | classmethod | CachedFunction):
        return type(value).__name__, value.__wrapped__
    if inspect.isgetsetdescriptor(value) or inspect.ismemberdescriptor(value):
        return (value.__name__,)
    try:
        reducer = cloudpickle.Pickler.dispatch_table.get(type(value))
        reduced = reducer(value) if reducer else value.__reduce_ex__(4)
    except Exception:  # nothing can be known of it, so it equals nothing that came before
        return (uuid.uuid4().hex,)
    if isinstance(reduced, str):  # the name of a global
        return getattr(value, "__module__", None), reduced
    return tuple(list(part) if isinstance(part, Iterator) else part for part in reduced)
