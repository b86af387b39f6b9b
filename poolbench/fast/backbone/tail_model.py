"""One trial, trained on its frozen backbone's features."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from poolbench.fast.backbone.features import Features
from poolbench.fast.backbone.front import front_for
from poolbench.fast.backbone.program import Program
from poolbench.fast.kernel_model import kernel_use
from poolbench.fast.kernels.planning import is_users_code, is_window_reduction
from poolbench.fast.kernels.shortcut import add_kernels
from poolbench.fast.paths import BACKBONE, KERNELS, FastModel
from poolbench.network.random_streams import OwnStream
from poolbench.network.rerouting import RoutedSite
from poolbench.plugin import Site
from poolbench.training.plain_model import PlainModel
from poolbench.training.trial_state import TrialState

_MOST_POOLED_VALUES = 2**25
"""That a trial keeps in memory."""


class TailModel(PlainModel, FastModel):
    """`images` is the number in the dataset."""

    def __init__(self, trial: TrialState, features: Features, kernels: bool, images: int) -> None:
        super().__init__(trial)
        network = trial.network
        self._features, self._front, self._kernels, self._images = features, front_for(trial), kernels, images
        self._model, tails = network.model, self._front.cut.tails
        # Clearing gradients need not visit the frozen layers.
        self.module = nn.ParameterList(weight for weight in network.model.parameters() if weight.requires_grad)
        for site in network.sites().values() if kernels else ():
            add_kernels(site, checks_itself=True)  # the audit's batches may be too small to get a kernel
        self._tails = {training: tail.bind(network.model) for training, tail in tails.items()}

        self._first_site = _sole_reader(network.model, tails[True], tails[False])
        self._after_site = {training: _without_first(tail).bind(network.model) for training, tail in tails.items()}
        swap = network.swaps[0]
        site, fits = network.sites()[swap.site], images * math.prod(swap.after) <= _MOST_POOLED_VALUES
        is_built_in = bool(self._first_site) and _is_built_in(trial, swap.site)
        self._reads_only = is_built_in and is_window_reduction(site.operator) and not is_users_code(site.operator)
        self._pools_once = is_built_in and fits and not any(True for _ in site.parameters())
        self._pooled: Tensor | None = None
        self._is_pooled = torch.zeros(images, dtype=torch.bool)

    def logits(self, images: Tensor) -> Tensor:
        training, count = self._model.training, len(images)
        if self._pools_once and (numbers := self._features.numbers(images)) is not None:
            return self._after_site[training]([self._pooled_once(images, numbers)], count)[0][None]
        return self._tails[training](self._inputs(images), count)[0][None]

    def paths(self, number: int) -> dict[str, str | None]:
        return {BACKBONE: None} | ({KERNELS: kernel_use(self.trials[0].network)} if self._kernels else {})

    def _inputs(self, batch: Tensor) -> list[Tensor]:
        """Code that might change its input, or draw numbers in memory order, gets a copy in torch's usual layout."""
        features = self._front.unpack(self._features.rows(batch, self._front))
        return features if self._reads_only else [x.clone(memory_format=torch.contiguous_format) for x in features]

    def _pooled_once(self, batch: Tensor, numbers: Tensor) -> Tensor:
        """An operator without weights gives an image the same values in every epoch."""
        if self._pooled is not None and self._is_pooled[numbers].all():
            return self._pooled[numbers]
        assert self._first_site
        pooled: Tensor = self._first_site(*self._inputs(batch))
        if self._pooled is None:
            self._pooled = pooled.new_empty(self._images, *pooled.shape[1:])
        self._pooled[numbers], self._is_pooled[numbers] = pooled, True
        return pooled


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
