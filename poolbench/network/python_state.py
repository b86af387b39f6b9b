"""The state that users' code keeps in Python: in attributes, closures, classes and globals.

A snapshot follows every reference that such code could use, and notes each value under a path such as
`pool1.operator.calls`. Two snapshots show what a training step changed, wherever the change was made.
"""

import gc
import logging
import random
import sys
import warnings
import zlib
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from functools import cache
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, MethodWrapperType, ModuleType
from typing import Any, Protocol

import numpy as np
import torch
from pydantic import BaseModel
from torch import Tensor, nn

from poolbench.network.random_streams import OwnStream
from poolbench.plugin.component import Component

_LIBRARIES = sys.stdlib_module_names | {
    *("poolbench", "torch", "torchvision", "timm", "einops", "triton", "numpy", "scipy", "sklearn", "PIL"),
    *("pydantic", "pydantic_core", "typing_extensions", "pluggy"),
}
"""Packages whose classes and globals hold caches at most. Their instances are still followed."""
SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes})
_UNCHANGING = (range, slice, Enum, np.generic, np.dtype, torch.dtype, torch.device, CodeType, logging.Logger)
_GLOBAL_GENERATORS = (random.random.__self__, np.random.rand.__self__)  # type: ignore[attr-defined]
"""The training loop seeds these, so drawing from them is not keeping state."""
_SET_BY_POOLBENCH = {"training", "shortcut"}
_REGISTRIES = {"_parameters", "_buffers", "_modules"}
_MOST_VALUES_COPIED = 2**16
_MISSING = object()


def is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def is_library_component(component: Component) -> bool:
    """Whether it is a library's, and names no code of the user's."""
    return is_library(type(component).__module__) and not component.user_code()


class Holder(Protocol):
    """What a value can be read from and assigned to, by its name."""

    def __getitem__(self, key: str, /) -> Any: ...

    def __setitem__(self, key: str, value: Any, /) -> None: ...


class _Attributes:
    """The holder for a class or a closure's cell, neither of which has a dictionary that can be written."""

    def __init__(self, owner: type | CellType) -> None:
        self._owner = owner

    def __getitem__(self, key: str) -> Any:
        return vars(self._owner)[key] if isinstance(self._owner, type) else getattr(self._owner, key)

    def __setitem__(self, key: str, value: Any) -> None:
        setattr(self._owner, key, value)


class _DictSummary(tuple[object, ...]):
    """Each key followed by its value."""


