"""Gives a cohort's trials the features of each batch: from the cache, or else computed once for all of them."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from poolbench.datasets.splits import Indices
from poolbench.fast.backbone.feature_cache import MappedRows
from poolbench.fast.backbone.front import Front
from poolbench.training.batches import Batches


class NumberedBatches(Batches):
    """Where images are used as they are, a batch holds only their numbers, since their features are cached."""

    def evaluation(self, part: Indices, change: Callable[[Tensor], Tensor] | None = None) -> Iterator[Tensor]:
        return (
            super().evaluation(part, change) if change else iter(torch.from_numpy(part).split(self._evaluation_batch))
        )

    def _training_images(self, numbers: Tensor, draws: Tensor) -> Tensor:
        return super()._training_images(numbers, draws) if self.is_augmented else numbers.cpu()


class Features:
    """A batch is N×C×H×W images, or the numbers of N images. The last batch's rows are kept for the next trial."""

    def __init__(self, cached: Callable[[Tensor], Tensor] | None, device: torch.device) -> None:
        self._cached, self._device = cached, device
        self.key = cached.path if isinstance(cached, MappedRows) else cached
        """Equal for cohorts that read the same cache, and None without one."""
        self._last: tuple[Tensor, Tensor] | None = None
        self._labelled: tuple[Tensor, Tensor] | None = None

    def label(self, images: Tensor, numbers: Tensor) -> None:
        """Let these images stand for their numbers, so that an audit on them reads the cache."""
        self._labelled = (images, numbers) if self._cached else None

    def numbers(self, batch: Tensor) -> Tensor | None:
        if self._labelled and self._labelled[0] is batch:
            return self._labelled[1]
        return batch if batch.dim() == 1 else None

    def rows(self, batch: Tensor, front: Front) -> Tensor:
        """All trials get the same tensor, so none may change it."""
        if not (self._last and self._last[0] is batch):
            numbers = self.numbers(batch)
            rows = self._cached(numbers).to(self._device) if self._cached and numbers is not None else front(batch)
            self._last = batch, rows
        return self._last[1]
