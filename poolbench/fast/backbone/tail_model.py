"""One trial, trained on its frozen backbone's features."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from poolbench.fast.backbone.features import Features
from poolbench.fast.backbone.front import front_for
from poolbench.fast.backbone.program import Program
from poolbench.fast.kernel_model import kernel_use
from poolbench.fast.kernels.planning import is_window_reduction
from poolbench.fast.kernels.shortcut import add_kernels
from poolbench.fast.paths import BACKBONE, KERNELS, FastModel
from poolbench.network.random_streams import OwnStream
from poolbench.network.rerouting import RoutedSite
from poolbench.plugin import Site
from poolbench.training.plain_model import PlainModel
from poolbench.training.trial_state import TrialState

_MOST_POOLED_VALUES = 2**26
"""In the tables that a process keeps for later cohorts."""
_tables: dict[tuple[object, ...], "_PooledTable"] = {}


class _PooledTable:
    """What an operator without weights makes of each image: the same in every epoch, and for every seed."""

    def __init__(self, images: int, values: int) -> None:
        self.values = images * values
        self._pooled: Tensor | None = None
        self._is_pooled = torch.zeros(images, dtype=torch.bool)

    def get(self, numbers: Tensor, pool: Callable[[], Tensor]) -> Tensor:
        if self._pooled is not None and self._is_pooled[numbers].all():
            return self._pooled[numbers]
        pooled = pool()
        if self._pooled is None:
            self._pooled = pooled.new_empty(len(self._is_pooled), *pooled.shape[1:])
        self._pooled[numbers], self._is_pooled[numbers] = pooled, True
        return pooled


class TailModel(PlainModel, FastModel):
    """`images` is the number in the dataset."""

    def __init__(self, trial: TrialState, features: Features, kernels: bool, images: int) -> None:
        super().__init__(trial)
        network, swap = trial.network, trial.network.swaps[0]
        self.front, self._features, self._kernels = front_for(trial), features, kernels
        self._model, tails = network.model, self.front.cut.tails
        # Clearing gradients need not visit the frozen layers.
        self.module = nn.ParameterList(weight for weight in network.model.parameters() if weight.requires_grad)
        self._tails = {training: tail.bind(network.model) for training, tail in tails.items()}

        site, reader = network.sites()[swap.site], _sole_reader(network.model, tails[True], tails[False])
        is_first = reader is not None and site in reader.modules() and _is_built_in(trial, swap.site)
        self._reads_only = is_first and is_window_reduction(site.operator)
        is_known = bool(network.prototype and network.prototype.is_library_code)
        self.may_draw = self.front.cut.draws or not (
            is_known and all(_is_built_in(trial, s.site) for s in network.swaps)
        )
        self._table = None
        if reader and is_first and features.key and not list(site.parameters()):
            key = features.key, repr(network.operators[swap.site]), swap, *network.shapes()
            self._table, self._reader = _table_for(key, images, math.prod(swap.after)), reader
            self._after_site = {training: _without_first(tail).bind(network.model) for training, tail in tails.items()}
        for each in network.sites().values() if kernels else ():
            if not (self._table and each is site):
                add_kernels(each, checks_itself=True)  # the audit's batches may be too small to get a kernel

    def logits(self, images: Tensor) -> Tensor:
        training, count = self._model.training, len(images)
        if self._table and (numbers := self._features.numbers(images)) is not None:
            pooled = self._table.get(numbers, lambda: self._reader(*self._inputs(images)))
            return self._after_site[training]([pooled], count)[0][None]
        return self._tails[training](self._inputs(images), count)[0][None]

    def paths(self, number: int) -> dict[str, str | None]:
        kernels = kernel_use(self.trials[0].network)
        kernels = "its operator pools each image only once" if kernels and self._table else kernels
        return {BACKBONE: None} | ({KERNELS: kernels} if self._kernels else {})

    def _inputs(self, batch: Tensor) -> list[Tensor]:
        """Code that might change its input, or draw numbers in memory order, gets a copy in torch's usual layout."""
        features = self.front.unpack(self._features.rows(batch, self.front))
        return features if self._reads_only else [x.clone(memory_format=torch.contiguous_format) for x in features]


def _table_for(key: tuple[object, ...], images: int, values: int) -> _PooledTable | None:
    """None if it would be too large. The tables that were used longest ago make room."""
    if images * values > _MOST_POOLED_VALUES // 4:
        return None
    table = _tables[key] = _tables.pop(key) if key in _tables else _PooledTable(images, values)
    while sum(each.values for each in _tables.values()) > _MOST_POOLED_VALUES:
        del _tables[next(iter(_tables))]
    return table


def _sole_reader(model: nn.Module, *tails: Program) -> nn.Module | None:
    """The site that the tails begin with, if it alone reads the features and returns the images on its first axis."""
    for tail in tails:
        first, *rest = tail.instructions
        if first.inputs != list(tail.inputs) or any(slot in each.inputs for each in rest for slot in tail.inputs):
            return None
    module = model.get_submodule(first.target) if isinstance(first.target, str) else None
    is_routed = isinstance(module, RoutedSite) and module.route.output.startswith("N")
    return module if is_routed or type(module) is Site else None


def _without_first(tail: Program) -> Program:
    return replace(tail, instructions=tail.instructions[1:], inputs=tail.instructions[0].outputs)


def _is_built_in(trial: TrialState, site: str) -> bool:
    """poolbench's own operators pool each image by itself, and alike in both modes unless they are random."""
    operator = trial.network.operators[site]
    is_own = type(operator).__module__.startswith("poolbench.operators.") and not operator.user_code()
    return is_own and not isinstance(trial.network.sites()[site].operator, OwnStream)
