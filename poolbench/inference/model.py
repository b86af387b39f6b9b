"""A trained network, with all that its study did to an image before the network saw it."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from poolbench.datasets.decoding import ImageFiles, Preparation
from poolbench.datasets.image_files import is_image
from poolbench.datasets.listing import visible_names
from poolbench.datasets.resizing import resize_array
from poolbench.errors import InputError
from poolbench.training.augment import fit

_BATCH_VALUES = 2**21


class TrainedModel(nn.Module):
    """From N×C×H×W pixels in 0…1 to N×K logits, in the order of `classes`."""

    mean: Tensor
    deviation: Tensor

    def __init__(
        self,
        network: nn.Module,
        classes: Iterable[str],
        preparation: Preparation,
        input_size: int | None,
        normalization: Tensor,
    ) -> None:
        """`normalization` holds the mean and then the deviation, each of every channel or of all."""
        super().__init__()
        self.network, self.classes = network, list(classes)
        self.preparation, self.input_size = preparation, input_size
        self.register_buffer("mean", normalization[0].reshape(-1, 1, 1).clone())
        self.register_buffer("deviation", normalization[1].reshape(-1, 1, 1).clone())
        self.eval()

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """C×H×W of the study's images. Images of another size are resized as those were."""
        return self.preparation.channels, *self.preparation.sides

    @property
    def pixel_range(self) -> tuple[float, float]:
        """The values of the study's data that became 0 and 1."""
        return self.preparation.pixel_range or (0, 255)

    def forward(self, pixels: Tensor) -> Tensor:
        if pixels.dim() != 4 or pixels.shape[1] != self.image_shape[0] or not pixels.is_floating_point():
            raise InputError(
                f"the model takes N×{self.image_shape[0]}×H×W floats in 0…1, not {pixels.dtype} {tuple(pixels.shape)}"
            )
        if tuple(pixels.shape[2:]) not in (self.preparation.sides, (self.input_size,) * 2):
            arrays = pixels.detach().permute(0, 2, 3, 1).float().cpu().numpy()
            resized = [resize_array(each, self.preparation.sides, self.preparation.resize) for each in arrays]
            pixels = torch.from_numpy(np.stack(resized)).permute(0, 3, 1, 2).to(pixels.device)
        images = (fit(pixels.to(self.mean.dtype), self.input_size) - self.mean) / self.deviation
        logits: Tensor = self.network(images.contiguous())
        # A network with one output gives the log-odds of the second class.
        return torch.cat([torch.zeros_like(logits), logits], 1) if logits.shape[1] == 1 else logits

    def predict(self, images: str | Path | Iterable[str | Path]) -> dict[str, Tensor]:
        """Each class's probability for each image file, by its path. A folder stands for all images below it."""
        names = _image_names([images] if isinstance(images, str | Path) else images)
        with torch.no_grad():
            scores = [self(batch.to(self.mean.device)).softmax(1).cpu() for batch in self._batches(names)]
        return dict(zip(names, torch.cat(scores), strict=True))

    def export(self, path: str | Path) -> None:
        """Write a `.pt2` or `.onnx` file that runs without poolbench, after checking that it gives what this does."""
        from poolbench.inference.exporting import export_model

        export_model(self, self.image_shape, {"classes": self.classes, "pixel_range": self.pixel_range}, Path(path))

    def _batches(self, names: list[str]) -> Iterator[Tensor]:
        size = max(_BATCH_VALUES // max(int(np.prod(self.image_shape)), 3 * (self.input_size or 0) ** 2), 1)
        batch = []
        for image in ImageFiles("", names).decoded(self.preparation, range(len(names))):
            batch.append(image / np.float32(255) if image.dtype == np.uint8 else image)
            if len(batch) == size:
                yield torch.from_numpy(np.stack(batch)).permute(0, 3, 1, 2)
                batch = []
        if batch:
            yield torch.from_numpy(np.stack(batch)).permute(0, 3, 1, 2)


def _image_names(places: Iterable[str | Path]) -> list[str]:
    names = []
    for place in places:
        if not isinstance(place, str | Path):
            raise InputError(
                f"predict takes files and folders, not a {type(place).__name__}: call the model on tensors"
            )
        path = Path(place).expanduser()
        if not path.is_dir():
            names.append(str(path))
        elif found := [str(path / name) for name in visible_names(path) if is_image(name)]:
            names += found
        else:
            raise InputError(f"no images under {path}")
    if not names:
        raise InputError("give at least one image")
    return list(dict.fromkeys(names))
