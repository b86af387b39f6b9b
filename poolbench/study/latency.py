"""A whole network's cost in use: its multiply-adds and its time for one image, with ordinary PyTorch."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from poolbench.fast.effects import DispatchWatcher
from poolbench.network.assembly import NetworkSpec, assemble
from poolbench.study.stopwatch import Call, Figure, steady_figures
from poolbench.training.cohort import WorkerContext


class Inference(BaseModel):
    multiply_adds: int
    seconds: Figure | None
    """None if it was not steady."""


def time_networks(specs: Mapping[str, NetworkSpec], context: WorkerContext) -> dict[str, Inference]:
    """By the same keys. A network that fails on a single image is left out."""
    torch.set_num_threads(1)
    calls: dict[str, Call] = {}
    counts = {}
    with torch.no_grad():
        for key, spec in specs.items():
            context.tick(0)
            with suppress(Exception):
                model, image = assemble(spec, seed=0).model.eval(), torch.rand(1, *spec.shape)
                counts[key] = count_multiply_adds(model, image)
                calls[key] = partial(_infer, model.to(context.device), image.to(context.device))
        figures = steady_figures(calls, context) if calls else {}
    return {
        key: Inference(multiply_adds=counts[key], seconds=each if each.is_steady else None)
        for key, each in figures.items()
    }


def _infer(model: nn.Module, image: Tensor) -> object:
    return model(image.clone())  # a network may change its input


def count_multiply_adds(model: nn.Module, image: Tensor) -> int:
    """Those of convolutions and matrix products, attention's among them, by torch's own formulas."""
    counter, was_fused = _Counter(), torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)  # torch has no formulas for its fused attention on a CPU
    try:
        with sdpa_kernel(SDPBackend.MATH), counter:
            _infer(model, image)
    finally:
        torch.backends.mha.set_fastpath_enabled(was_fused)
    return counter.operations // 2


class _Counter(DispatchWatcher):
    """As torch's `FlopCounterMode`, which takes seconds to import the compiler."""

    operations = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        from torch.utils.flop_counter import flop_registry

        result = func(*args, **(kwargs or {}))
        if formula := flop_registry.get(func.overloadpacket):
            self.operations += formula(*args, **(kwargs or {}), out_val=result)
        return result
