"""Finds what a CUDA graph would get wrong: it replays a step's kernels, and none of its Python."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from poolbench.fast.effects import DispatchWatcher, watching_calls
from poolbench.network.random_streams import RandomState


def obstacle(step: Callable[[], object], device: torch.device) -> str | None:
    """Why `step` cannot be captured, if it cannot. It runs once, and must have run before so that caches are full."""
    before, watcher = RandomState.now(), _HostWatcher()
    with watcher, watching_calls() as effects:
        step()
    after = RandomState.now()
    if device.type == "cpu":  # the CPU stands in for the GPU, and its generator for the GPU's
        after = after._replace(torch_cpu=before.torch_cpu, torch_device=before.torch_device)
    if after != before:
        return "it draws random numbers on the host"
    return next(iter(watcher.found + effects), None)


class _HostWatcher(DispatchWatcher):
    def __init__(self) -> None:
        DispatchWatcher.__init__(self)
        self.found: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        tensors = [each for each in tree_leaves((args, kwargs, result)) if isinstance(each, Tensor)]
        # Indexing is tagged as having a shape that depends on values, which is true only with a mask.
        depends_on_values = name != "index" or any(each.dtype == torch.bool for each in tensors[1:-1])
        has_dynamic_shape = torch.Tag.dynamic_output_shape in func.tags and depends_on_values
        if torch.Tag.data_dependent_output in func.tags or has_dynamic_shape:
            self.found.append(f"it reads values on the host, in {name}")
        copies = name in ("_to_copy", "copy_")
        if len({each.device for each in tensors if copies or each.dim()}) > 1:
            self.found.append(f"it moves values between the host and the GPU, in {name}")
        return result
