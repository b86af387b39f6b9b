"""torch's update rules, applied to rows of a table so that each member has its own state and learning rate."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.rmsprop import rmsprop
from torch.optim.sgd import sgd

from poolbench.engine.table import Table
from poolbench.recipe.sections import Training

Rows = list[list[Tensor]]
"""The weights, their gradients, the optimiser's moments and the count of steps, each as a list of one."""


_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False, "fused": True}
_SGD: dict[str, Any] = {"dampening": 0, "nesterov": False, "maximize": False, "foreach": False}
_RMSPROP: dict[str, Any] = {"alpha": 0.99, "eps": 1e-8, "momentum": 0, "centered": False, "foreach": False}


def _adam(rows: Rows, training: Training, rate: float, decay: float) -> None:
    weights, gradients, first, second, steps = rows
    options: dict[str, Any] = _ADAM | {"decoupled_weight_decay": training.optimizer == "adamw"}
    adam(weights, gradients, first, second, [], steps, lr=rate, weight_decay=decay, **options)


def _sgd(rows: Rows, training: Training, rate: float, decay: float) -> None:
    weights, gradients, velocity, _ = rows
    sgd(weights, gradients, list(velocity), lr=rate, weight_decay=decay, momentum=training.momentum, **_SGD)


def _rmsprop(rows: Rows, training: Training, rate: float, decay: float) -> None:
    weights, gradients, square, steps = rows
    rmsprop(weights, gradients, square, [], [], steps, lr=rate, weight_decay=decay, **_RMSPROP)


_RULES: dict[str, tuple[Callable[[Rows, Training, float, float], None], int]] = {
    "adam": (_adam, 2),
    "adamw": (_adam, 2),
    "sgd": (_sgd, 1),
    "rmsprop": (_rmsprop, 1),
}


class Optimizer:
    """Each member's moments live in its own dictionary, as views, and so outlast this cohort's make-up."""

    def __init__(
        self, name: str, table: Table, training: Training, decay: float, states: Sequence[dict[str, Tensor]]
    ) -> None:
        self._table, self._training, self._decay = table, training, decay
        self._rule, count = _RULES[training.optimizer]
        self._moments = [torch.zeros_like(table.values) for _ in range(count)]
        for number, moment in enumerate(self._moments):
            for row, width, state in zip(moment, table.widths, states, strict=True):
                key = f"{name}{number}"
                state[key] = row[:width].copy_(state[key]) if key in state else row[:width]
        self._calls: list[tuple[Rows, float]] = []

    def start_epoch(self, rates: Sequence[float], steps: int) -> None:
        """Neighbours with one learning rate are updated in one call."""
        matrices, start = [self._table.values, self._table.gradients, *self._moments], 0
        self._calls = []
        for rate, run in itertools.groupby(rates if self._table.values.numel() else []):
            stop = start + len(list(run))
            count = torch.tensor(steps, dtype=torch.float32, device=matrices[0].device)
            self._calls.append(([*([matrix[start:stop]] for matrix in matrices), [count]], rate))
            start = stop

    def step(self) -> None:
        for rows, rate in self._calls:
            self._rule(rows, self._training, rate, self._decay)