class Snapshot:
    """Everything that can be reached from the named roots, as it is now."""

    def __init__(self, **roots: object) -> None:
        self.values: dict[str, object] = {}
        """By path, something that compares equal for as long as the value there is unchanged."""
        self.registered: dict[str, object] = {}
        """The identity of each module's parameters and buffers. Their values change in training, and are left out."""
        self.places: dict[str, tuple[Holder, str]] = {}
        """For each path that can be assigned to, what holds it and its key."""
        self.references = Counter[int]()
        """By identity, how often each container and tensor was met."""
        self.has_buffers = False
        self._paths: dict[int, tuple[str, object]] = {}  # holds each object too, so that no identity is used again
        self._names_seen: set[tuple[int, str]] = set()
        self._waiting = deque[tuple[str, Any]]()
        for name, root in roots.items():
            self.values[f"<{name}>"] = self._summary(name, root)
        while self._waiting:
            self._visit(*self._waiting.popleft())

    def changed_since(self, earlier: "Snapshot", but_new_keys: bool = False) -> list[str]:
        """The paths whose value was changed, added or removed.

        With `but_new_keys`, a dictionary that has only gained keys is taken for a cache, and counts as unchanged.
        """
        changed = _differences(earlier.values, self.values) + _differences(earlier.registered, self.registered)
        if not but_new_keys:
            return changed
        caches = {path for path in changed if _has_only_grown(earlier.values.get(path), self.values.get(path))}
        inside = tuple(f"{path}[" for path in caches)
        return [
            path for path in changed if path not in caches and (path in earlier.values or not path.startswith(inside))
        ]

    def _summary(self, path: str, value: Any) -> object:
        """Containers and arrays are summarised whole. Any other object is queued, and stands as its first path."""
        if type(value) in SCALARS or isinstance(value, _UNCHANGING):
            return value
        if isinstance(value, ModuleType) or any(value is each for each in _GLOBAL_GENERATORS):
            return type(value)
        if isinstance(value, tuple | frozenset):
            return self._items(path, value)
        self.references[id(value)] += 1
        if id(value) in self._paths:
            return "the same as", self._paths[id(value)][0]
        self._paths[id(value)] = path, value
        if isinstance(value, Tensor):
            return _tensor_summary(value)
        if isinstance(value, np.ndarray) and value.dtype != object:
            return value.shape, zlib.crc32(value.tobytes())
        if isinstance(value, dict | list | set | deque):
            if type(value).__module__ not in ("builtins", "collections"):
                self._waiting.append((path, value))
            if isinstance(value, dict):
                return _DictSummary(self._items(path, [each for pair in value.items() for each in pair]))
            return self._items(path, value)
        self._waiting.append((path, value))
        return "the same as", path

    def _items(self, path: str, items: Any) -> tuple[object, ...]:
        if SCALARS.issuperset(map(type, items)):
            return tuple(items)
        return tuple(self._summary(f"{path}[{index}]", item) for index, item in enumerate(items))

    def _note(self, path: str, holder: Holder, key: str) -> None:
        self.values[path], self.places[path] = self._summary(path, holder[key]), (holder, key)

    def _visit(self, path: str, value: Any) -> None:
        if isinstance(value, type):
            self._visit_class(value)
        elif isinstance(value, FunctionType):
            self._visit_function(path, value)
        elif isinstance(value, MethodType | BuiltinMethodType | MethodWrapperType):
            self.values[f"{path}.<method>"] = self._items(path, [value.__self__, getattr(value, "__func__", None)])
        elif isinstance(value, staticmethod | classmethod):
            self._summary(path, value.__func__)
        else:
            self._summary(path, type(value))
            self._visit_instance(path, value)

    def _visit_instance(self, path: str, value: Any) -> None:
        attributes = getattr(value, "__dict__", None)
        if isinstance(value, nn.Module):
            self._visit_module(path, value)
        elif isinstance(value, BaseModel):
            for holder in (vars(value), value.__pydantic_private__ or {}):
                for key in holder:
                    self._note(f"{path}.{key}", holder, key)
        else:
            for key in attributes if isinstance(attributes, dict) else ():
                self._note(f"{path}.{key}", vars(value), key)
            has_slots = bool(getattr(type(value), "__slots__", ()))
            pickles_itself = getattr(type(value), "__reduce__", None) is not object.__reduce__
            if attributes is None or has_slots or pickles_itself:
                self.values[f"{path}.<state>"] = self._summary(path, _hidden_state(value))

    def _visit_module(self, path: str, module: nn.Module) -> None:
        for name, child in module._modules.items():
            self.values[f"{path}.{name}"] = self._summary(f"{path}.{name}", child)
        if isinstance(module, OwnStream):  # the training loop reseeds it in every epoch
            return
        self.has_buffers |= bool(module._buffers)
        registries: list[dict[str, Any]] = [module._parameters, module._buffers]
        for holder in registries:
            for name, tensor in holder.items():
                self._paths.setdefault(id(tensor), (f"{path}.{name}", tensor))
                self.registered[f"{path}.{name}"] = id(tensor), tensor is not None and tensor.requires_grad
                self.places[f"{path}.{name}"] = holder, name
        for key, value in vars(module).items():
            is_unused_hook_list = (
                key.endswith(("_hooks", "_kwargs", "_called")) and isinstance(value, dict) and not value
            )
            if not (key in _SET_BY_POOLBENCH or key in _REGISTRIES or is_unused_hook_list):
                self._note(f"{path}.{key}", vars(module), key)

    def _visit_class(self, kind: type) -> None:
        if is_library(kind.__module__):
            return
        for base in kind.__bases__:
            self._summary(base.__name__, base)
        for key, value in vars(kind).items():
            is_bookkeeping = key.startswith(("__", "_abc_")) and not isinstance(value, FunctionType)
            if not is_bookkeeping:
                self._note(f"{kind.__module__}.{kind.__qualname__}.{key}", _Attributes(kind), key)

    def _visit_function(self, path: str, function: FunctionType) -> None:
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the cell is still empty
                self._note(f"{path}.{name}", _Attributes(cell), "cell_contents")
        if is_library(function.__globals__.get("__name__")):
            return
        own = function.__defaults__, function.__kwdefaults__, vars(function)
        self.values[f"{path}.<defaults>"] = self._summary(f"{path}.<defaults>", own)
        names = _names_in(function.__code__)
        imported = [sys.modules[name] for name in names if name in sys.modules and not is_library(name)]
        for namespace in (function.__globals__, *map(vars, imported)):
            self._visit_globals(namespace, names, set())

    def _visit_globals(self, namespace: dict[str, Any], names: tuple[str, ...], visited: set[int]) -> None:
        """Follow the globals that a function names, also through the modules that it names."""
        visited.add(id(namespace))
        module_name = namespace.get("__name__")
        for name in names:
            value = namespace.get(name, _MISSING)
            if isinstance(value, ModuleType):
                if id(vars(value)) not in visited:
                    self._visit_globals(vars(value), names, visited)
            elif value is not _MISSING and (id(namespace), name) not in self._names_seen:
                self._names_seen.add((id(namespace), name))
                if type(value) in SCALARS or not is_library(module_name):
                    self._note(f"{module_name}.{name}", namespace, name)


