"""Which images a trial trains, validates and tests on. A group, and the copies of an image, fall on one side."""

from typing import Literal, NamedTuple, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from poolbench.datasets.cache import Decoded
from poolbench.datasets.groups import GroupRule, check_rule
from poolbench.datasets.sampling import GroupSampler, ImageSampler
from poolbench.datasets.sampling import Indices as Indices
from poolbench.errors import InputError
from poolbench.plugin.component import Section


class Split(Section):
    """How the test set is chosen."""

    method: Literal["auto", "official", "random", "k-fold"] = "auto"
    """`auto` is the dataset's own test set if it has one, else `random`. `random` and `k-fold` pool all images."""
    test: float = Field(default=0.2, gt=0, lt=1)
    """The share held out by `random`."""
    folds: int = Field(default=5, ge=2, le=100)
    """For `k-fold`. Every seed draws its own folds."""
    subset: int | float | None = Field(default=None, gt=0)
    """Use a stratified sample: a count of images, or a share below 1. An official test set stays whole."""
    test_subset: int | float | None = Field(default=None, gt=0)
    """The same for the test set."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Draws the `random` test set and the subsets, which are the same for every trial."""
    group: GroupRule = "auto"
    """What marks one subject's images, which stay on one side: a column, `{folder: N}`, `{name: N}` or `none`."""

    @field_validator("group", mode="before")
    @classmethod
    def _switch(cls, given: object) -> object:
        if given is None or isinstance(given, bool):
            return "none" if given is False else "auto"
        if isinstance(given, dict):
            check_rule(given)
        return given

    @model_validator(mode="before")
    @classmethod
    def _method_from_keys(cls, given: object) -> object:
        if isinstance(given, dict) and given.get("method", "auto") == "auto":
            for key, method in (("folds", "k-fold"), ("test", "random")):
                if key in given and "method" not in given:
                    return {**given, "method": method}
        return given

    @model_validator(mode="after")
    def _whole_counts(self) -> Self:
        if any(amount and amount > 1 and amount % 1 for amount in (self.subset, self.test_subset)):
            raise ValueError("a subset is a whole number of images, or a share below 1")
        return self

    def fold_numbers(self) -> list[int | None]:
        return list(range(self.folds)) if self.method == "k-fold" else [None]


class Parts(NamedTuple):
    train: Indices
    validation: Indices
    test: Indices


def own_parts(data: Decoded) -> Parts:
    """The split that the dataset came with."""
    return Parts(*np.split(np.arange(sum(data.counts)), np.cumsum(data.counts[:2])))


def draw(data: Decoded, split: Split, validation: float, seed: int, fold: int | None) -> Parts:
    grouping, own = data.grouping(split.group), own_parts(data)
    sampler = GroupSampler(data, grouping) if grouping else ImageSampler(data)
    nothing = own.validation[:0]
    if split.method == "official" and not len(own.test):
        raise InputError("the dataset has no test set of its own: use split: random or k-fold")
    if split.method in ("auto", "official") and len(own.test):
        train, held, test = sampler.subset(own.train, split.subset, split.seed), own.validation, own.test
    else:
        keeps_own = split.method == "auto"
        pool = sampler.subset(own.train if keeps_own else np.concatenate(own), split.subset, split.seed)
        held = own.validation if keeps_own else nothing
        if fold is None:
            train, test = sampler.hold_out(pool, split.test, split.seed, "a test set")
        else:
            train, test = sampler.fold(pool, split.folds, fold, seed)
        if grouping:  # the dataset's own validation set may hold subjects that were just drawn for the test set
            held = held[~np.isin(grouping.numbers[held], grouping.numbers[test])]
    if not validation:
        held = nothing
    elif not len(held):
        train, held = sampler.hold_out(train, validation, seed, "a validation set")
    return Parts(train, held, sampler.subset(test, split.test_subset, split.seed))
