"""An operator under examination, and the small inputs that it is shown."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor, nn

from poolbench.errors import InputError
from poolbench.network.random_streams import borrowed
from poolbench.plugin import Geometry, Operator

CHANNELS = 3
_MANY_CHANNELS = (32, 48)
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
    refusal: str = ""
    """Why it refused the first geometry that it did."""

    @cached_property
    def channels(self) -> int:
        """Three, unless it needs more, as attention does for its heads."""
        return next((count for count in (CHANNELS, *_MANY_CHANNELS) if self._runs_with(count)), CHANNELS)

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Of the usual input."""
        return 2, self.channels, 8, 8

    def build(
        self, geometry: Geometry, seed: int = 0, nudged: bool = True, sides: tuple[int, int] = (8, 8)
    ) -> nn.Module:
        """For a map with these sides. Weights are moved off their starting values, at which many faults are hidden."""
        with borrowed(seed), torch.no_grad():
            module = self.operator.model_copy(deep=True).build(self.channels, geometry.on(*sides))
            for weight in module.parameters() if nudged else []:
                weight.add_(0.1 * torch.randn_like(weight))
        return module

    def cases(self, geometries: list[Geometry] = USUAL, side: int = 8, width: int | None = None) -> Iterator[Case]:
        """Evaluation and training, for each geometry that the operator does not refuse on a map of this size.

        An error at one geometry is raised only after the last, so that it hides no fault at another.
        """
        sides, errors = (side, width or side), []
        for geometry in geometries:
            for training in (False, True):
                try:
                    case = Case(self.build(geometry, sides=sides).train(training), geometry)
                    case(spread_values(2, self.channels, *sides))
                except InputError as error:
                    self.refusal = self.refusal or str(error)
                    break
                except Exception as error:
                    errors.append(error)
                    continue
                yield case
        if errors:
            raise errors[0]

    def _runs_with(self, channels: int) -> bool:
        for geometry in USUAL:
            with suppress(Exception), borrowed(0):
                module = self.operator.model_copy(deep=True).build(channels, geometry.on(8, 8))
                module.eval()(spread_values(2, channels, 8, 8))
                return True
        return False

    def first(self, training: bool = False) -> Case:
        return next(case for case in self.cases() if case.module.training == training)
