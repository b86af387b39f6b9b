"""An operator under examination, and the small inputs that it is shown."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from poolbench.errors import InputError
from poolbench.network.random_streams import borrowed
from poolbench.plugin import Geometry, Operator

CHANNELS = 3
USUAL = [Geometry(2), Geometry(3), Geometry(4), Geometry(3, 2, 1), Geometry(output_size=2), Geometry(output_size=1)]


def spread_values(*shape: int, seed: int = 0) -> Tensor:
    """Distinct values in −1…1, far enough from each other and from 0 that no small step crosses a tie."""
    count = torch.Size(shape).numel()
    order = torch.randperm(count, generator=torch.Generator().manual_seed(seed))
    return ((order + 0.3183) * 2 / count - 1).view(shape)


def shown(values: Tensor) -> str:
    flat = values.detach().flatten()
    return " ".join(f"{value:.5g}" for value in flat[:8].tolist()) + " …" * (len(flat) > 8)


def close(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a, b, rtol=1e-4, atol=1e-5, equal_nan=True)


@dataclass
class Case:
    """The operator built for one geometry, in one mode."""

    module: nn.Module
    geometry: Geometry

    def __call__(self, x: Tensor, seed: int = 0) -> Tensor:
        """On a copy of `x`, with the same random numbers each time."""
        try:
            with borrowed(seed):
                y: Tensor = self.module(x.clone())
        except Exception as error:
            error.add_note(f"on a {'×'.join(map(str, x.shape))} {x.dtype} input {self}")
            raise
        return y

    def __str__(self) -> str:
        settings = ", ".join(f"{key}={value}" for key, value in vars(self.geometry).items() if value)
        return f"({settings}; {'training' if self.module.training else 'evaluation'})"


@dataclass
class OperatorUnderTest:
    operator: Operator

    def build(self, geometry: Geometry, seed: int = 0, nudged: bool = True) -> nn.Module:
        """Weights are moved off their starting values, at which many faults are hidden."""
        with borrowed(seed), torch.no_grad():
            module = self.operator.model_copy(deep=True).build(CHANNELS, geometry)
            for weight in module.parameters() if nudged else []:
                weight.add_(0.1 * torch.randn_like(weight))
        return module

    def cases(self, geometries: list[Geometry] = USUAL, side: int = 8) -> Iterator[Case]:
        """Evaluation and training, for each geometry that the operator does not refuse on a map of this side."""
        for geometry in geometries:
            for training in (False, True):
                try:
                    case = Case(self.build(geometry).train(training), geometry)
                    case(spread_values(2, CHANNELS, side, side))
                except InputError:
                    break
                yield case

    def first(self, training: bool = False) -> Case:
        return next(case for case in self.cases() if case.module.training == training)
