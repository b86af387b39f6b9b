"""Runs the frozen front of a network, for all trials that share it."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from poolbench.fast.agreement import Rounding
from poolbench.fast.backbone.convolutions import FrozenConvolutions
from poolbench.fast.backbone.cutting import Cut, cut_network
from poolbench.fast.effects import Untraceable
from poolbench.fast.kernels.launching import KernelError
from poolbench.network.prototype import Prototype
from poolbench.network.random_streams import generator
from poolbench.training.trial_state import TrialState, training_dtype

_VALUES_AT_ONCE = {"cpu": 2_500_000, "cuda": 20_000_000}
"""In the images of one pass: on a CPU, 16 colour images of 224×224."""
_ROUNDING_ERRORS = 10

_fronts = WeakKeyDictionary[Prototype, dict[str, "Front"]]()


def front_for(trial: TrialState) -> "Front":
    """Trials whose sites give the same shapes have one cut, so a process works it out once."""
    network = trial.network
    assert network.prototype
    alike = repr((network.swaps, network.shapes(), trial.training.precision, trial.device))
    fronts = _fronts.setdefault(network.prototype, {})
    if alike not in fronts:
        fronts[alike] = Front(TrialState(trial.spec, trial.training, trial.seed, trial.device))
    return fronts[alike]


class _Way(NamedTuple):
    layout: torch.memory_format = torch.contiguous_format
    mode: AbstractContextManager[object] = nullcontext()


class Front:
    """Takes images to rows: each image's features, one after the other. Raises `Untraceable` if it cannot."""

    def __init__(self, spare: TrialState) -> None:
        self._device, self._is_mixed = spare.device, spare.training.precision == "mixed"
        images = torch.rand(3, *spare.spec.shape, generator=generator("front"))
        self._images = images.to(spare.device, training_dtype(spare.training))
        self.cut: Cut = cut_network(spare.network, self._images)
        self.admitted: set[object] = set()
        """What audits in this process have shown to agree with the whole network."""
        spare.network.model.eval()
        self._run, self._frozen = self.cut.front.bind(spare.network.model), spare.network.frozen()
        self._dtypes: list[torch.dtype] = []
        self._bound = Rounding.of(spare.training, spare.device).bound
        self._expected = self._rows(self._images[:1], _Way())[0]
        if not self._error(_Way()) <= _ROUNDING_ERRORS * self._bound:
            raise Untraceable("its frozen part gives an image other features in another batch")

    def __call__(self, images: Tensor) -> Tensor:
        """N×`cut.values`, of the images' type."""
        count = max(_VALUES_AT_ONCE[self._device.type] // images[0].numel(), 1)
        return torch.cat([self._rows(part, self._fastest_way) for part in images.split(count)])

    def unpack(self, rows: Tensor) -> list[Tensor]:
        """The features as the tail takes them. A map is a view in channels_last."""
        features, start = [], 0
        for (shape, batch_axis), dtype in zip(self.cut.features, self._dtypes, strict=True):
            own = rows[:, start : (start := start + torch.Size(shape).numel())].to(dtype)
            own = own.unflatten(1, (*shape[1:], shape[0])).movedim(-1, 1) if _is_map(shape) else own.unflatten(1, shape)
            features.append(own.movedim(0, batch_axis))
        return features

    @cached_property
    def _fastest_way(self) -> _Way:
        """Of those that leave the audit most of its allowance for rounding."""
        for way in (_Way(torch.channels_last, FrozenConvolutions(self._frozen)), _Way(torch.channels_last)):
            with suppress(RuntimeError, KernelError):  # a model's `.view` may not take this layout
                if self._error(way) <= self._bound / 4:
                    return way
        return _Way()

    def _error(self, way: _Way) -> float:
        """Relative, in the features of one image that is now in a batch with another."""
        error = (self._rows(self._images[:2], way)[0] - self._expected).norm()
        return float(error / self._expected.norm()) if error else 0

    @torch.no_grad()
    def _rows(self, images: Tensor, way: _Way) -> Tensor:
        with torch.autocast("cuda" if images.is_cuda else "cpu", torch.bfloat16, self._is_mixed), way.mode:
            features = self._run([images.clone(memory_format=way.layout)], len(images))
        self._dtypes = [feature.dtype for feature in features]
        parts = []
        for feature, (shape, batch_axis) in zip(features, self.cut.features, strict=True):
            feature = feature.movedim(batch_axis, 0)
            parts.append((feature.movedim(1, -1) if _is_map(shape) else feature).reshape(len(images), -1))
        return torch.cat(parts, 1).to(images.dtype)


def _is_map(shape: Sequence[int]) -> bool:
    return len(shape) == 3
