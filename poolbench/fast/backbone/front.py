"""Runs the frozen front of a network, for all trials that share it."""

from collections.abc import Sequence
from contextlib import suppress
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from poolbench.fast.agreement import Rounding
from poolbench.fast.backbone.cutting import Cut, cut_network
from poolbench.fast.effects import Untraceable
from poolbench.network.prototype import Prototype
from poolbench.network.random_streams import generator
from poolbench.training.trial_state import TrialState, training_dtype

_VALUES_AT_ONCE = {"cpu": 2**20, "cuda": 2**24}
"""In the images of one pass. On a CPU, the maps of a few images stay in the cache."""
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


class Front:
    """Takes images to rows: each image's features, one after the other. Raises `Untraceable` if it cannot."""

    def __init__(self, spare: TrialState) -> None:
        self._device, self._is_mixed = spare.device, spare.training.precision == "mixed"
        images = torch.rand(3, *spare.spec.shape, generator=generator("front"))
        images = images.to(spare.device, training_dtype(spare.training))
        self.cut: Cut = cut_network(spare.network, images)
        spare.network.model.eval()
        self._run = self.cut.front.bind(spare.network.model)
        self._layout = torch.contiguous_format
        self._dtypes: list[torch.dtype] = []
        bound = _ROUNDING_ERRORS * Rounding.of(spare.training, spare.device).bound
        expected = self._rows(images[:2])[0]

        def agrees() -> bool:
            return bool((self._rows(images[::2])[0] - expected).norm() <= bound * expected.norm())

        self._layout = torch.channels_last  # convolutions are faster so, but a model's `.view` may not take it
        with suppress(RuntimeError):
            if agrees():
                return
        self._layout = torch.contiguous_format
        if not agrees():
            raise Untraceable("its frozen part gives an image other features in another batch")

    def __call__(self, images: Tensor) -> Tensor:
        """N×`cut.values`, of the images' type."""
        count = max(_VALUES_AT_ONCE[self._device.type] // images[0].numel(), 1)
        return torch.cat([self._rows(part) for part in images.split(count)])

    def unpack(self, rows: Tensor) -> list[Tensor]:
        """The features as the tail takes them. A map is a view in channels_last."""
        features, start = [], 0
        for (shape, batch_axis), dtype in zip(self.cut.features, self._dtypes, strict=True):
            own = rows[:, start : (start := start + torch.Size(shape).numel())].to(dtype)
            own = own.unflatten(1, (*shape[1:], shape[0])).movedim(-1, 1) if _is_map(shape) else own.unflatten(1, shape)
            features.append(own.movedim(0, batch_axis))
        return features

    @torch.no_grad()
    def _rows(self, images: Tensor) -> Tensor:
        with torch.autocast("cuda" if images.is_cuda else "cpu", torch.bfloat16, self._is_mixed):
            features = self._run([images.clone(memory_format=self._layout)], len(images))
        self._dtypes = [feature.dtype for feature in features]
        parts = []
        for feature, (shape, batch_axis) in zip(features, self.cut.features, strict=True):
            feature = feature.movedim(batch_axis, 0)
            parts.append((feature.movedim(1, -1) if _is_map(shape) else feature).reshape(len(images), -1))
        return torch.cat(parts, 1).to(images.dtype)


def _is_map(shape: Sequence[int]) -> bool:
    return len(shape) == 3
