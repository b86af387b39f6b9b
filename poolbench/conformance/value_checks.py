"""Checks of what an operator computes."""

import torch
from torch import Tensor
from torch.func import functional_call

from poolbench.conformance.findings import CheckFailure, Limitation
from poolbench.conformance.operator_under_test import (
    USUAL,
    Case,
    OperatorUnderTest,
    close,
    shown,
    spread_values,
)
from poolbench.errors import InputError
from poolbench.network.random_streams import borrowed
from poolbench.plugin import Geometry

_AWKWARD = [Geometry(2, 1), Geometry(3, 2), Geometry(2, 3), Geometry(3, ceil_mode=True), Geometry(output_size=3)]
_ONE_VALUE_CORNERS = Geometry(2, 2, 1)


def builds(subject: OperatorUnderTest) -> None:
    if next(subject.cases(), None) is None:
        reason = f" ({subject.refusal})" if subject.refusal else ""
        raise CheckFailure(
            f"It refuses windows of 2, 3 and 4, and global pooling{reason}", "Check it with parameters that fit one"
        )


def shape(subject: OperatorUnderTest) -> None:
    needs_size = _needs_size(subject)
    for height, width in [(8, 8), (7, 9)]:
        geometries = [each for each in USUAL + _AWKWARD if each.on(height, width).size or not needs_size]
        for case in list(subject.cases(geometries, height, width)):  # an error comes before a wrong shape
            y = case(spread_values(2, subject.channels, height, width))
            expected = (2, subject.channels, case.geometry.output(height), case.geometry.output(width))
            if y.dim() != 4 or len(y) != 2 or (y.shape != expected and not subject.operator.own_shape):
                raise CheckFailure(
                    f"A 2×{subject.channels}×{height}×{width} input {case} gives the shape {tuple(y.shape)},"
                    f" not {expected}",
                    "Follow the geometry, as `geometry.reduce` does; or raise InputError for it; or declare own_shape",
                )
    if needs_size:
        raise Limitation(
            "With output_size it needs geometry.size, which is 0 if the map is not square or the windows are uneven",
            "To pool those too, use `geometry.reduce` or torch's adaptive pooling there",
        )


def _needs_size(subject: OperatorUnderTest) -> bool:
    """Whether it pools a whole map only if it is told the map's size."""
    x, whole, fails = spread_values(*subject.shape), Geometry(output_size=1), []
    for sides in [(8, 8), (7, 9)]:  # built for a map that is not square, it is told no size
        try:
            Case(subject.build(whole, sides=sides).eval(), whole)(x)
            fails.append(False)
        except Exception as error:
            fails.append(not isinstance(error, InputError))
    return fails == [False, True]


def _moved(case: Case, x: Tensor, where: tuple[slice | int, ...]) -> Tensor:
    """Which outputs change when a part of the input does."""
    changed = x.clone()
    changed[where] = 2 * spread_values(*x[where].shape, seed=1) + 0.5
    return ~torch.isclose(case(x), case(changed), rtol=1e-4, atol=1e-5, equal_nan=True)


def samples_apart(subject: OperatorUnderTest) -> None:
    for case in subject.cases():
        if _moved(case, spread_values(*subject.shape), (0,))[1].any():
            raise CheckFailure(
                f"Changing the first of 2 images {case} changes the output for the second",
                "Reduce within one image only: look for a sum, a maximum or a reshape that spans axis 0",
            )


def channels_apart(subject: OperatorUnderTest) -> None:
    for case in [] if subject.operator.mixes_channels else subject.cases():
        moved = torch.stack(
            [_moved(case, spread_values(*subject.shape), (slice(None), c)) for c in range(subject.channels)]
        )
        reached = moved.movedim(2, 1).flatten(2).any(2)  # input channel × output channel
        crossed = (
            reached.shape[1] == subject.channels and (reached & ~torch.eye(subject.channels, dtype=torch.bool)).any()
        )
        if crossed or reached.sum(0).max() > 1:
            raise CheckFailure(
                f"Changing one of {subject.channels} channels {case} changes the output of another",
                "Reduce within one channel only: look for a sum or reshape across axis 1; or declare mixes_channels",
            )


