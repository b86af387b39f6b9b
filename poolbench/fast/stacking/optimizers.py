"""torch's update rules, applied to rows of a buffer so that each trial has its own state and learning rate.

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
from poolbench.training.trial_state import TrialState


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
    sgd(
        [rows.weights],
        [rows.gradients],
        list(rows.moments) if training.momentum else [None],
        weight_decay=decay,
        **options,
    )


def _rmsprop(rows: Rows, training: Training, decay: float) -> None:
    """Spelled out, because torch's reads the rate on the host."""
    gradients = rows.gradients.add(rows.weights, alpha=decay)
    square = rows.moments[0].mul_(0.99).addcmul_(gradients, gradients, value=0.01)
    rows.weights.addcdiv_(gradients.mul_(rows.rate), square.sqrt().add_(1e-8), value=-1)


_RULES: dict[str, tuple[Callable[[Rows, Training, float], None], int]] = {
    "adam": (_adam, 2),
    "adamw": (_adam, 2),
    "sgd": (_sgd, 1),
    "rmsprop": (_rmsprop, 1),
}


class BufferOptimizer:
    """Each trial's moments stay in its `optimizer_state`, under `name`, as views of this optimiser's matrices."""

    def __init__(self, name: str, buffer: ParameterBuffer, trials: Sequence[TrialState], weight_decay: float) -> None:
        self._training, self._decay = trials[0].training, weight_decay
        self._rule, count = _RULES[self._training.optimizer]
        values = buffer.values
        moments = [torch.zeros_like(values) for _ in range(count)]
        for key, moment in zip(("first", "second"), moments, strict=False):
            for row, width, trial in zip(moment, buffer.widths, trials, strict=True):
                state = trial.optimizer_state[name]
                state[key] = row[:width].copy_(state[key]) if key in state else row[:width]
        # Neighbours that always have equal rates are updated in one call. On a plateau each cuts its rate by itself.
        rates = [trial if self._training.schedule == "plateau" else trial.training.learning_rate for trial in trials]
        self._runs: dict[int, Rows] = {}
        start = 0
        for _, run in itertools.groupby(rates if values.numel() else []):
            own = slice(start, start + len(list(run)))
            steps = values.new_zeros((), dtype=torch.float32)
            rate = steps.to(torch.float64 if values.is_cpu else torch.float32, copy=True)  # as the fused rules want it
            self._runs[start] = Rows(values[own], buffer.gradients[own], [each[own] for each in moments], steps, rate)
            start = own.stop

    def set_steps(self, taken: int) -> None:
        for rows in self._runs.values():
            rows.steps.fill_(taken)

    def set_rates(self, rates: Sequence[float]) -> None:
        for trial, rows in self._runs.items():
            rows.rate.fill_(min(rates[trial], torch.finfo(rows.rate.dtype).max))

    def step(self) -> None:
        for rows in self._runs.values():
            self._rule(rows, self._training, self._decay)
