"""Checks of what an operator computes."""

import itertools

import torch
from torch import Tensor
from torch.func import functional_call

from poolbench.conformance.findings import CheckFailure
from poolbench.conformance.operator_under_test import (
    CHANNELS,
    USUAL,
    Case,
    OperatorUnderTest,
    close,
    shown,
    spread_values,
)
from poolbench.network.random_streams import borrowed
from poolbench.plugin import Geometry

_AWKWARD = [Geometry(2, 1), Geometry(3, 2), Geometry(2, 3), Geometry(3, ceil_mode=True), Geometry(output_size=3)]


def builds(subject: OperatorUnderTest) -> None:
    if next(subject.cases(), None) is None:
        raise CheckFailure(
            "It refuses windows of 2, 3 and 4, and global pooling", "Check it with parameters that fit one"
        )


def shape(subject: OperatorUnderTest) -> None:
    for case, (height, width) in itertools.product(subject.cases(USUAL + _AWKWARD), [(8, 8), (7, 9)]):
        y = case(spread_values(2, CHANNELS, height, width))
        expected = (2, CHANNELS, case.geometry.output(height), case.geometry.output(width))
        if y.dim() != 4 or len(y) != 2 or (y.shape != expected and not subject.operator.own_shape):
            raise CheckFailure(
                f"A 2×{CHANNELS}×{height}×{width} input {case} gives the shape {tuple(y.shape)}, not {expected}",
                "Follow the geometry, as `geometry.reduce` does; or raise InputError for it; or declare own_shape",
            )


def _moved(case: Case, x: Tensor, where: tuple[slice | int, ...]) -> Tensor:
    """Which outputs change when a part of the input does."""
    changed = x.clone()
    changed[where] = 2 * spread_values(*x[where].shape, seed=1) + 0.5
    return ~torch.isclose(case(x), case(changed), rtol=1e-4, atol=1e-5, equal_nan=True)


def samples_apart(subject: OperatorUnderTest) -> None:
    for case in subject.cases():
        if _moved(case, spread_values(2, CHANNELS, 8, 8), (0,))[1].any():
            raise CheckFailure(
                f"Changing the first of 2 images {case} changes the output for the second",
                "Reduce within one image only: look for a sum, a maximum or a reshape that spans axis 0",
            )


def channels_apart(subject: OperatorUnderTest) -> None:
    for case in [] if subject.operator.mixes_channels else subject.cases():
        moved = torch.stack([_moved(case, spread_values(2, CHANNELS, 8, 8), (slice(None), c)) for c in range(CHANNELS)])
        reached = moved.movedim(2, 1).flatten(2).any(2)  # input channel × output channel
        crossed = reached.shape[1] == CHANNELS and (reached & ~torch.eye(CHANNELS, dtype=torch.bool)).any()
        if crossed or reached.sum(0).max() > 1:
            raise CheckFailure(
                f"Changing one of {CHANNELS} channels {case} changes the output of another",
                "Reduce within one channel only: look for a sum or reshape across axis 1; or declare mixes_channels",
            )


def _stays_finite(subject: OperatorUnderTest, inputs: dict[str, Tensor], advice: str) -> None:
    for case, (title, pattern) in itertools.product(subject.cases(), inputs.items()):
        x = pattern.expand(2, CHANNELS, 8, 8).clone().requires_grad_()
        y = case(x)
        weights = [weight for weight in case.module.parameters() if weight.requires_grad]
        grads = torch.autograd.grad(y.sum(), [x, *weights], materialize_grads=True) if y.requires_grad else []
        for part, values in [("output", y), *(("gradient", grad) for grad in grads)]:
            if not values.isfinite().all():
                raise CheckFailure(
                    f"On {title} {case} the {part} holds {shown(values[~values.isfinite()][:1])}", advice
                )


def overflow(subject: OperatorUnderTest) -> None:
    inputs = {"all 100": torch.tensor(100.0), "all −110": torch.tensor(-110.0)}
    inputs["100 beside −110"] = torch.tensor([100.0, -110.0]).repeat(4)
    _stays_finite(subject, inputs, "Subtract the window's maximum before exp, or divide by it before a power")


def finite(subject: OperatorUnderTest) -> None:
    inputs = {"all zeros": torch.tensor(0.0), "all −1": torch.tensor(-1.0), "zeros and one 1": torch.eye(8)[0].diag()}
    _stays_finite(subject, inputs, "Keep divisors, roots and logarithms away from 0, and bases of powers positive")


def padding(subject: OperatorUnderTest) -> None:
    x = -torch.ones(2, CHANNELS, 8, 8)
    for case in [] if subject.operator.own_shape else subject.cases([Geometry(3, 1, 1)]):
        y = case(x)
        # A corner's window holds 4 values, so it may differ from the centre by being a 2×2 window.
        short = [other(x)[0, 0, 0, 0] for other in subject.cases([Geometry(2)])]
        if not any(close(y[0, 0, 0, 0], value) for value in [y[0, 0, 3, 3], *short]):
            raise CheckFailure(
                f"On all −1 {case} a corner gives {shown(y[0, 0, 0, 0])} and the centre {shown(y[0, 0, 3, 3])}",
                "Padding is never a value: leave it out of the window, as `geometry.reduce` does",
            )


def empty_windows(subject: OperatorUnderTest) -> None:
    overhanging = [Geometry(2, 2, 1, ceil_mode=True), Geometry(3, 3, 1, ceil_mode=True)]
    for case in subject.cases(overhanging, side=5):
        y = case(-torch.ones(2, CHANNELS, 5, 5))
        if not y.isfinite().all() or (y.shape[3] > case.geometry.output(5) and not subject.operator.own_shape):
            raise CheckFailure(
                f"On a 5×5 map of −1 {case} the last row is {shown(y[0, 0, -1])}: a window holds padding alone",
                "Drop a window that starts beyond the map; `geometry.bounds` gives the right ones",
            )


def gradient(subject: OperatorUnderTest) -> None:
    for case in subject.cases(side=6):
        module, x = case.module.double(), spread_values(2, CHANNELS, 6, 6).double().requires_grad_()
        weights = {name: weight for name, weight in module.named_parameters() if weight.requires_grad}

        def function(x: Tensor, *values: Tensor, case: Case = case, names: tuple[str, ...] = tuple(weights)) -> Tensor:
            with borrowed(0):
                y: Tensor = functional_call(case.module, dict(zip(names, values, strict=True)), (x.clone(),))
            return y

        if not torch.autograd.gradcheck(function, (x, *weights.values()), fast_mode=True, raise_exception=False):
            raise CheckFailure(
                f"On 6×6 distinct values {case} the backward disagrees with finite differences",
                "Remove any detach, no_grad or change of dtype on the path to the output, or correct the backward",
            )


CHECKS = [builds, shape, samples_apart, channels_apart, overflow, finite, padding, empty_windows, gradient]
