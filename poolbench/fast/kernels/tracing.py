"""Follows a window reduction through torch's dispatcher, and keeps a term for each value of one window."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from poolbench.fast.kernels.reductions import ALONG
from poolbench.fast.kernels.terms import ELEMENTWISE, Term, flag, nonzero
from poolbench.fast.kernels.values import Listing

Terms = NDArray[Any]

_RESHAPES = {"view", "_unsafe_view", "unsqueeze", "squeeze"}
_MOVES = {"select", "slice", "split", "unbind", "flip", "cat", "stack"}
_PLACEMENT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "keepdim"}
_MOST_CONSTANTS = 625


class Scope(IntEnum):
    """What a tensor varies with."""

    NOTHING = 0
    CHANNEL = 1
    WINDOW = 2


class Shadow(NamedTuple):
    terms: Terms
    """The tensor's shape, with 1 for each axis that runs over images, channels or windows."""
    scope: Scope


class Tracer(TorchDispatchMode):
    """Raises at whatever it has no rule for, and at whatever reaches from one window into another."""

    def __init__(self, listing: Listing, lanes: tuple[int, ...]) -> None:
        TorchDispatchMode.__init__(self)
        self._listing, self._lanes = listing, lanes
        self._shadows: dict[int, tuple[Tensor, Shadow]] = {}
        self.inputs: list[Term] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes seconds

    def declare(self, tensor: Tensor, scope: Scope) -> None:
        terms = np.empty(self._shape(tensor, scope), object)
        for place in np.ndindex(terms.shape):
            self.inputs.append(Term(self._listing.add("input", detail=len(self.inputs)), varies=tensor.requires_grad))
            terms[place] = self.inputs[-1]
        self._shadows[id(tensor)] = tensor, Shadow(terms, scope)

    def shadow(self, tensor: Tensor) -> Shadow:
        if id(tensor) in self._shadows:
            return self._shadows[id(tensor)][1]
        if tensor.requires_grad or tensor.numel() > _MOST_CONSTANTS:
            raise NotImplementedError("a tensor from elsewhere")
        return Shadow(np.asarray(np.frompyfunc(self._constant, 1, 1)(tensor.tolist()), object), Scope.NOTHING)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        result = func(*args, **kwargs)
        if not any(id(each) in self._shadows for each in tensors):
            return result
        if not torch.is_grad_enabled():
            raise NotImplementedError("a gradient of its own")
        name, outputs = func.overloadpacket.__name__, tree_leaves(result)
        scope = max(self.shadow(each).scope for each in tensors)
        shapes = [self._shape(output, scope) for output in outputs]
        if name in _RESHAPES:
            found = [self.shadow(args[0]).terms.reshape(shapes[0])]
        elif name == "expand":
            found = [np.broadcast_to(self.shadow(args[0]).terms, shapes[0])]
        elif name in _MOVES:
            found = self._move(func, args, kwargs)
        elif name in ALONG:
            found = self._along(func, args, kwargs, shapes)
        else:
            found = [self._elementwise(name, args, kwargs)]
        for output, terms, shape in zip(outputs, found, shapes, strict=True):
            if terms.shape != shape:
                raise NotImplementedError(f"{name} mixes windows")
            self._shadows[id(output)] = output, Shadow(_typed(terms, tensors[0].dtype, output.dtype, name), scope)
        return result

    def _constant(self, number: float) -> Term:
        return Term(self._listing.value(number))

    def _shape(self, tensor: Tensor, scope: Scope) -> tuple[int, ...]:
        shape = list(tensor.shape)
        if scope == Scope.CHANNEL:
            shape[shape.index(self._lanes[1])] = 1
        elif scope == Scope.WINDOW:
            if tuple(shape[:4]) != self._lanes:
                raise NotImplementedError("a result that is not one for each window")
            shape[:4] = 1, 1, 1, 1
        return tuple(shape)

    def _elementwise(self, name: str, args: Any, kwargs: dict[str, Any]) -> Terms:
        options = {key: value for key, value in kwargs.items() if key not in _PLACEMENT}
        operands = [
            self.shadow(each).terms if isinstance(each, Tensor) else each if each is None else self._constant(each)
            for each in args
        ]
        rule = np.frompyfunc(lambda *terms: ELEMENTWISE[name](*terms, **options), len(operands), 1)
        return np.asarray(rule(*operands), object)

    def _move(self, func: Any, args: Any, kwargs: dict[str, Any]) -> list[Terms]:
        """torch itself moves the terms' numbers."""
        terms: list[Term] = []

        def numbers(tensor: Tensor) -> Tensor:
            own = self.shadow(tensor).terms
            terms.extend(own.flat)
            return torch.arange(len(terms) - own.size, len(terms)).view(own.shape)

        moved = tree_leaves(func(*tree_map_only(Tensor, numbers, args), **kwargs))
        return [np.asarray(np.array(terms)[each.numpy()], object) for each in moved]

    def _along(self, func: Any, args: Any, kwargs: dict[str, Any], shapes: list[tuple[int, ...]]) -> list[Terms]:
        schema = func._schema.arguments
        given = {each.name: each.default_value for each in schema} | kwargs
        given |= {each.name: value for each, value in zip(schema, args, strict=False)}
        given = {key: value for key, value in given.items() if key not in _PLACEMENT}
        (dim,) = tree_leaves(given.pop("dim"))
        maps = {key: self.shadow(value).terms for key, value in given.items() if isinstance(value, Tensor)}
        if maps["self"].shape[dim] != args[0].shape[dim]:
            raise NotImplementedError("an axis that runs over windows")
        maps = {key: np.moveaxis(terms, dim, -1) for key, terms in maps.items()}
        others, results = maps["self"].shape[:-1], []
        for place in np.ndindex(others):
            lines = given | {key: list(terms[place]) for key, terms in maps.items()}
            results.append(ALONG[func.overloadpacket.__name__](lines.pop("self"), **lines))
        stacked = [np.array(each, object).reshape(*others, -1) for each in zip(*results, strict=True)]
        return [np.moveaxis(terms, -1, dim).reshape(shape) for terms, shape in zip(stacked, shapes, strict=True)]


def _typed(terms: Terms, before: torch.dtype, after: torch.dtype, name: str) -> Terms:
    if after == torch.bool:
        return np.asarray(np.frompyfunc(lambda term: flag(nonzero(term)), 1, 1)(terms), object)
    truncates = name == "_to_copy" and before.is_floating_point and not after.is_floating_point
    if truncates or after not in (torch.float32, torch.float64, torch.int32, torch.int64):
        raise NotImplementedError(f"a cast to {after}")
    return terms
