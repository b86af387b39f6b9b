"""A window reduction and its derivatives as plain arithmetic, found by tracing it and checked against torch."""

import pickle
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from poolbench.fast.kernels import terms
from poolbench.fast.kernels.functions import FUNCTIONS
from poolbench.fast.kernels.tracing import Scope, Tracer
from poolbench.fast.kernels.values import MEANINGS, Instruction, Listing, Value

Activation = Literal["relu", "tanh"]
Reduction = Callable[..., Tensor]

_MAX_INSTRUCTIONS = 20_000
_REPEATS = 16


@dataclass(frozen=True, eq=False)
class Formula:
    """Its inputs are a window's values, then the rows of `weight_table`."""

    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]
    """The result, then its derivative by each input, but for weights if none of them trains."""

    def write(self, inputs: Sequence[Value], count: int) -> list[Value]:
        """The first `count` outputs, as instructions of the inputs' kernel."""

        def apply(step: Instruction, *values: Value) -> Value:
            if step.name in FUNCTIONS:
                return FUNCTIONS[step.name](*values)
            return inputs[0].listing.add(step.name, *values, detail=step.detail)

        return self._run(inputs, count, apply)

    def evaluate(self, inputs: Sequence[Any]) -> list[Any]:
        with np.errstate(all="ignore"):
            return self._run(inputs, len(self.outputs), lambda s, *x: MEANINGS[s.name](*x) if x else s.detail)

    def _run(self, inputs: Sequence[Any], count: int, apply: Callable[..., Any]) -> list[Any]:
        needed = {self.outputs[number] for number in range(count)}
        for number in reversed(range(len(self.instructions))):
            needed.update(self.instructions[number].inputs if number in needed else ())
        found: dict[int, Any] = {}
        for number, step in ((number, self.instructions[number]) for number in sorted(needed)):
            found[number] = inputs[step.detail] if step.name == "input" else apply(step, *map(found.get, step.inputs))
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
    reduce: Reduction, weights: Mapping[str, Tensor], like: Tensor, activation: Activation | None, foreign: bool = True
) -> Formula | None:
    """Of `reduce(activation(window), **weights)`, for windows with the shape, type and need of a gradient of `like`.

    None if the reduction is random, keeps state, or uses anything that has no rule: then torch runs it as it is.
    Only `foreign` code is searched for state. Call it with gradients enabled and autocast off.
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

    try:
        with _without_chance():
            formula, (window, varied) = _trace(run, *sample()), sample()
            result, repeats = run(window, varied), range(_REPEATS * foreign)
            if not all(torch.allclose(run(window, varied), result, 0, 0, equal_nan=True) for _ in repeats):
                return None
            with torch.set_grad_enabled(like.requires_grad):  # the real call must not take another branch
                real = run(window[:1, :, :1, :1].expand(images, -1, height, width, -1), varied)
        same = torch.allclose(real[-1, :, -1, -1], result[0, :, 0, 0], 1e-4, _noise(result), equal_nan=True)
        return formula if same and _agrees(formula, result, window, varied) else None
    except Exception:  # whatever a plugin's code makes of the trace, its real call decides
        return None


@contextmanager
def _without_chance() -> Iterator[None]:
    """Raises if the block draws a random number, and puts the generators back."""
    before = random_state()
    try:
        yield
    finally:
        if random_state() != before:
            torch.set_rng_state(torch.frombuffer(bytearray(before[0]), dtype=torch.uint8))
            random.setstate(before[1])
            np.random.set_state(pickle.loads(before[2]))
            raise NotImplementedError("it is random")


def random_state() -> tuple[bytes, tuple[Any, ...], bytes]:
    """Changes whenever torch, Python or NumPy draws a number on the CPU."""
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), pickle.dumps(np.random.get_state())


def _trace(run: Reduction, window: Tensor, weights: Mapping[str, Tensor]) -> Formula:
    listing = Listing(is_double=window.dtype == torch.float64)
    tracer = Tracer(listing, window.shape[:4])
    tracer.declare(window, Scope.WINDOW)
    if weight_table(weights, window).shape[0] > 2 * window.shape[4] + 8:
        raise NotImplementedError("too many weights")
    for weight in weights.values():
        tracer.declare(weight, Scope.CHANNEL if _is_per_channel(weight, window.shape[1]) else Scope.NOTHING)
    with tracer:
        result = run(window, weights)
    if (
        result.shape != window.shape[:4]
        or result.dtype != window.dtype
        or len(listing.instructions) > _MAX_INSTRUCTIONS
    ):
        raise NotImplementedError
    term = tracer.shadow(result).terms.item()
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
