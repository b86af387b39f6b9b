"""What a dataset's author writes."""

import os
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from numpy.typing import ArrayLike, NDArray
from platformdirs import user_cache_path

from poolbench.plugin.component import Component


@dataclass(frozen=True)
class Part:
    """Images and their class numbers. A generator of images keeps a large set out of memory."""

    images: Iterable[NDArray[Any]]
    """Each H×W or H×W×C, and all of one shape: uint8, or another type of number for deeper pixels."""
    labels: ArrayLike
    groups: ArrayLike | None = None
    """A name or number for each image's patient, lesion or subject. A split keeps each group on one side."""


@dataclass(frozen=True)
class Data:
    """A dataset's content. poolbench draws the parts that are left out."""

    classes: Sequence[str]
    train: Part
    test: Part | None = None
    validation: Part | None = None
    names: Sequence[str] = ()
    """Each image's name or relative path, in the order train, validation, test. `split.group` can name a part of it."""
    notes: Sequence[str] = ()
    """What the user should know, such as files that were passed over."""
    columns: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """Other facts about each image, in the order of `names`. `split.group` can name one."""
    pixel_range: tuple[float, float] | None = None
    """The values that are black and white in images that are not uint8. By default it is found from all of them."""


class Dataset(Component):
    """A source of labelled images. A `Path` parameter is taken relative to the recipe."""

    public: ClassVar[bool] = False
    """Anyone may see the images, so a report may show one."""
    downloads: ClassVar[bool] = False
    """Loading may reach the network, so `check` does so only when asked by name."""

    @abstractmethod
    def load(self) -> Data:
        """Read the data. Raise `InputError` for what the user has to put right."""

    def sources(self) -> Sequence[Path] | None:
        """Every file and folder that `load` reads. Until one changes, its decoded result is reused.

        With None, the data is loaded on every run.
        """
        return None


def data_home() -> Path:
    """Where downloads live."""
    return Path(os.environ.get("POOLBENCH_DATA") or user_cache_path("poolbench") / "data").expanduser()
