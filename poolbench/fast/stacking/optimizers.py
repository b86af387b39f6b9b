"""torch's update rules, applied to rows of a table so that each member has its own state and learning rate.

Rates and step counts are tensors on the weights' device, so that a captured step reads their present values.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam
from torch.optim.sgd import sgd

from poolbench.fast.stacking.parameter_buffer import ParameterBuffer
from poolbench.recipe.sections import Training


class Rows(NamedTuple):
    """Neighbours that share a learning rate."""

    weights: Tensor
    gradients: Tensor
    moments: list[Tensor]
    steps: Tensor
    rate: Tensor


_ADAM: dict[str, Any] = {"beta1": 0.9, "beta2": 0.999, "eps": 1e-8, "amsgrad": False, "maximize": False, "fused": True}
_SGD: dict[str, Any] = {"dampening": 0, "maximize": False, "fused": True}


def _adam(rows: Rows, training: Training, decay: float) -> None:
    first, second = rows.moments
    options: dict[str, Any] = _ADAM | {"decoupled_weight_decay": training.optimizer == "adamw"}
    adam(
        [rows.weights],
        [rows.gradients],
        [first],
        [second],
        [],
        [rows.steps],
        lr=rows.rate,
        weight_decay=decay,
        **options,
    )


def _sgd(rows: Rows, training: Training, decay: float) -> None:
    options: dict[str, Any] = _SGD | {"lr": rows.rate, "momentum": training.momentum, "nesterov": training.nesterov}
    sgd([rows.weights], [rows.gradients], list(rows.moments), weight_decay=decay, **options)


def _rmsprop(rows: Rows, training: Training, decay: float) -> None:
    """Spelled out, because torch's reads the rate on the host."""
    gradients = rows.gradients.add_(rows.weights, alpha=decay)
    square = rows.moments[0].mul_(0.99).addcmul_(gradients, gradients, value=0.01)
    rows.weights.addcdiv_(gradients.mul_(rows.rate), square.sqrt().add_(1e-8), value=-1)


_RULES: dict[str, tuple[Callable[[Rows, Training, float], None], int]] = {
    "adam": (_adam, 2),
    "adamw": (_adam, 2),
    "sgd": (_sgd, 1),
    "rmsprop": (_rmsprop, 1),
}


class Optimizer:
    """Each member's moments live in its own dictionary, as views, and so outlast this cohort's make-up.

    `kinds` has a value for each member. Those with equal values must always have equal rates.
    """

    def __init__(
        self,
        name: str,
        table: ParameterBuffer,
        training: Training,
        decay: float,
        states: Sequence[dict[str, Tensor]],
        kinds: Sequence[object],
    ) -> None:
        self._training, self._decay = training, decay
        self._rule, count = _RULES[training.optimizer]
        values = table.values
        moments = [torch.zeros_like(values) for _ in range(count)]
        for number, moment in enumerate(moments):
            for row, width, state in zip(moment, table.widths, states, strict=True):
                key = f"{name}{number}"
                state[key] = row[:width].copy_(state[key]) if key in state else row[:width]
        self._runs: dict[int, Rows] = {}
        start = 0
        for _, run in itertools.groupby(kinds if values.numel() else []):
            own = slice(start, start + len(list(run)))
            steps = values.new_zeros((), dtype=torch.float32)
            rate = steps.to(torch.float64 if values.is_cpu else torch.float32, copy=True)  # as the fused rules want it
            self._runs[start] = Rows(values[own], table.gradients[own], [each[own] for each in moments], steps, rate)
            start = own.stop
        self.state = [values, *moments, *(rows.steps for rows in self._runs.values())]
        """All that a step changes."""

    def set_steps(self, taken: int) -> None:
        for rows in self._runs.values():
            rows.steps.fill_(taken)

    def set_rates(self, rates: Sequence[float]) -> None:
        for member, rows in self._runs.items():
            rows.rate.fill_(min(rates[member], torch.finfo(rows.rate.dtype).max))

    def step(self) -> None:
        for rows in self._runs.values():
            self._rule(rows, self._training, self._decay)