def _not_finite(case: Case, x: Tensor) -> str | None:
    """What holds NaN or an infinite value, if anything does."""
    x = x.clone().requires_grad_()
    y = case(x)
    weights = [weight for weight in case.module.parameters() if weight.requires_grad]
    grads = torch.autograd.grad(y.sum(), [x, *weights], materialize_grads=True) if y.requires_grad else []
    for part, values in [("output", y), *(("gradient", grad) for grad in grads)]:
        if not values.isfinite().all():
            return f"the {part} holds {shown(values[~values.isfinite()][:1])}"
    return None


def overflow(subject: OperatorUnderTest) -> None:
    inputs = {"all 100": torch.tensor(100.0), "all −110": torch.tensor(-110.0)}
    inputs["100 beside −110"] = torch.tensor([100.0, -110.0]).repeat(4)
    for case in subject.cases():
        for title, pattern in inputs.items():
            x = pattern.expand(subject.shape)
            if (found := _not_finite(case, x)) and not _not_finite(case, x.sign()):  # or else `finite` says why
                raise CheckFailure(
                    f"On {title} {case} {found}",
                    "Subtract the window's maximum before exp, or divide by it before a power",
                )


def finite(subject: OperatorUnderTest) -> None:
    inputs = {"all zeros": torch.tensor(0.0), "all −1": torch.tensor(-1.0), "zeros and one 1": torch.eye(8)[0].diag()}
    inputs |= {"all 1": torch.tensor(1.0), "1 beside −1": torch.tensor([1.0, -1.0]).repeat(4)}
    inputs["distinct values in −1…1"] = spread_values(*subject.shape)
    for case in subject.cases():
        for title, pattern in inputs.items():
            if found := _not_finite(case, pattern.expand(subject.shape)):
                raise CheckFailure(
                    f"On {title} {case} {found}",
                    "Keep divisors, roots and logarithms away from 0, and bases of powers positive",
                )


def one_value(subject: OperatorUnderTest) -> None:
    x = spread_values(*subject.shape).abs()
    for case in subject.cases([_ONE_VALUE_CORNERS]):
        if (found := _not_finite(case, x)) and not any(_not_finite(full, x) for full in subject.cases([Geometry(2)])):
            raise CheckFailure(
                f"Where a window holds one value, as in a corner {case}, {found}",
                "Allow for n = 1: a deviation needs `correction=0` there, and an index or a K must not exceed n",
            )


def padding(subject: OperatorUnderTest) -> None:
    x = -torch.ones(subject.shape)
    for case in [] if subject.operator.own_shape else subject.cases([Geometry(3, 1, 1)]):
        if (y := case(x)).shape != x.shape:  # `shape` says so
            continue
        # A corner's window holds 4 values, so it may differ from the centre by being a 2×2 window.
        short = [other(x)[0, 0, 0, 0] for other in subject.cases([Geometry(2)])]
        if not any(close(y[0, 0, 0, 0], value) for value in [y[0, 0, 3, 3], *short]):
            raise CheckFailure(
                f"On all −1 {case} a corner gives {shown(y[0, 0, 0, 0])} and the centre {shown(y[0, 0, 3, 3])}",
                "Padding is never a value: leave it out of the window, as `geometry.reduce` does",
            )


def empty_windows(subject: OperatorUnderTest) -> None:
    x = -torch.ones(2, subject.channels, 5, 5)

    def is_faulty(case: Case) -> bool:
        y = case(x)
        return not y.isfinite().all() or (y.shape[3] > case.geometry.output(5) and not subject.operator.own_shape)

    if any(map(is_faulty, subject.cases([_ONE_VALUE_CORNERS], side=5))):  # no window is empty there: another check's
        return
    for case in subject.cases([Geometry(2, 2, 1, ceil_mode=True), Geometry(3, 3, 1, ceil_mode=True)], side=5):
        if is_faulty(case):
            raise CheckFailure(
                f"On a 5×5 map of −1 {case} the last row is {shown(case(x)[0, 0, -1])}: a window holds padding alone",
                "Drop a window that starts beyond the map; `geometry.bounds` gives the right ones",
            )


def gradient(subject: OperatorUnderTest) -> None:
    for case in subject.cases(side=6):
        module, x = case.module.double(), spread_values(2, subject.channels, 6, 6).double().requires_grad_()
        if (y := case(x)).dtype != x.dtype or not y.isfinite().all():  # `dtypes` or `finite` says so
            continue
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


CHECKS = [builds, shape, samples_apart, channels_apart, overflow, finite, one_value, padding, empty_windows, gradient]
