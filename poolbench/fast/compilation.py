"""When and how `torch.compile` is used."""

import os
import shutil
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from poolbench.fast.kernels.launching import has_triton
from poolbench.fast.kernels.planning import has_kernel
from poolbench.fast.stacking.site import StackedSite
from poolbench.network.assembly import Network, SwappedSite
from poolbench.operators.rank_pool import RankPool
from poolbench.training.trial_state import TrialState

_LONG_ON_A_GPU = 1e15
"""Multiply-adds in a cohort's forward passes: by estimate, a minute of training on a large GPU."""
_LONG_ON_A_CPU = 3e9
"""Values pooled over a training: about 10 epochs of LeNet-5 on CIFAR-10."""
_CONVOLUTION_BOUND = 500
"""Multiply-adds for each pooled value, past which pooling is a small part of a step."""


def can_compile(device: str) -> bool:
    return has_triton() if device == "cuda" else bool(shutil.which(os.environ.get("CXX", "g++")))


def pays(multiply_adds: float, pooled: Sequence[float], device: str) -> bool:
    """Decided from the plan alone, never from timings or the state of a cache, so that results repeat.

    `multiply_adds` is for one trial. `pooled` has, for each trial, the values that its operator's own code pools;
    0 where it has a kernel. On a CPU only such code gains: the rest of a step is library calls.
    """
    if device == "cuda":
        return multiply_adds * len(pooled) >= _LONG_ON_A_GPU
    return max(pooled) >= _LONG_ON_A_CPU and multiply_adds <= _CONVOLUTION_BOUND * max(pooled)


def sites_without_kernels(network: Network) -> list[SwappedSite]:
    """The swapped sites at which the operator's own code pools, and which compiling can therefore speed up."""

    def runs_own_code(swap: SwappedSite) -> bool:
        module = network.sites()[swap.site].operator
        return not (isinstance(module, RankPool) or has_kernel(module, torch.empty(1, *swap.before)))

    return [swap for swap in network.swaps if swap.after != swap.before and runs_own_code(swap)]


def compiled(model: nn.Module, trials: Sequence[TrialState]) -> nn.Module:
    """Operators with kernels or with random streams are left as they are."""
    torch.compiler.reset()  # a worker compiles many cohorts, and dynamo gives up after 8 recompilations
    torch._dynamo.config.suppress_errors = True  # what does not compile runs as it is
    networks = [trial.network for trial in trials]
    own_code = {network.module_at(swap.site) for network in networks for swap in sites_without_kernels(network)}
    for module in model.modules():
        if isinstance(module, StackedSite) and own_code.isdisjoint(module.modules()):
            module.forward = torch.compiler.disable(module.forward)  # type: ignore[method-assign]
        elif (shortcut := getattr(module, "shortcut", None)) and module not in own_code:
            shortcut.run = torch.compiler.disable(shortcut.run)
    for stream in (stream for network in networks for stream in network.own_streams()):
        stream.forward = torch.compiler.disable(stream.forward)  # type: ignore[method-assign]
    # Inductor's own generator would give a compiled cohort other dropout masks than an uncompiled one.
    fast: Any = torch.compile(model, dynamic=False, options={"fallback_random": True})
    assert isinstance(fast, nn.Module)
    return fast
