"""Checks of a dataset."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from poolbench.conformance.findings import Fault
from poolbench.datasets.cache import Decoded, decode
from poolbench.datasets.splits import Split, draw
from poolbench.errors import InputError
from poolbench.plugin import Dataset


@dataclass
class Specimen:
    dataset: Dataset

    @cached_property
    def data(self) -> Decoded:
        return decode(self.dataset.load())


def loads(specimen: Specimen) -> None:
    try:
        classes = specimen.data.classes
    except InputError as error:
        raise Fault(f"Loading stops: {error}", "Return uint8 images of one shape, each with a class number") from error
    if len(set(classes)) < len(classes):
        raise Fault(f"Two classes share a name: {', '.join(classes)}", "Name each class once")


def repeatable(specimen: Specimen) -> None:
    if decode(specimen.dataset.load()).digest != specimen.data.digest:
        raise Fault("Two loads give different images or labels", "Seed what is random, and sort file listings")


def no_overlap(specimen: Specimen) -> None:
    part = np.repeat(["train", "validation", "test"], specimen.data.counts)
    twins = specimen.data.labels()[1]
    if len(leaked := np.flatnonzero(part[twins] != part)):
        first, original = leaked[0], twins[leaked[0]]
        raise Fault(
            f"{len(leaked)} images are in two parts, such as {first} ({part[first]}) = {original} ({part[original]})",
            "Remove the copies, or return only `train` and let poolbench draw the split",
        )


def splits(specimen: Specimen) -> None:
    try:
        draw(specimen.data, Split(), validation=0.1, seed=0, fold=None)
    except InputError as error:
        raise Fault(f"The default split fails: {error}", "Give every class at least 3 distinct images") from error


CHECKS = [loads, repeatable, no_overlap, splits]
