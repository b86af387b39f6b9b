"""Audits the kernel that poolbench makes of an operator."""

import copy

import torch

from poolbench.conformance.findings import Limitation
from poolbench.conformance.operator_under_test import CHANNELS, OperatorUnderTest, spread_values
from poolbench.fast.kernels.planning import is_users_code, is_window_reduction
from poolbench.fast.kernels.shortcut import KernelShortcut
from poolbench.plugin import Geometry

_GEOMETRIES = [Geometry(2), Geometry(3, 2, 1)]
_SHAPE = (40, CHANNELS, 12, 12)
"""Large enough to get a kernel."""
_RANGES = [(-1, 1), (0, 1), (-1e-4, 1e-4), (-30, 30), (-10, -9), (9, 10)]


def kernel(subject: OperatorUnderTest) -> None:
    """Values and gradients must be torch's, also where exponentials overflow and differences cancel."""
    for case in subject.cases(_GEOMETRIES, side=_SHAPE[-1]):
        module = copy.deepcopy(case.module)
        is_random = module.training and hasattr(subject.operator, "sample")
        if not is_window_reduction(module) or is_random:
            continue
        shortcut = KernelShortcut(checks_itself=False)
        for low, high in _RANGES:
            x = torch.lerp(torch.tensor(float(low)), torch.tensor(float(high)), (spread_values(*_SHAPE) + 1) / 2)
            if problem := shortcut.audit(module, x.requires_grad_()):
                raise Limitation(
                    f"For inputs in {low:g}…{high:g} {case}, {problem}",
                    "Where a study's audit sees this, the operator runs as written. Please report it to poolbench",
                )
            if shortcut.refusal and is_users_code(module):
                raise Limitation(f"It gets no kernel {case}, since {shortcut.refusal}", "It runs as written")


CHECKS = [kernel]
