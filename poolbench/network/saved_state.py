"""Saves what has changed in a network's Python state, and puts it back.

Plain data is saved as arrays, which can go into a file without pickling. Other objects are copied in memory.
"""

import copy
import json
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from poolbench.network.python_state import Holder, Snapshot

_INDEX = "python"
"""The array that holds the JSON text. The arrays that the text refers to are `python/0`, `python/1`, …"""
_CONTAINERS: dict[str, type] = {"list": list, "tuple": tuple, "set": set}


class _NotPlainData(Exception):
    """The state is more than numbers, text, arrays and containers of those."""


class SavedState(NamedTuple):
    arrays: dict[str, Tensor]
    """For `PythonState.load`; none if nothing has changed."""
    left_out: list[str]
    """The paths that have changed and are not plain data."""


class PythonState:
    """Follows a network's Python state from the moment that this object is made."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._start = model, Snapshot(model=model)
        self._first_arrays: dict[str, Tensor] = {}
        self._first_values: dict[str, Any] = {}
        for path, (holder, key) in self._start.places.items():
            if path in self._start.values:
                with suppress(_NotPlainData):
                    self._first_values[path] = _encode(holder[key], self._first_arrays, self._start)

    def changed(self) -> list[str]:
        """The paths that have changed, but for caches that have filled."""
        return Snapshot(model=self._model).changed_since(self._start, but_new_keys=True)

    def save(self) -> SavedState:
        now, arrays, values = Snapshot(model=self._model), dict[str, Tensor](), {}
        changed = now.changed_since(self._start)
        for path in changed:
            if path in now.places:
                holder, key = now.places[path]
                with suppress(_NotPlainData):
                    values[path] = _encode(holder[key], arrays, now)
        if values:
            arrays[_INDEX] = torch.frombuffer(bytearray(json.dumps(values).encode()), dtype=torch.uint8)
        return SavedState(arrays, [path for path in changed if path not in values])

    def load(self, arrays: Mapping[str, Tensor]) -> None:
        """Put back a saved state. What had not changed by then gets its first value again."""
        saved = json.loads(arrays[_INDEX].cpu().numpy().tobytes()) if _INDEX in arrays else {}
        now = Snapshot(model=self._model)
        for path in now.changed_since(self._start):
            if path in self._first_values and path in now.places:
                holder, key = now.places[path]
                holder[key] = _decode(self._first_values[path], self._first_arrays)
        for path, value in saved.items():
            holder, key = now.places.get(path) or _new_place(now, path)
            holder[key] = _decode(value, arrays)

    def copy_objects(self, paths: list[str]) -> list[tuple[Holder, str, object]]:
        """For each place that refers to an object at one of these paths, a copy to assign to it later.

        The copies still refer to the network's own layers and weights. An object that Python cannot copy, such as an
        open file, is left out.
        """
        if not paths:
            return []
        now, model = Snapshot(model=self._model), self._model
        copies: dict[int, Any] = {id(each): each for each in (*model.modules(), *model.parameters(), *model.buffers())}
        found = {}
        for holder, key in filter(None, (_enclosing_place(now, path) for path in paths)):
            with suppress(Exception):  # an object that cannot be copied may raise anything
                found[id(holder[key])] = copy.deepcopy(holder[key], copies)
        return [
            (holder, key, found[id(holder[key])]) for holder, key in now.places.values() if id(holder[key]) in found
        ]


def _enclosing_place(snapshot: Snapshot, path: str) -> tuple[Holder, str] | None:
    """The place of the object that `path` is a part of, as `rng.<state>` is of `rng`."""
    while path and path not in snapshot.places:
        path = path[: max(path.rfind("."), path.rfind("["), 0)]
    return snapshot.places.get(path)


def _new_place(snapshot: Snapshot, path: str) -> tuple[Holder, str]:
    """Where an attribute goes that a fresh network does not have yet: beside its owner's other attributes."""
    owner, _, key = path.rpartition(".")
    siblings = [place for other, place in snapshot.places.items() if other.rpartition(".")[0] == owner]
    if not siblings:
        raise LookupError(path)
    return siblings[-1][0], key


def _encode(value: Any, arrays: dict[str, Tensor], snapshot: Snapshot) -> Any:
    """A JSON value. Arrays are added to `arrays` and named."""
    if type(value) in (type(None), bool, int, float, str):
        return value
    if snapshot.references[id(value)] > 1:  # loaded, it would be two objects
        raise _NotPlainData
    if type(value) in _CONTAINERS.values():
        return [type(value).__name__, [_encode(item, arrays, snapshot) for item in value]]
    if type(value) is deque:
        return ["deque", [_encode(item, arrays, snapshot) for item in value], value.maxlen]
    if type(value) is dict:
        return ["dict", [_encode(pair, arrays, snapshot) for pair in value.items()]]
    name = f"{_INDEX}/{len(arrays)}"
    if type(value) is Tensor and not value.requires_grad and value.layout == torch.strided:
        arrays[name] = value.clone()
        return ["tensor", name, value.is_cpu]
    if (type(value) is np.ndarray or isinstance(value, np.generic)) and value.dtype.kind in "biuf":
        arrays[name] = torch.from_numpy(np.array(value))
        return ["array", name, isinstance(value, np.generic)]
    raise _NotPlainData


def _decode(encoded: Any, arrays: Mapping[str, Tensor]) -> Any:
    match encoded:
        case ["tensor", name, is_cpu]:
            return (arrays[name].cpu() if is_cpu else arrays[name]).clone()
        case ["array", name, is_scalar]:
            array = arrays[name].cpu().numpy().copy()
            return array[()] if is_scalar else array
        case ["deque", items, most]:
            return deque((_decode(item, arrays) for item in items), most)
        case ["dict", pairs]:
            return dict(_decode(pair, arrays) for pair in pairs)
        case [kind, items]:
            return _CONTAINERS[kind](_decode(item, arrays) for item in items)
    return encoded
