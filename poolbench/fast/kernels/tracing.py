"""Follows a window reduction through torch's dispatcher, and keeps a term for each value of one window."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from poolbench.fast.effects import DispatchWatcher, Untraceable
from poolbench.fast.kernels.reductions import ALONG
from poolbench.fast.kernels.terms import ELEMENTWISE, Term, flag, nonzero
from poolbench.fast.kernels.values import Listing

Terms = NDArray[Any]

_RESHAPES = {"view", "_unsafe_view", "unsqueeze", "squeeze"}
_MOVES = {"select", "slice", "split", "unbind", "flip", "cat", "stack"}
_PLACEMENT = {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "keepdim"}
_MOST_CONSTANTS = 625
_MIXES_WINDOWS = "it combines values from different windows, channels or images"


class Scope(IntEnum):
    """What a tensor varies with."""

    NOTHING = 0
    CHANNEL = 1
    WINDOW = 2


class TracedTensor(NamedTuple):
    """What the tracer knows of a tensor."""

    terms: Terms
    """In the tensor's shape, with 1 for each axis that runs over images, channels or windows."""
    scope: Scope


class Tracer(DispatchWatcher):
    """Raises at whatever it has no rule for, and at whatever reaches from one window into another."""

    def __init__(self, listing: Listing, lanes: tuple[int, ...], dtype: torch.dtype) -> None:
        DispatchWatcher.__init__(self)
        self._listing, self._lanes, self._dtype = listing, lanes, dtype
        self._grad_mode = torch.is_grad_enabled()
        self._traced: dict[int, tuple[Tensor, TracedTensor]] = {}
        self.inputs: list[Term] = []

    def declare(self, tensor: Tensor, scope: Scope, varies: bool) -> None:
        terms = np.empty(self._shape(tensor, scope), object)
        for place in np.ndindex(terms.shape):
            self.inputs.append(Term(self._listing.add("input", detail=len(self.inputs)), varies=varies))
            terms[place] = self.inputs[-1]
        self._traced[id(tensor)] = tensor, TracedTensor(terms, scope)

    def traced(self, tensor: Tensor) -> TracedTensor:
        if id(tensor) in self._traced:
            return self._traced[id(tensor)][1]
        if tensor.requires_grad or tensor.numel() > _MOST_CONSTANTS:
            raise Untraceable("it uses a large or learnable tensor that is not among its weights")
        return TracedTensor(np.asarray(np.frompyfunc(self._constant, 1, 1)(tensor.tolist()), object), Scope.NOTHING)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        result = func(*args, **kwargs)
        if any(isinstance(each, nn.Parameter) for each in tensors):
            raise Untraceable("it uses a parameter that is not among its weights")
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Untraceable("it draws random numbers")
        if not any(id(each) in self._traced for each in tensors):
            return result
        if torch.is_grad_enabled() != self._grad_mode:
            raise Untraceable("it changes how gradients are taken")
        name, outputs = func.overloadpacket.__name__, tree_leaves(result)
        scope = max(self.traced(each).scope for each in tensors)
        shapes = [self._shape(output, scope) for output in outputs]
        if name in _RESHAPES:
            found = [self.traced(args[0]).terms.reshape(shapes[0])]
        elif name == "expand":
            found = [np.broadcast_to(self.traced(args[0]).terms, shapes[0])]
        elif name in _MOVES:
            found = self._move(func, args, kwargs)
        elif name in ALONG:
            found = self._along(func, args, kwargs, shapes)
        elif name in ELEMENTWISE:
            found = [self._elementwise(name, args, kwargs)]
        else:
            raise Untraceable(f"it uses {name}, which kernels do not have")
        for output, terms, shape in zip(outputs, found, shapes, strict=True):
            if terms.shape != shape:
                raise Untraceable(_MIXES_WINDOWS)
            self._traced[id(output)] = (
                output,
                TracedTensor(_typed(terms, tensors[0].dtype, output.dtype, self._dtype, name), scope),
            )
        return result

    def _constant(self, number: float) -> Term:
        return Term(self._listing.value(number))

    def _shape(self, tensor: Tensor, scope: Scope) -> tuple[int, ...]:
        shape = list(tensor.shape)
        if scope == Scope.CHANNEL:
            shape[shape.index(self._lanes[1])] = 1
        elif scope == Scope.WINDOW:
            if tuple(shape[:4]) != self._lanes:
                raise Untraceable(_MIXES_WINDOWS)
            shape[:4] = 1, 1, 1, 1
        return tuple(shape)

    def _elementwise(self, name: str, args: Any, kwargs: dict[str, Any]) -> Terms:
        options = {key: value for key, value in kwargs.items() if key not in _PLACEMENT}
        operands = [
            self.traced(each).terms if isinstance(each, Tensor) else each if each is None else self._constant(each)
            for each in args
        ]
        rule = np.frompyfunc(lambda *terms: ELEMENTWISE[name](*terms, **options), len(operands), 1)
        return np.asarray(rule(*operands), object)

    def _move(self, func: Any, args: Any, kwargs: dict[str, Any]) -> list[Terms]:
        """Apply an operation that only rearranges values, by letting torch rearrange the terms' numbers."""
        terms: list[Term] = []

        def numbers(tensor: Tensor) -> Tensor:
            own = self.traced(tensor).terms
            terms.extend(own.flat)
            return torch.arange(len(terms) - own.size, len(terms)).view(own.shape)

        moved = tree_leaves(func(*tree_map_only(Tensor, numbers, args), **kwargs))
        return [np.asarray(np.array(terms)[each.numpy()], object) for each in moved]

    def _along(self, func: Any, args: Any, kwargs: dict[str, Any], shapes: list[tuple[int, ...]]) -> list[Terms]:
        schema = func._schema.arguments
        given = {each.name: each.default_value for each in schema} | kwargs
        given |= {each.name: value for each, value in zip(schema, args, strict=False)}
        given = {key: value for key, value in given.items() if key not in _PLACEMENT}
        dim, *others = tree_leaves(given.pop("dim", None)) or [None]
        if dim is None or others:
            raise Untraceable(_MIXES_WINDOWS)
        maps = {key: self.traced(value).terms for key, value in given.items() if isinstance(value, Tensor)}
        if maps["self"].shape[dim] != args[0].shape[dim]:
            raise Untraceable(_MIXES_WINDOWS)
        maps = {key: np.moveaxis(terms, dim, -1) for key, terms in maps.items()}
        rest, results = maps["self"].shape[:-1], []
        for place in np.ndindex(rest):
            lines = given | {key: list(terms[place]) for key, terms in maps.items()}
            results.append(ALONG[func.overloadpacket.__name__](lines.pop("self"), **lines))
        stacked = [np.array(each, object).reshape(*rest, -1) for each in zip(*results, strict=True)]
        return [np.moveaxis(terms, -1, dim).reshape(shape) for terms, shape in zip(stacked, shapes, strict=True)]


def _typed(terms: Terms, before: torch.dtype, after: torch.dtype, working: torch.dtype, name: str) -> Terms:
    """A kernel holds every value as a float of one precision, so it refuses what would round or truncate otherwise."""
    if after == torch.bool:
        return np.asarray(np.frompyfunc(lambda term: flag(nonzero(term)), 1, 1)(terms), object)
    truncates = name == "_to_copy" and before.is_floating_point and not after.is_floating_point
    if truncates or name.startswith("bitwise") or after not in (working, torch.int32, torch.int64):
        raise Untraceable(f"it computes in {after}, and its window is {working}")
    return terms
