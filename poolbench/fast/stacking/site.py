"""A site that pools for all trials of a cohort, together with the activation before it."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from poolbench.fast.effects import Untraceable
from poolbench.fast.kernels.formulas import Activation
from poolbench.fast.kernels.planning import is_window_reduction, kernel_weights, plan_kernel
from poolbench.fast.kernels.pooling import KernelPlan, pool
from poolbench.fast.kernels.rank_pools import RankPools
from poolbench.fast.stacking.layers import join, split
from poolbench.network.random_streams import OwnStream, RandomState
from poolbench.operators.rank_pool import RankPool
from poolbench.plugin import Geometry
from poolbench.plugin.architecture import in_full_precision


class _Group(NamedTuple):
    """Neighbours with kernels, which share their maps and their backward pass; or one operator with no plan."""

    operators: list[Any]
    widths: list[int]
    plan: KernelPlan | None

    def tables(self, x: Tensor) -> list[Tensor]:
        return list(map(kernel_weights, self.operators, split(x, self.widths)))


_Tables = Callable[[], list[Tensor]]


class StackedSite(nn.Module):
    """Applies each trial's operator to that trial's channels. Neighbouring `RankPool`s become one module."""

    def __init__(self, operators: Sequence[nn.Module], kernels: bool = True, batch_size: int = 0) -> None:
        """A batch smaller than `batch_size` takes kernels if a whole one would."""
        super().__init__()
        self._kernels, self._batch_size, self.operators = kernels, batch_size, nn.ModuleList()
        self._counts: list[int] = []
        """How many trials each of `operators` serves."""
        for geometry, run in itertools.groupby(operators, lambda each: type(each) is RankPool and each.geometry):
            neighbours: list[Any] = list(run)
            if isinstance(geometry, bool):
                self.operators.extend(neighbours)
                self._counts += [1] * len(neighbours)
            else:
                self.operators.append(RankPools(neighbours))
                self._counts.append(len(neighbours))
        self.is_empty = all(type(operator) is nn.Identity for operator in operators)
        self.refusals: list[str | None] = ["the site does not pool"] * len(operators)
        """For each trial: None once a kernel has pooled for it in training, or else why none has."""
        self._compiled = _as_written
        self._groups: dict[tuple[object, ...], list[_Group]] = {}

    @property
    def geometry(self) -> Geometry | None:
        """The windows, if every operator reduces the same ones and does nothing else."""
        geometries = {each.geometry if is_window_reduction(each) else None for each in self.operators}
        return geometries.pop() if len(geometries) == 1 else None

    def output(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """From H×W×C to H×W×C, for a site with a `geometry`."""
        assert self.geometry
        return *map(self.geometry.output, shape[:2]), shape[2]

    def read(self, size: tuple[int, ...]) -> tuple[int, ...] | None:
        """The height and width of the map that give exactly this many windows; None if the whole map is needed."""
        if not (windows := self.geometry) or windows.output_size or windows.ceil_mode or windows.padding:
            return None
        return tuple((count - 1) * windows.stride + windows.size for count in size)

    def one_kernel(self, like: Tensor, activation: Activation | None) -> tuple[KernelPlan, _Tables] | None:
        """If one plan pools such maps for all trials: that plan, and what gives its tables at each step."""
        group, *others = self._groups_for(like, activation)
        return (group.plan, partial(group.tables, like.detach())) if group.plan and not others else None

    def forward(self, x: Tensor, activation: Activation | None = None) -> Tensor:
        if self.is_empty:
            return _activated(x, activation)
        groups, pooled = self._groups_for(x, activation), []
        for group, part in zip(groups, split(x, [sum(group.widths) for group in groups]), strict=True):
            if group.plan:
                pooled.append(pool(part, group.plan, group.tables(part.detach())))
            else:
                with _drawing_nothing() if self._is_watched(group.operators[0], x) else nullcontext():
                    pooled.append(self._runner(group.operators[0], x)(group.operators[0], part, activation))
        return join(pooled)

    def compile_own_code(self, compiler: Callable[[Any], Any]) -> None:
        self._compiled = compiler(_as_written)

    def _runner(self, operator: nn.Module, x: Tensor) -> Callable[[nn.Module, Tensor, Activation | None], Tensor]:
        """A short last batch is not worth a compilation, and nor is evaluation. Random operators keep their streams."""
        is_usual = (
            torch.is_grad_enabled() and len(x) == self._batch_size and type(operator) not in (RankPools, OwnStream)
        )
        return self._compiled if is_usual else _as_written

    def _groups_for(self, x: Tensor, activation: Activation | None) -> list[_Group]:
        if torch.compiler.is_compiling():
            return self._group(x, activation, kernels=False)
        if (key := (x.shape, x.dtype, x.requires_grad, torch.is_grad_enabled(), activation)) not in self._groups:
            self._groups[key] = self._group(x, activation, self._kernels)
        return self._groups[key]

    def _is_watched(self, operator: nn.Module, x: Tensor) -> bool:
        """Users' code may draw a random number on rare inputs only, and so shift the numbers of the other trials."""
        is_known = type(operator) in (RankPools, OwnStream)
        return len(self.refusals) > 1 and not is_known and x.is_cpu and not torch.compiler.is_compiling()

    def _group(self, x: Tensor, activation: Activation | None, kernels: bool) -> list[_Group]:
        groups, first_trial = list[_Group](), 0
        for operator, count in zip(self.operators, self._counts, strict=True):
            width = count * x.shape[1] // sum(self._counts)
            found = plan_kernel(operator, x[:, :width], activation, self._batch_size) if kernels else None
            plan = found if isinstance(found, KernelPlan) else None
            if kernels and torch.is_grad_enabled() and self.refusals[first_trial] is not None:
                self.refusals[first_trial : first_trial + count] = [None if plan else str(found)] * count
            first_trial += count
            if plan and groups and (last := groups[-1]).plan and last.plan.axes == plan.axes:
                plan = KernelPlan(plan.axes, (*last.plan.formulas, *plan.formulas))
                groups[-1] = _Group([*last.operators, operator], [*last.widths, width], plan)
            else:
                groups.append(_Group([operator], [width], plan))
        return groups


@contextmanager
def _drawing_nothing() -> Iterator[None]:
    before = RandomState.now()
    yield
    if RandomState.now() != before:
        raise Untraceable("it draws from a random generator that the trials would share")


def _activated(x: Tensor, activation: Activation | None) -> Tensor:
    return x if activation is None else x.tanh() if activation == "tanh" else x.relu()


def _as_written(operator: nn.Module, x: Tensor, activation: Activation | None) -> Tensor:
    """Users' code gets a copy, so that it cannot damage a neighbour's channels."""
    if type(operator) is not RankPools:
        # Random numbers are laid down in memory order, so a random operator needs the layout that it has alone.
        x = x.clone(memory_format=torch.contiguous_format if isinstance(operator, OwnStream) else torch.channels_last)
    return in_full_precision(operator, _activated(x, activation)).contiguous(memory_format=torch.channels_last)
