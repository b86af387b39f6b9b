"""Checks of a dataset."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from poolbench.conformance.findings import CheckFailure
from poolbench.datasets.cache import Decoded, decode
from poolbench.datasets.splits import Split, draw
from poolbench.errors import InputError
from poolbench.plugin import Dataset


@dataclass
class DatasetUnderTest:
    dataset: Dataset

    @cached_property
    def data(self) -> Decoded:
        return decode(self.dataset.load())


def loads(subject: DatasetUnderTest) -> None:
    try:
        classes = subject.data.classes
    except InputError as error:
        raise CheckFailure(
            f"Loading stops: {error}", "Return uint8 images of one shape, each with a class number"
        ) from error
    if len(set(classes)) < len(classes):
        raise CheckFailure(f"Two classes share a name: {', '.join(classes)}", "Name each class once")


def repeatable(subject: DatasetUnderTest) -> None:
    if decode(subject.dataset.load()).digest != subject.data.digest:
        raise CheckFailure("Two loads give different images or labels", "Seed what is random, and sort file listings")


def no_overlap(subject: DatasetUnderTest) -> None:
    part = np.repeat(["train", "validation", "test"], subject.data.counts)
    twins = subject.data.labels()[1]
    if len(leaked := np.flatnonzero(part[twins] != part)):
        first, original = leaked[0], twins[leaked[0]]
        raise CheckFailure(
            f"{len(leaked)} images are in two parts, such as {first} ({part[first]}) = {original} ({part[original]})",
            "Remove the copies, or return only `train` and let poolbench draw the split",
        )


def splits(subject: DatasetUnderTest) -> None:
    try:
        draw(subject.data, Split(), validation=0.1, seed=0, fold=None)
    except InputError as error:
        raise CheckFailure(
            f"The default split fails: {error}", "Give every class at least 3 distinct images"
        ) from error


CHECKS = [loads, repeatable, no_overlap, splits]
