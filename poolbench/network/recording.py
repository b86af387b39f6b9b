"""Records what a model does in one forward pass: every torch function and module that it calls, and on what.

The model runs as written, on real tensors, so this works where torch.fx cannot trace.
"""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from poolbench.network.random_streams import RandomState
from poolbench.plugin import Site


class Place(NamedTuple):
    """Identifies one call of a torch function, and is the same in every forward pass."""

    module: str
    """The path of the innermost module whose code makes the call."""
    line: int
    function: str
    repeat: int
    """How often that line has called that function before, in this pass."""


class Locator:
    """Gives each call of one forward pass its place."""

    def __init__(self, model: nn.Module) -> None:
        self._paths = {module: path for path, module in model.named_modules()}
        for site in [module for module in self._paths if isinstance(module, Site)]:
            for inner in site.modules():
                self._paths.pop(inner, None)
        self._calls = Counter[tuple[str, int, str]]()

    def place(self, function: str) -> Place | None:
        """Of the call in progress. What an operator calls has no place."""
        if (frame := self.caller()) is None:
            return None
        line = self._paths[_first_argument(frame)], frame.f_lineno, function
        self._calls[line] += 1
        return Place(*line, repeat=self._calls[line] - 1)

    def caller(self) -> FrameType | None:
        for frame in _frames():
            owner = _first_argument(frame)
            if isinstance(owner, Site):
                return None
            if isinstance(owner, nn.Module) and owner in self._paths:
                return frame
        return None


def _first_argument(frame: FrameType) -> Any:
    """A method's `self`, under whatever name."""
    return frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def function_name(function: Callable[..., Any]) -> str:
    return str(getattr(function, "__name__", ""))


@dataclass(eq=False)
class Value:
    """A tensor at one moment of the pass. An in-place operation makes a new value of the same tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    from_images: bool
    producer: "Call | None" = None
    constant: Tensor | None = None
    """The tensor itself, if it is a weight or another that the pass did not compute."""


@dataclass(eq=False)
class Step:
    """A call, with a `Value` in place of each tensor."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any = field(default=None, kw_only=True)

    @cached_property
    def inputs(self) -> list[Value]:
        return _values((self.args, self.kwargs))

    @cached_property
    def outputs(self) -> list[Value]:
        """Once the call has returned."""
        return _values(self.result)


def _values(tree: Any) -> list[Value]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Value)]


@dataclass(eq=False)
class Call(Step):
    """A call of a torch function or a tensor's method."""

    function: Callable[..., Any]
    index: int
    place: Place | None
    file: str
    is_checkpointed: bool
    """torch.utils.checkpoint repeats it during the backward pass."""
    tracks_gradients: bool
    draws: bool = False
    """A random number was drawn by it, or since the call before it."""

    @property
    def name(self) -> str:
        return function_name(self.function)


@dataclass(eq=False)
class ModuleCall(Step):
    module: nn.Module
    path: str
    start: int
    stop: int = 0
    """The module made `Recording.calls[start:stop]`."""


@dataclass
class Recording:
    images: Value
    calls: list[Call]
    module_calls: list[ModuleCall]
    """In the order in which they began."""
    result: Any

    def downstream(self, call: Call) -> list[Call]:
        """The calls that depend on what `call` returned."""
        reached, found = set(call.outputs), []
        for later in self.calls[call.index + 1 :]:
            if later.outputs and not reached.isdisjoint(later.inputs):
                reached.update(later.outputs)
                found.append(later)
        return found


def record(model: nn.Module, images: Tensor, with_gradients: bool = False) -> Recording:
    recorder = _Recorder(model, images)
    with ExitStack() as stack:
        for module in model.modules():
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                stack.enter_context(module.register_forward_pre_hook(recorder.enter, with_kwargs=True))
                stack.enter_context(module.register_forward_hook(recorder.leave))
        with torch.set_grad_enabled(with_gradients), recorder:
            result = model(images)
    return Recording(recorder.images, recorder.calls, recorder.module_calls, recorder.described(result))


class _Recorder(TorchFunctionMode):
    def __init__(self, model: nn.Module, images: Tensor) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.module_calls: list[ModuleCall] = []
        self.images = Value(tuple(images.shape), images.dtype, from_images=True)
        self._paths = {module: path for path, module in model.named_modules()}
        self._locator = Locator(model)
        self._running: list[ModuleCall] = []
        self._values = WeakIdKeyDictionary({images: self.images})
        self._buffers = {id(buffer) for buffer in model.buffers()}
        self._random_state = RandomState.now(images.device)
        self._device = images.device

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        caller = self._locator.caller()
        call = Call(
            self.described(args),
            self.described(kwargs or {}),
            function,
            index=len(self.calls),
            place=self._locator.place(function_name(function)),
            file=Path(caller.f_code.co_filename).name if caller else "",
            is_checkpointed=any(frame.f_globals.get("__name__") == "torch.utils.checkpoint" for frame in _frames()),
            tracks_gradients=torch.is_grad_enabled(),
        )
        result = function(*args, **(kwargs or {}))
        before, self._random_state = self._random_state, RandomState.now(self._device)
        call.draws = before != self._random_state
        from_images = any(value.from_images for value in call.inputs)

        def produced(tensor: Tensor) -> Value:
            value = self._values[tensor] = Value(tuple(tensor.shape), tensor.dtype, from_images, call)
            return value

        call.result = tree_map_only(Tensor, produced, args[0] if call.name == "__setitem__" else result)
        self.calls.append(call)
        return result

    def enter(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        call = ModuleCall(self.described(args), self.described(kwargs), module, self._paths[module], len(self.calls))
        self.module_calls.append(call)
        self._running.append(call)

    def leave(self, module: nn.Module, args: Any, result: Any) -> None:
        call = self._running.pop()
        call.result, call.stop = self.described(result), len(self.calls)

    def described(self, tree: Any) -> Any:
        with torch._C.DisableTorchFunction():  # so that looking at a tensor is not itself recorded
            return tree_map_only(Tensor, self._value, tree)

    def _value(self, tensor: Tensor) -> Value:
        if tensor not in self._values:
            # A batch that appears from nowhere was made where torch's functions cannot be seen, as in TorchScript.
            is_weight = isinstance(tensor, nn.Parameter) or id(tensor) in self._buffers
            shape = () if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
            is_batch = not is_weight and len(shape) > 1 and shape[0] == self.images.shape[0]
            self._values[tensor] = Value(shape, tensor.dtype, is_batch, constant=None if is_batch else tensor)
        value: Value = self._values[tensor]
        return value
