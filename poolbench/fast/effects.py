"""Watches users' code for effects that a trace cannot carry, since a trace runs that code once and never again.

Outside torch, only functions that are known to do nothing but compute are allowed. State is found separately, by
`network.python_state`.
"""

import cProfile
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch import autograd, nn
from torch.nn.modules import module as torch_module
from torch.utils._python_dispatch import TorchDispatchMode

from poolbench.network.python_state import short_name

_COMPUTING_PACKAGES = {"torch", "numpy", "scipy", "pydantic", "pydantic_core", "typing_extensions", "poolbench"}
_COMPUTING_MODULES = {
    *("builtins", "math", "cmath", "numbers", "fractions", "statistics", "operator", "functools", "itertools"),
    *("collections", "bisect", "heapq", "copy", "contextlib", "dataclasses", "enum", "abc", "typing", "types", "re"),
    *("weakref", "weakrefset", "importlib._bootstrap", "frozen_importlib"),
}
"""Of the standard library, without the underscore that a module written in C has."""
_BUILT_INS_WITH_EFFECTS = {"print", "input", "eval", "exec", "breakpoint"}
_TORCH_EFFECTS = {
    "torch.autograd.function": "has a backward of its own",
    "torch.autograd": "changes how gradients are taken",
    "torch.utils._contextlib": "changes how gradients are taken",
    "torch.utils.checkpoint": "uses activation checkpointing",
    "torch._compile": "uses activation checkpointing",  # whose entry point is wrapped by this module
    "torch.amp": "changes the precision with autocast",
    "torch.random": "seeds or reads a random generator",
    "torch.backends": "reads or changes torch's settings",
    "torch.cuda": "asks about the GPU",
}
"""By the start of a module's name. The first that fits applies."""
_TORCH_FUNCTIONS = {
    **dict.fromkeys(["register_hook", "register_post_accumulate_grad_hook", "retain_grad"], "registers a hook"),
    **dict.fromkeys(["backward", "requires_grad_", "_set_grad_enabled"], "changes how gradients are taken"),
    **dict.fromkeys(["item", "tolist", "numpy", "__array__", "data_ptr"], "reads values on the host"),
}
_MODULE_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Untraceable(Exception):
    """Why some code must run as it was written, as a clause such as "it registers a hook"."""


class DispatchWatcher(TorchDispatchMode):
    """The base of the modes that follow torch's operations one by one."""

    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # otherwise torch would import its compiler, which takes seconds


@contextmanager
def watching_calls() -> Iterator[list[str]]:
    """Yields a list that gains a clause for each call with an effect that users' code makes in the block."""
    found: list[str] = []

    def note(frame: FrameType, event: str, function: Any) -> None:
        if event == "call" and frame.f_back and _is_watched(frame.f_back) and not _is_watched(frame):
            module, name = frame.f_globals.get("__name__"), frame.f_code.co_name
        elif event == "c_call" and _is_watched(frame):
            owner = function.__self__ if isinstance(function.__self__, type) else type(function.__self__)
            module, name = function.__module__ or owner.__module__, function.__name__
            if issubclass(owner, autograd.Function):
                module = autograd.Function.__module__
        else:
            return
        if effect := _effect(str(module), name):
            found.append(f"it {effect}")

    profiler: object = sys.getprofile()
    collects = gc.isenabled()
    gc.disable()  # a finaliser would look like a call by whichever code it interrupts
    sys.setprofile(note)
    try:
        yield found
    finally:
        sys.setprofile(profiler if callable(profiler) else None)
        if isinstance(profiler, cProfile.Profile):  # it cannot be put back as a function
            profiler.enable()
        if collects:
            gc.enable()


def _is_watched(frame: FrameType) -> bool:
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    is_generated = frame.f_code.co_filename == "<string>" and frame.f_code.co_name.startswith("__")  # by dataclasses
    return not (package in _COMPUTING_PACKAGES or package in sys.stdlib_module_names or is_generated)


def _effect(module: str, name: str) -> str | None:
    package = module.partition(".")[0]
    if package == "torch":
        by_module = (effect for start, effect in _TORCH_EFFECTS.items() if module.startswith(start))
        return _TORCH_FUNCTIONS.get(name) or next(by_module, None)
    if package in ("random", "_random") or module.startswith("numpy.random"):
        return "draws random numbers outside torch"
    if module == "builtins":
        return f"calls {name}" if name in _BUILT_INS_WITH_EFFECTS else None
    if package in sys.stdlib_module_names and module.lstrip("_") not in _COMPUTING_MODULES:
        return f"calls {module.lstrip('_')}.{name}"
    return None


def keeps_state(changed: list[str]) -> str:
    """The clause for the paths at which a snapshot has changed."""
    return f"it keeps state in {short_name(changed[0])}"


def hook_in(model: nn.Module) -> str | None:
    """A clause that names a hook on the model's layers or weights, if it has one."""
    if any(getattr(torch_module, f"_global{hooks}") for hooks in _MODULE_HOOKS):
        return "a hook is registered for all modules"
    for name, layer in model.named_modules():
        if any(getattr(layer, hooks) for hooks in _MODULE_HOOKS):
            return f"{name or 'the network'} has a hook"
    for name, weight in model.named_parameters():
        if weight._backward_hooks or weight._post_accumulate_grad_hooks:
            return f"{name} has a hook"
    return None
