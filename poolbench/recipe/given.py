"""What a recipe that is written in Python holds besides plain values: classes, instances and data."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

_DATA_OPTIONS = ("size", "resize", "range")


@dataclass(frozen=True, repr=False, eq=False)
class Given:
    value: Any

    def __repr__(self) -> str:
        """The name by which the user knows it."""
        value = getattr(self.value, "func", self.value) if type(self.value).__name__ == "partial" else self.value
        if isinstance(value, tuple | Mapping):
            return "arrays"
        return str(getattr(value, "__name__", type(value).__name__)).strip("<>")


def is_code(value: object) -> bool:
    """A class, a function, a module of torch's or a component."""
    return callable(value) or hasattr(value, "model_dump")


def with_data_held(dataset: Any) -> Any:
    """A recipe's `dataset` with any images in it held whole, so that they are not taken for a sweep."""
    if isinstance(dataset, Mapping) and any(map(_holds_images, dataset.values())) and "name" not in dataset:
        options = {key: dataset[key] for key in _DATA_OPTIONS if key in dataset}
        return {"name": Given({key: value for key, value in dataset.items() if key not in options}), **options}
    if isinstance(dataset, list | tuple) and len(dataset) in (2, 3) and _is_array(dataset[0]):
        return Given(tuple(dataset))
    if isinstance(dataset, list):
        return list(map(with_data_held, dataset))
    if isinstance(dataset, Mapping) and "name" in dataset:
        return {**dataset, "name": with_data_held(dataset["name"])}
    return Given(dataset) if _holds_images(dataset) else dataset


def _is_array(value: object) -> bool:
    return getattr(value, "ndim", 0) >= 2


def _holds_images(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and _is_array(value[0])
    if isinstance(value, str | bytes | range | Mapping | PurePath) or is_code(value) or hasattr(value, "ndim"):
        return _is_array(value)
    return hasattr(value, "__getitem__") or hasattr(value, "__iter__")