def short_name(path: str) -> str:
    """The end of a path, which is what its author would call the value."""
    parts = [part.partition("[")[0] for part in path.split(".") if not part.startswith("<")] or [path]
    return ".".join(parts[-2:] if len(parts) > 2 else parts[-1:])


def _differences(before: dict[str, object], after: dict[str, object]) -> list[str]:
    # Inside a list, a NaN equals itself.
    return [path for path in before | after if [before.get(path, _MISSING)] != [after.get(path, _MISSING)]]


def _has_only_grown(before: object, after: object) -> bool:
    return isinstance(before, _DictSummary) and isinstance(after, _DictSummary) and after[: len(before)] == before


def _tensor_summary(tensor: Tensor) -> object:
    """A small tensor's bytes. A large one, or one on a GPU, is known by its count of changes in place."""
    is_plain = tensor.is_cpu and tensor.layout == torch.strided and type(tensor) in (Tensor, nn.Parameter)
    if is_plain and tensor.numel() <= _MOST_VALUES_COPIED:
        flat = tensor.detach().resolve_conj().clone(memory_format=torch.contiguous_format).view(-1)
        return tensor.shape, tensor.dtype, flat.view(torch.uint8).numpy().tobytes()
    return id(tensor), 0 if tensor.is_inference() else tensor._version


def _hidden_state(value: object) -> object:
    """What an object holds outside its attributes, as a counter, an iterator or a random generator does."""
    try:
        with warnings.catch_warnings(action="ignore"):
            return tuple(value.__reduce_ex__(2)[1:3])
    except Exception:  # an object that cannot be copied may raise anything
        frame = getattr(value, "gi_frame", None)
        return repr(value), frame and frame.f_lasti, gc.get_referents(value)


@cache
def _names_in(code: CodeType) -> tuple[str, ...]:
    def names(code: CodeType) -> Iterator[str]:
        yield from code.co_names
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from names(constant)
            elif isinstance(constant, str) and constant.isidentifier():  # as in getattr(module, "name")
                yield constant

    return tuple(dict.fromkeys(name for name in names(code) if not name.startswith("__")))
