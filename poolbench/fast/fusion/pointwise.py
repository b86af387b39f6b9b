"""BatchNorm's scaling and an activation, as one stage."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import torch
from torch import Tensor

from poolbench.fast.kernels import terms
from poolbench.fast.kernels.formulas import Formula
from poolbench.fast.kernels.launching import launch
from poolbench.fast.kernels.maps import Index, Map
from poolbench.fast.kernels.stage import Backward, Forward, Shape, Stage, Tensors
from poolbench.fast.kernels.terms import ELEMENTWISE, Term, choose
from poolbench.fast.kernels.values import Listing

ACTIVATIONS: dict[str, Callable[[Term], Term]] = {
    **{name: ELEMENTWISE[name] for name in ("relu", "tanh", "silu")},
    "relu6": lambda x: choose(x.value >= 6, 6, terms.relu(x)),
    "hardswish": lambda x: choose(x.value >= 3, x, x * terms.relu(x + 3) * (1 / 6)),
}
_LONGEST_LINE = 64
"""Sums run along a line one value at a time, so a long one would lose digits."""


def lines(shape: Shape) -> tuple[int, int]:
    """A map's positions as so many lines of one length."""
    height, width, _ = shape
    rows = max(
        count
        for count in range(1, height + 1)
        if height % count == 0 and (count == 1 or count * width <= _LONGEST_LINE)
    )
    return height // rows, rows * width


def by_line(x: Tensor) -> Tensor:
    return x.view(len(x), *lines(x.shape[1:]), -1)


@dataclass(frozen=True)
class Pointwise(Stage):
    """`activation((x − mean)·scale + shift)`. If it normalises, its weight is those three rows, as 3×C."""

    normalises: bool
    activation: str | None = None

    @property
    def reads(self) -> Literal["input", "output"]:
        return "output" if (self.normalises, self.activation) == (False, "relu") else "input"

    def sums(self) -> list[Shape]:
        return [(lines(self.shape)[0], 3, self.shape[2])] if self.normalises else []

    @contextmanager
    def forward(self, weights: Tensors, chunk: int, like: Tensor) -> Iterator[Forward]:
        def apply(x: Tensor, y: Tensor, kept: Tensors) -> None:
            tables = [each.expand(len(x), -1, -1) for each in weights]
            launch(_forward, lines(self.shape), (by_line(x), by_line(y), *tables), self._formula(like))

        yield apply

    @contextmanager
    def backward(
        self, weights: Tensors, gradients: Tensors, chunk: int, like: Tensor, needs_dx: bool
    ) -> Iterator[Backward]:
        unused = like.new_empty(chunk, *self.shape)

        def apply(x: Tensor, dy: Tensor, dx: Tensor | None, kept: Tensors, sums: Tensors) -> None:
            maps = map(by_line, (x, dy, unused[: len(x)] if dx is None else dx))
            tables = [each.expand(len(x), -1, -1) for each in weights]
            launch(_backward, lines(self.shape), (*maps, *tables, *sums), self._formula(like))

        yield apply

    def _formula(self, like: Tensor) -> Formula:
        return _formula(self.normalises, self.activation, like.dtype == torch.float64)


@cache
def _formula(normalises: bool, activation: str | None, is_double: bool) -> Formula:
    listing = Listing(is_double)
    inputs = [Term(listing.add("input", detail=number), varies=True) for number in range(4 if normalises else 1)]
    y = (inputs[0] - inputs[1]) * inputs[2] + inputs[3] if normalises else inputs[0]
    y = ACTIVATIONS[activation](y) if activation else y
    outputs = y.value, *terms.gradients(y, inputs)
    return Formula(tuple(listing.instructions), tuple(each.number for each in outputs))


def _forward(row: Index, column: Index, x: Map, y: Map, *rest: Any) -> None:
    *tables, formula = rest
    y[row, column] = formula.write([x[row, column], *(table[n,] for table in tables for n in range(3))], 1)[0]


def _backward(row: Index, column: Index, x: Map, dy: Map, dx: Map, *rest: Any) -> None:
    *maps, formula = rest
    inputs = [x[row, column], *(table[n,] for table in maps[:1] for n in range(3))]
    _, by_value, *by_weights = formula.write(inputs, 1 + len(inputs))
    dx[row, column] = dy[row, column] * by_value
    for number, derivative in enumerate(by_weights):
        maps[1].add_up((row, number), dy[row, column] * derivative)
