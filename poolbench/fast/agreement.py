"""Decides whether two computations of the same step agree but for rounding.

How far rounding carries depends on the network: a deep one, or one with many near ties, amplifies it a thousandfold.
So where a tight bound fails, the reference is computed again from weights that are moved by a few rounding errors,
and the bound is widened by how far that moves each result.
"""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from poolbench.recipe.sections import Training

OUTPUT = "the output"
_GRADIENT = "the gradient of "
_MEAN, _VARIANCE = "running_mean", "running_var"
_NEGLIGIBLE_MEAN = 0.1
"""As a share of the standard deviation."""
_PIECE_VALUES = 2**20
_NOISE_FACTOR = 10
_MOST_NOISE_KEPT = 0.02
_NEGLIGIBLE_GRADIENT = 0.01
"""As a share of the largest. A bias before BatchNorm has a gradient of 0, and so one of nothing but rounding."""
_BEYOND_CHANCE = 100
"""An output that is this many times further off than is allowed cannot be due to a tie that rounding broke."""

Observed = Mapping[str, Tensor | None]
"""A step's results, by what a message calls each."""


class Rounding(NamedTuple):
    bound: float
    """The relative error that is always allowed."""
    gradient_bound: float
    """The same for a gradient, which jumps wherever rounding moves a value across a ReLU's zero."""
    nudge: float
    """The relative change to the weights that stands for rounding."""

    @classmethod
    def of(cls, training: Training, device: torch.device) -> "Rounding":
        if training.precision == "float64":
            return cls(1e-8, 1e-8, 1e-13)
        if training.precision == "mixed":
            return cls(2e-2, 5e-2, 2**-9)
        # On a GPU, float32 convolutions may round their inputs to TF32's ten bits.
        return cls(5e-3, 2e-2, 2**-11) if device.type == "cuda" else cls(1e-4, 1e-3, 1e-6)


class Disagreement(NamedTuple):
    description: str
    is_certain: bool
    """If false, rounding may have broken a tie in a maximum or crossed a threshold, which is chance and will pass."""


def observe(scores: Tensor, gradients: Mapping[str, Tensor | None], buffers: Mapping[str, Tensor]) -> Observed:
    named_gradients = {_GRADIENT + name: gradient for name, gradient in gradients.items()}
    return {OUTPUT: scores, **named_gradients, **{f"the buffer {name}": each for name, each in buffers.items()}}


def disagreement(
    found: Observed, expected: Observed, nudged: Callable[[], Observed], rounding: Rounding, noise: dict[str, float]
) -> Disagreement | None:
    """`nudged` computes `expected` again, from weights that are moved by `rounding.nudge`.

    `noise` keeps the relative allowance that the last such run gave each result, which spares most later ones.
    """
    sizes = {name: _norm(tensor) for name, tensor in expected.items() if tensor is not None}
    if not math.isfinite(sizes[OUTPUT]):  # the reference itself diverges, and a diverged trial is trained again
        return None
    if missing := sizes.keys() ^ {name for name, tensor in found.items() if tensor is not None}:
        return Disagreement(f"{min(missing)} exists in only one of the two", is_certain=True)
    sizes = {name: size for name, size in sizes.items() if math.isfinite(size)}
    floor = _NEGLIGIBLE_GRADIENT * max((size for name, size in sizes.items() if _GRADIENT in name), default=0)
    allowed = {
        name: rounding.gradient_bound * max(size, floor) if _GRADIENT in name else rounding.bound * size
        for name, size in sizes.items()
    }
    for name in (name for name in sizes if name.endswith(_MEAN)):
        # After a linear bottleneck, BatchNorm sees a mean of 0 but for rounding. The deviation gives the scale.
        if (variance := expected.get(name.removesuffix(_MEAN) + _VARIANCE)) is not None:
            allowed[name] = max(allowed[name], rounding.bound * _NEGLIGIBLE_MEAN * _norm(variance.sqrt()))
    errors = {name: _distance(found[name], expected[name]) for name in sizes}
    if not (
        suspects := [name for name in sizes if not errors[name] <= allowed[name] + noise.get(name, 0) * sizes[name]]
    ):
        return None
    again = nudged()
    allowances = {name: _NOISE_FACTOR * _distance(again[name], expected[name]) for name in sizes}
    noise |= {name: min(_MOST_NOISE_KEPT, allowances[name] / size) for name, size in sizes.items() if size}
    for name in suspects:
        if not math.isfinite(errors[name]):
            return Disagreement(f"{name} was NaN or infinite", is_certain=True)
        limit = allowed[name] + allowances[name]
        if errors[name] > limit:
            share = errors[name] / max(sizes[name], errors[name])
            is_certain = name == OUTPUT and errors[name] > _BEYOND_CHANCE * limit
            return Disagreement(f"{name} was off by {100 * share:.2g}%".replace("1e+02", "100"), is_certain)
    return None


def _norm(tensor: Tensor) -> float:
    """In the tensor's own precision, which is much faster, unless its squares leave that range."""
    if tensor.dtype == torch.float32 and 1e-12 < (norm := float(torch.linalg.vector_norm(tensor))) < math.inf:
        return norm
    return float(torch.linalg.vector_norm(tensor.double()))


def _distance(a: Tensor | None, b: Tensor | None) -> float:
    if a is None or b is None or a.shape != b.shape:
        return math.inf
    # A piece at a time, so that the differences of large weights stay in the cache.
    pieces = (torch.atleast_1d(each).chunk(1 + b.numel() // _PIECE_VALUES) for each in (a.to(b), b))
    return math.hypot(*(_norm(ours - theirs) for ours, theirs in zip(*pieces, strict=True)))
