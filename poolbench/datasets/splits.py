"""Which images a trial trains, validates and tests on. Exact duplicates always fall on one side."""

from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from poolbench.datasets.cache import Decoded
from poolbench.errors import InputError
from poolbench.plugin.component import Section

Indices = NDArray[np.int64]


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


def draw(data: Decoded, split: Split, validation: float, seed: int, fold: int | None) -> Parts:
    sampler = _Sampler(data)
    own = Parts(*np.split(np.arange(sum(data.counts)), np.cumsum(data.counts[:2])))
    held, nothing = own.validation[:0], own.validation[:0]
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
    if not validation:
        held = nothing
    elif not len(held):
        train, held = sampler.hold_out(train, validation, seed, "a validation set")
    return Parts(train, held, sampler.subset(test, split.test_subset, split.seed))


class _Sampler:
    """Stratified draws over distinct images; copies follow the image that they copy."""

    def __init__(self, data: Decoded) -> None:
        self.classes = data.classes
        self.labels, self.twins = data.labels()

    def subset(self, pool: Indices, amount: float | None, seed: int) -> Indices:
        share = 1 if amount is None else amount if amount <= 1 else amount / len(pool)
        return pool if share >= 1 else self.hold_out(pool, share, seed, "a subset")[1]

    def hold_out(self, pool: Indices, share: float, seed: int, purpose: str) -> tuple[Indices, Indices]:
        from sklearn.model_selection import train_test_split

        distinct = self._distinct(pool, 2, purpose)
        count, classes = round(share * len(distinct)), len(np.unique(self.labels[distinct]))
        if len(distinct) - count < classes:
            raise InputError(f"{purpose} of {count} from {len(distinct)} images leaves too few for {classes} classes")
        _, chosen = train_test_split(
            distinct, test_size=max(count, classes), stratify=self.labels[distinct], random_state=seed
        )
        return self._divide(pool, chosen)

    def fold(self, pool: Indices, folds: int, fold: int, seed: int) -> tuple[Indices, Indices]:
        from sklearn.model_selection import StratifiedKFold

        distinct = self._distinct(pool, folds, f"{folds} folds")
        parts = list(StratifiedKFold(folds, shuffle=True, random_state=seed).split(distinct, self.labels[distinct]))
        return self._divide(pool, distinct[parts[fold][1]])

    def _distinct(self, pool: Indices, least: int, purpose: str) -> Indices:
        distinct = pool[np.unique(self.twins[pool], return_index=True)[1]]
        labels, counts = np.unique(self.labels[distinct], return_counts=True)
        if counts.min() < least:
            raise InputError(
                f"the class {self.classes[labels[counts.argmin()]]!r} is too small for {purpose}: it has"
                f" {counts.min()} distinct images there and needs {least}; add images or change the split"
            )
        return distinct

    def _divide(self, pool: Indices, chosen: Indices) -> tuple[Indices, Indices]:
        taken = np.isin(self.twins[pool], self.twins[chosen])
        return pool[~taken], pool[taken]
