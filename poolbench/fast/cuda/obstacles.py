"""Finds what a CUDA graph would get wrong: it replays a step's kernels, and none of its Python."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from poolbench.fast.kernels.formulas import random_state
from poolbench.plugin.operator import ReductionPool


def obstacle(step: Callable[[], object], models: Sequence[nn.Module], device: torch.device) -> str | None:
    """Why `step` cannot be captured, if it cannot. It runs once, and must have run before so that caches are full."""
    modules = [module for model in models for module in model.modules()]
    if any(isinstance(module, ReductionPool) and module.may_keep_state for module in modules):
        return "its reduction may keep state"
    attributes, drawn, watch = _attributes(modules), random_state(), _Watch()
    with watch:
        step()
    if watch.found:
        return watch.found
    if random_state()[device.type == "cpu" :] != drawn[device.type == "cpu" :]:
        return "it draws random numbers on the host"
    now = _attributes(modules)
    changed = (key[1] for key, value in now.items() if not _same(value, attributes.get(key)))
    return next((f"it keeps state in the attribute {name}" for name in changed), None)


def _attributes(modules: Sequence[nn.Module]) -> dict[tuple[nn.Module, str], object]:
    return {(module, name): value for module in modules for name, value in (vars(module) | module._buffers).items()}


def _same(a: object, b: object) -> bool:
    return a is b or (isinstance(a, int | float | str) and isinstance(b, type(a)) and a == b)


class _Watch(TorchDispatchMode):
    def __init__(self) -> None:
        TorchDispatchMode.__init__(self)
        self.found: str | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch would import its compiler, which takes seconds

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        tensors = [each for each in tree_leaves((args, kwargs, result)) if isinstance(each, Tensor)]
        masked = name != "index" or any(each.dtype == torch.bool for each in tensors[1:-1])
        if torch.Tag.data_dependent_output in func.tags or (torch.Tag.dynamic_output_shape in func.tags and masked):
            self.found = self.found or f"it reads values on the host, in {name}"
        copies = name in ("_to_copy", "copy_")
        if len({each.device for each in tensors if copies or each.dim()}) > 1:
            self.found = self.found or f"it moves values between the host and the GPU, in {name}"
        return result
