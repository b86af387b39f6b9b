"""A window reduction and its derivatives as plain arithmetic, found by tracing it and checked against torch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from poolbench.fast.effects import Untraceable
from poolbench.fast.kernels import terms
from poolbench.fast.kernels.functions import FUNCTIONS
from poolbench.fast.kernels.tracing import Scope, Tracer
from poolbench.fast.kernels.values import ARITHMETIC, MEANINGS, UNFUSED, Instruction, Listing, Value

Activation = Literal["relu", "tanh"]
Reduction = Callable[..., Tensor]

_MAX_INSTRUCTIONS = 20_000


@dataclass(frozen=True, eq=False)
class Formula:
    """Its inputs are a window's values, then the rows of `weight_table`."""

    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]
    """The result, then its derivative by each input. Those by the weights are left out if no weight trains."""

    def write(self, inputs: Sequence[Value], count: int) -> list[Value]:
        """The first `count` outputs, as instructions of the inputs' kernel."""

        def apply(instruction: Instruction, *values: Value) -> Value:
            if instruction.name in FUNCTIONS:
                return FUNCTIONS[instruction.name](*values)
            return inputs[0].listing.add(
                instruction.name, *values, detail=UNFUSED if instruction.name in ARITHMETIC else instruction.detail
            )

        return self._run(inputs, count, apply)

    def evaluate(self, inputs: Sequence[Any]) -> list[Any]:
        with np.errstate(all="ignore"):
            return self._run(inputs, len(self.outputs), lambda s, *x: MEANINGS[s.name](*x) if x else s.detail)

    def _run(self, inputs: Sequence[Any], count: int, apply: Callable[..., Any]) -> list[Any]:
        needed = {self.outputs[number] for number in range(count)}
        for number in reversed(range(len(self.instructions))):
            needed.update(self.instructions[number].inputs if number in needed else ())
        found: dict[int, Any] = {}
        for number, instruction in ((number, self.instructions[number]) for number in sorted(needed)):
            found[number] = (
                inputs[instruction.detail]
                if instruction.name == "input"
                else apply(instruction, *map(found.get, instruction.inputs))
            )
        return [found[number] for number in self.outputs[:count]]


_shared = lru_cache(maxsize=256)(Formula)
"""Equal formulas are one object, and so share their kernels."""


def _is_per_channel(weight: Tensor, channels: int) -> bool:
    return weight.shape[:1] == (channels,) and weight.dim() != 2


def weight_table(weights: Mapping[str, Tensor], like: Tensor) -> Tensor:
    """A column for each of the channels of `like`, and a row for each weight that one channel has."""
    channels = like.shape[1]
    rows = [each.reshape(channels if _is_per_channel(each, channels) else 1, -1).T for each in weights.values()]
    return torch.cat([each.expand(-1, channels) for each in rows]).contiguous() if rows else like.new_empty(0, channels)


def find_formula(
    reduce: Reduction,
    weights: Mapping[str, Tensor],
    like: Tensor,
    activation: Activation | None,
    real_grad_mode: bool | None = None,
) -> Formula:
    """The formula of `reduce(activation(window), **weights)`, for windows like `like`, or else `Untraceable`.

    Call it with gradients enabled and autocast off. With `real_grad_mode`, the reduction is traced once more as it is
    really called, in that mode and at the shape of `like`, and must give the same formula.
    """
    source, (images, channels, height, width, values) = torch.Generator().manual_seed(0), like.shape

    def sample() -> tuple[Tensor, dict[str, Tensor]]:
        """Weights that differ show whether each channel gets its own."""
        varied = {}
        for name, weight in weights.items():
            varied[name] = (weight.detach().cpu() + torch.rand(weight.shape, generator=source) / 16).to(like.dtype)
            varied[name].requires_grad_(weight.requires_grad)
        return torch.randn(2, channels, 3, 2, values, generator=source, dtype=like.dtype).requires_grad_(), varied

    def run(window: Tensor, varied: Mapping[str, Tensor]) -> Tensor:
        return reduce(getattr(window, activation)() if activation else window.clone(), **varied)

    formula, (window, varied) = _trace(run, *sample()), sample()
    if not _agrees(formula, run(window, varied), window, varied):
        raise Untraceable("its traced formula differs from what torch computes")
    if real_grad_mode is not None:
        real = window.detach()[:1, :, :1, :1].expand(images, -1, height, width, -1).requires_grad_(like.requires_grad)
        with torch.set_grad_enabled(real_grad_mode):
            again = _trace(run, real, varied)
        if again is not formula and repr(again) != repr(formula):  # a NaN among the constants keeps them two objects
            raise Untraceable("what it computes depends on the batch, the map's size or the need for gradients")
    return formula


def _trace(run: Reduction, window: Tensor, weights: Mapping[str, Tensor]) -> Formula:
    listing = Listing(is_double=window.dtype == torch.float64)
    tracer = Tracer(listing, window.shape[:4], window.dtype)
    tracer.declare(window, Scope.WINDOW, varies=True)
    if weight_table(weights, window).shape[0] > 2 * window.shape[4] + 8:
        raise Untraceable("it has too many weights for one window")
    for weight in weights.values():
        scope = Scope.CHANNEL if _is_per_channel(weight, window.shape[1]) else Scope.NOTHING
        tracer.declare(weight, scope, varies=weight.requires_grad)
    with tracer:
        result = run(window, weights)
    if result.shape != window.shape[:4] or result.dtype != window.dtype:
        raise Untraceable("it does not give one value of the window's type for each window")
    if len(listing.instructions) > _MAX_INSTRUCTIONS:
        raise Untraceable("its formula is too long")
    term = tracer.traced(result).terms.item()
    trains = any(weight.requires_grad for weight in weights.values())
    outputs = term.value, *terms.gradients(term, tracer.inputs if trains else tracer.inputs[: window.shape[4]])
    return _shared(tuple(listing.instructions), tuple(each.number for each in outputs))


def _agrees(formula: Formula, result: Tensor, window: Tensor, weights: Mapping[str, Tensor]) -> bool:
    table = weight_table(weights, window)
    inputs = [*window.unbind(-1), *table[..., None, None]]
    outputs = formula.evaluate([each.detach().numpy() for each in inputs])
    value, *grads = (torch.as_tensor(each).to(result).expand_as(result) for each in outputs)
    leaves = [window, *(each for each in weights.values() if each.requires_grad)]
    linear = torch.stack([(grad * each).sum() for grad, each in zip(grads, inputs, strict=False)])
    found = torch.autograd.grad(linear.sum(), leaves)
    expected = torch.autograd.grad(result.sum(), leaves, materialize_grads=True)
    return all(
        torch.allclose(ours, theirs, 1e-3, _noise(theirs), equal_nan=True)
        for ours, theirs in zip([value, *found], [result, *expected], strict=True)
    )


def _noise(values: Tensor) -> float:
    return 1e-5 + 1e-4 * float(values.detach().nan_to_num(0, 0, 0).abs().max())
