"""The batches of one setting, seed and fold: the same for every operator."""

import warnings
from collections.abc import Callable, Iterator
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from poolbench.datasets.cache import Decoded
from poolbench.datasets.splits import Indices, Parts, draw
from poolbench.network.random_streams import generator
from poolbench.recipe.sections import Augment, Setting
from poolbench.training.augment import DRAWS, augment, fit, translate
from poolbench.training.trial_state import training_dtype

_CHUNK_VALUES = 2**20
"""Images are gathered, converted and augmented this many values at a time, rather than batch by batch."""
_STATISTICS_VALUES = 2**28
_EVALUATION_VALUES = 2**17
_GPU_SCALE = 16
"""How many times larger chunks and evaluation batches are on a GPU."""

_copies = WeakValueDictionary[tuple[str, torch.device], Tensor]()


def _images_on(data: Decoded, device: torch.device) -> Tensor:
    """All images: on a GPU if they fit in half its free memory, as one copy for the cohorts that share it."""
    if (images := _copies.get((data.digest, device))) is not None:
        return images
    with warnings.catch_warnings(action="ignore"):  # torch warns that the array is read-only
        images = torch.from_numpy(data.images())
    if device.type == "cuda" and images.nbytes < torch.cuda.mem_get_info(device)[0] / 2:
        images = _copies[data.digest, device] = images.to(device)
    return images


class Batches:
    def __init__(
        self,
        setting: Setting,
        data: Decoded,
        seed: int,
        fold: int | None,
        device: torch.device,
        parts: Parts | None = None,
    ) -> None:
        """`parts` is the split, if it has been drawn already."""
        self._setting, self._stream, self._device = setting, (seed, fold), device
        self.is_augmented = setting.augment != Augment()
        self.dtype = training_dtype(setting.training)
        self.parts = parts or draw(data, setting.split, setting.validation, seed, fold)
        self.labels = torch.from_numpy(data.labels()[0]).to(device)
        self._images, self._white = _images_on(data, device), data.white
        size, batch = setting.architecture.input_size, setting.training.batch_size
        values = data.shape[2] * max((size or 0) ** 2, data.shape[0] * data.shape[1])
        scale = _GPU_SCALE if device.type == "cuda" else 1
        self._chunk = batch * max(_CHUNK_VALUES * scale // (batch * values), 1)
        self._evaluation_batch = max(batch, _EVALUATION_VALUES * scale // values)
        self._mean, self._deviation = self._statistics()
        self._class_weights = torch.tensor(self._weigh(data), dtype=self.dtype, device=device)
        count = len(self.parts.train)
        # BatchNorm cannot train on one image, so a lone last image joins the batch before it.
        self._lone = int(count % batch == 1 and count > batch)
        self.steps = -(-count // batch) - self._lone
        self.full_steps = count // batch - self._lone
        """The first steps of an epoch, whose batches have exactly the recipe's size."""

    def training(self, epoch: int) -> Iterator[tuple[Tensor, Tensor]]:
        """Images, and N×K targets: each image's weight in the loss, at its class or smoothed over all."""
        train, batch = torch.from_numpy(self.parts.train), self._setting.training.batch_size
        order = train[torch.randperm(len(train), generator=generator(*self._stream, "order", epoch))]
        draws = torch.rand(len(train), DRAWS, generator=generator(*self._stream, "augment", epoch)).to(self._device)
        labels = self.labels[order]
        order = order.to(self._images.device)
        for chunk in self._slices(len(train), self._chunk):
            images, targets = self._training_images(order[chunk], draws[chunk]), self.targets(labels[chunk])
            yield from ((images[part], targets[part]) for part in self._slices(len(images), batch))

    def evaluation(self, part: Indices, change: Callable[[Tensor], Tensor] | None = None) -> Iterator[Tensor]:
        for chosen in torch.from_numpy(part).to(self._images.device).split(self._evaluation_batch):
            pixels = self.pixels(chosen)
            yield self.normalize(change(pixels) if change else pixels)

    def noisy(self, part: Indices, deviation: float) -> Iterator[Tensor]:
        source = generator(*self._stream, "noise")
        return self.evaluation(
            part, lambda x: (x + deviation * torch.randn(x.shape, generator=source).to(x)).clamp(0, 1)
        )

    def shifted(self, part: Indices, reach: int) -> Iterator[Tensor]:
        source, steps = generator(*self._stream, "shift"), torch.arange(-reach, reach + 1)
        moves = torch.cartesian_prod(steps, steps)
        moves = moves[moves.any(1)]
        return self.evaluation(
            part, lambda x: translate(x, moves[torch.randint(len(moves), [len(x)], generator=source)].to(x.device))
        )

    def pixels(self, chosen: Tensor) -> Tensor:
        """N×C×H×W in 0…1, at the architecture's size."""
        images = self._images.index_select(0, chosen.to(self._images.device)).to(self._device)
        return fit(images.to(self.dtype).div_(self._white).permute(0, 3, 1, 2), self._setting.architecture.input_size)

    def normalize(self, x: Tensor) -> Tensor:
        if self._setting.normalize != "unit":
            x = (x - self._mean) / self._deviation
        return x.contiguous(memory_format=torch.channels_last)

    def targets(self, labels: Tensor) -> Tensor:
        classes, smoothing = len(self._class_weights), self._setting.training.label_smoothing
        hot = (labels[:, None] == torch.arange(classes, device=self._device)).to(self.dtype)
        return (hot * (1 - smoothing) + smoothing / classes) * self._class_weights[labels, None]

    def _training_images(self, numbers: Tensor, draws: Tensor) -> Tensor:
        return self.normalize(augment(self.pixels(numbers), draws, self._setting.augment))

    def channel_statistics(self) -> Tensor | None:
        """The mean and the deviation of each channel, where `normalize` takes them from the training images."""
        both = [each for each in (self._mean, self._deviation) if isinstance(each, Tensor)]
        return torch.stack(both).flatten(1) if both else None

    def _slices(self, count: int, length: int) -> list[slice]:
        starts = list(range(0, count - (self._lone and count % length == 1), length))
        return [slice(start, stop) for start, stop in zip(starts, [*starts[1:], count], strict=True)]

    def _statistics(self) -> tuple[Tensor | float, Tensor | float]:
        if self._setting.normalize != "channel":
            return 0.5, 0.5
        train = torch.from_numpy(self.parts.train)
        sample = train[:: -(-len(train) * self._images[0].numel() // _STATISTICS_VALUES)]
        sums = torch.zeros(2, self._images.shape[3], dtype=torch.float64, device=self._images.device)
        for chosen in sample.split(self._chunk):
            pixels = self._images[chosen].flatten(0, 2).double() / self._white
            sums += torch.stack([pixels.sum(0), pixels.square().sum(0)])
        mean, square = (sums / (len(sample) * self._images[0, ..., 0].numel()))[..., None, None]
        deviation = (square - mean**2).clamp(min=1e-6).sqrt()
        return mean.to(self._device, self.dtype), deviation.to(self._device, self.dtype)

    def _weigh(self, data: Decoded) -> list[float]:
        wanted = self._setting.training.class_weights
        if wanted == "balanced":
            counts = np.bincount(data.labels()[0][self.parts.train], minlength=len(data.classes))
            return list(counts.sum() / np.count_nonzero(counts) / np.maximum(counts, 1))
        return [wanted.get(name, 1.0) if isinstance(wanted, dict) else 1.0 for name in data.classes]
