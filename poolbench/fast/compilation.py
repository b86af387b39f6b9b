"""When and how `torch.compile` is used."""

import os
import shutil
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from poolbench.fast.fusion.layers import FusedLayers
from poolbench.fast.kernels.launching import has_triton
from poolbench.fast.kernels.planning import has_kernel
from poolbench.fast.stacking.site import StackedSite
from poolbench.network.assembly import Network, SwappedSite
from poolbench.operators.rank_pool import RankPool
from poolbench.training.trial_state import TrialState

_LONG_ON_A_GPU = 1e15
"""Multiply-adds in a cohort's forward passes: by estimate, a minute of training on a large GPU."""


def can_compile(device: str) -> bool:
    return has_triton() if device == "cuda" else bool(shutil.which(os.environ.get("CXX", "g++")))


def pays(multiply_adds: float, device: str) -> bool:
    """Decided from the plan alone, never from timings or the state of a cache, so that results repeat.

    On a CPU only an operator without a kernel could gain. The gain is small, and some such operators lose.
    """
    return device == "cuda" and multiply_adds >= _LONG_ON_A_GPU


def _modules_without_kernels(network: Network) -> list[nn.Module]:
    """At the swapped sites where the operator's own code pools, which compiling can therefore speed up."""

    def runs_own_code(swap: SwappedSite) -> bool:
        module = network.sites()[swap.site].operator
        return not (isinstance(module, RankPool) or has_kernel(module, torch.empty(1, *swap.before)))

    return [network.module_at(swap.site) for swap in network.swaps if swap.after != swap.before and runs_own_code(swap)]


def compiled(model: nn.Module, trials: Sequence[TrialState]) -> nn.Module:
    """Operators with kernels or with random streams are left as they are."""
    torch.compiler.reset()  # a worker compiles many cohorts, and dynamo gives up after 8 recompilations
    torch._dynamo.config.suppress_errors = True  # what does not compile runs as it is
    # Inductor's own generator would give a compiled cohort other dropout masks than an uncompiled one.
    compiler: Callable[[Any], Any] = partial(torch.compile, dynamic=False, options={"fallback_random": True})
    if any(isinstance(module, FusedLayers) for module in model.modules()):
        # Our own layers are several times as fast as compiled ones, so only the operators' own code is compiled.
        for site in (module for module in model.modules() if isinstance(module, StackedSite)):
            site.compile_own_code(compiler)
        return model
    networks = [trial.network for trial in trials]
    own_code = {module for network in networks for module in _modules_without_kernels(network)}
    for module in model.modules():
        if isinstance(module, StackedSite) and own_code.isdisjoint(module.modules()):
            module.forward = torch.compiler.disable(module.forward)  # type: ignore[method-assign]
        elif (shortcut := getattr(module, "shortcut", None)) and module not in own_code:
            shortcut.run = torch.compiler.disable(shortcut.run)
    for stream in (stream for network in networks for stream in network.own_streams()):
        stream.forward = torch.compiler.disable(stream.forward)  # type: ignore[method-assign]
    fast = compiler(model)
    assert isinstance(fast, nn.Module)
    return fast
