"""Data that is given in Python: arrays, torch datasets, or a `Dataset` from a notebook cell."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

from poolbench.datasets.arrays import ArrayDataset
from poolbench.datasets.pixels import Array
from poolbench.datasets.resizing import resize_picture
from poolbench.datasets.spelling import part_named
from poolbench.plugin import Data, Dataset, InputError

Kind = TypeVar("Kind", bound=Dataset)

_IMAGE_KEYS = ("image", "img", "pixel_values", "x")
_LABEL_KEYS = ("label", "labels", "target", "y")
_REPEATED_ITEMS = 16
_ROUNDING = 1e-4


class Elsewhere(Dataset):
    """Stands, in a worker, for data that is in the driver's memory. Local workers read what the driver decoded."""

    name = "elsewhere"

    def load(self) -> Data:
        raise InputError("data that is given in Python does not reach a cluster: save it as an npz file")


def staying_here(model: type[Kind], name: str) -> type[Kind]:
    """A subclass whose instances do not take their data along when a setting is sent to a worker."""
    attributes = {"name": name, "__module__": __name__, "__reduce__": lambda self: (Elsewhere, ())}
    return type(name, (model,), attributes)


def dataset_of(given: Any, name: str) -> type[Dataset]:
    """The dataset for a pair of images and labels, a torch dataset, or a mapping of names to arrays or to those."""

    class Arrays(ArrayDataset):
        def load(self) -> Data:
            arrays: dict[str, Array] = {}
            for key, value in given.items() if isinstance(given, Mapping) else [("train", given)]:
                if str(key).lower() in ("train", "val", "valid", "validation", "test"):
                    part = {f"{kind}_{part_named(key)}": each for kind, each in _part(value, self).items()}
                    arrays = _classes(value) | arrays | part
                else:
                    arrays[str(key).lower()] = _array(value)
            return self.from_arrays(arrays)

    return staying_here(Arrays, name)


def _array(values: Any) -> Array:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        return np.asarray(values.float() if values.dtype == torch.bfloat16 else values)
    array = np.asarray(values)
    return array.astype(str) if array.dtype.hasobject and array.ndim == 1 else array  # as pandas holds text


def _part(given: Any, options: ArrayDataset) -> dict[str, Array]:
    if isinstance(given, DataLoader):
        raise InputError("poolbench makes the batches itself: give the DataLoader's .dataset")
    if isinstance(given, tuple) and len(given) in (2, 3):
        return dict(zip(("x", "y", "groups"), map(_array, given), strict=False))
    if isinstance(given, np.ndarray | torch.Tensor):
        raise InputError("the images need labels: give (images, labels)")
    images, labels = list[Array](), list[Array]()
    for item in _items(given, options):
        image, label = _pair(item, options)
        if images and image.shape != images[0].shape:
            raise InputError(
                f"image {len(images)} is shaped {image.shape} and the first {images[0].shape}: resize them in the"
                " dataset's transform"
            )
        images.append(image)
        labels.append(label)
    if not images:
        raise InputError("the dataset is empty")
    return {"x": _without_normalization(np.stack(images), given), "y": np.stack(labels)}


def _without_normalization(images: Array, dataset: Any) -> Array:
    """Undo a last transform that is torchvision's `Normalize`.

    The recipe's `normalize` takes its place, since a trained model can apply only that one to new images.
    """
    last = _inherited(dataset, "transform")
    while steps := getattr(last, "transforms", None):
        last = steps[-1]
    is_normalize = type(last).__name__ == "Normalize" and type(last).__module__.startswith("torchvision.")
    if not (is_normalize and images.dtype.kind == "f" and images.ndim == 4):
        return images
    mean, deviation = (_array(each).astype(images.dtype).reshape(-1, 1, 1) for each in (last.mean, last.std))
    if len(mean) not in (1, images.shape[1]):  # the dataset has rearranged the result, so it is left as it is
        return images
    pixels = images * deviation + mean
    whole = np.rint(pixels)  # rounding must not leave black below 0, or white above 1 or 255
    return np.asarray(np.where(np.abs(pixels - whole) < _ROUNDING, whole, pixels))


def _items(dataset: Any, options: ArrayDataset) -> Iterator[Any]:
    if isinstance(dataset, IterableDataset):
        return iter(dataset)
    for index in range(min(len(dataset), _REPEATED_ITEMS)):
        first, second = (_pair(dataset[index], options)[0] for _ in range(2))
        if not np.array_equal(first, second, equal_nan=True):
            raise InputError(
                "the dataset gives another image each time, and poolbench reads each once, for testing too: remove its"
                " random transforms, and use the recipe's augment"
            )
    return (dataset[index] for index in range(len(dataset)))


def _pair(item: Any, options: ArrayDataset) -> tuple[Array, Array]:
    if isinstance(item, Mapping):
        item = [
            next(item[key] for key in keys if key in item)
            for keys in (_IMAGE_KEYS, _LABEL_KEYS)
            if item.keys() & {*keys}
        ]
    if not isinstance(item, tuple | list) or len(item) < 2:
        raise InputError("each item of the dataset must be an image and its label")
    image, label = item[:2]
    if isinstance(image, Image.Image):
        image = image if image.mode.startswith(("L", "I", "F")) and image.mode != "LA" else image.convert("RGB")
        if options.size and image.mode in ("L", "RGB"):  # pictures may differ in size
            image = resize_picture(image, (options.size, options.size), options.resize)
    return _array(image), _array(label)


def _classes(dataset: Any) -> dict[str, Array]:
    """torchvision's datasets name their classes."""
    classes = _inherited(dataset, "classes")
    return {} if classes is None else {"classes": np.array(list(map(str, classes)))}


def _inherited(dataset: Any, attribute: str) -> Any:
    """A dataset's attribute, or else that of the dataset which it wraps, as a `Subset` does. None if neither has it."""
    while dataset is not None and not hasattr(dataset, attribute):
        dataset = getattr(dataset, "dataset", None)
    return getattr(dataset, attribute, None)
