"""Stratified draws of images, or of whole groups of images."""

import warnings
from fractions import Fraction
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from poolbench.datasets.cache import Decoded
from poolbench.datasets.groups import Grouping
from poolbench.errors import InputError

Indices = NDArray[np.int64]

_MOST_FOLDS = 20
"""A share of the groups is drawn as some of at most this many folds."""
_BALANCED_GROUPS = 500
"""`StratifiedGroupKFold` tries each group in each fold, which takes seconds for tens of thousands. It therefore
places only this many, the largest. The others are many and small, so dealing them out by class balances them."""


class ImageSampler:
    """Draws distinct images. Copies follow the image that they copy."""

    def __init__(self, data: Decoded) -> None:
        self.classes = data.classes
        self.labels, self.units = data.labels()

    def subset(self, pool: Indices, amount: float | None, seed: int) -> Indices:
        share = 1 if amount is None else amount if amount <= 1 else amount / len(pool)
        return pool if share >= 1 else self._sample(pool, share, seed)

    def hold_out(self, pool: Indices, share: float, seed: int, purpose: str) -> tuple[Indices, Indices]:
        """The rest of the pool, and a share of it. Both have every class."""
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
        """The rest of the pool, and one fold of it."""
        from sklearn.model_selection import StratifiedKFold

        distinct = self._distinct(pool, folds, f"{folds} folds")
        parts = list(StratifiedKFold(folds, shuffle=True, random_state=seed).split(distinct, self.labels[distinct]))
        return self._divide(pool, distinct[parts[fold][1]])

    def _sample(self, pool: Indices, share: float, seed: int) -> Indices:
        return self.hold_out(pool, share, seed, "a subset")[1]

    def _distinct(self, pool: Indices, least: int, purpose: str) -> Indices:
        distinct = pool[np.unique(self.units[pool], return_index=True)[1]]
        labels, counts = np.unique(self.labels[distinct], return_counts=True)
        if counts.min() < least:
            raise InputError(
                f"the class {self.classes[labels[counts.argmin()]]!r} is too small for {purpose}: it has"
                f" {counts.min()} distinct images there and needs {least}; add images or change the split"
            )
        return distinct

    def _divide(self, pool: Indices, chosen: Indices) -> tuple[Indices, Indices]:
        taken = np.isin(self.units[pool], self.units[chosen])
        return pool[~taken], pool[taken]


class GroupSampler(ImageSampler):
    """Draws whole groups, so sizes and the balance of classes are as near as the groups allow."""

    def __init__(self, data: Decoded, grouping: Grouping) -> None:
        super().__init__(data)
        self.units, self.source = grouping.numbers, grouping.source

    def hold_out(self, pool: Indices, share: float, seed: int, purpose: str) -> tuple[Indices, Indices]:
        self._check_groups(pool, 2, purpose)
        random, classes = np.random.default_rng(seed), len(np.unique(self.labels[pool]))
        for _ in range(_MOST_FOLDS):
            rest, held = self._divide(pool, self._share(pool, share, seed, random))
            rest, held = self._fill_classes(rest, held, random)
            held, rest = self._fill_classes(held, rest, random)
            if all(len(np.unique(self.labels[part])) == classes for part in (rest, held)):
                return rest, held
        raise InputError(
            f"{purpose} cannot have every class and leave some of each, when grouped by {self.source}:"
            " add groups, or change split.group"
        )

    def fold(self, pool: Indices, folds: int, fold: int, seed: int) -> tuple[Indices, Indices]:
        self._check_groups(pool, folds, f"{folds} folds")
        taken = self._folds(pool, folds, seed) == fold
        if not taken.any() or len(np.unique(self.labels[pool[~taken]])) < len(np.unique(self.labels[pool])):
            raise InputError(f"the groups by {self.source} are too uneven for {folds} folds: use fewer")
        return pool[~taken], pool[taken]

    def _sample(self, pool: Indices, share: float, seed: int) -> Indices:
        random = np.random.default_rng(seed)
        return self._fill_classes(*self._divide(pool, self._share(pool, share, seed, random)), random)[1]

    def _share(self, pool: Indices, share: float, seed: int, random: np.random.Generator) -> Indices:
        most = min(_MOST_FOLDS, len(np.unique(self.units[pool])), int(np.bincount(self.labels[pool]).max()))
        if most < 2:
            return pool
        if share * most < 0.9:  # less than any one fold: draw it from one
            fold = pool[self._folds(pool, most, seed) == random.integers(most)]
            return self._share(fold, share * len(pool) / len(fold), seed, random) if 0 < len(fold) < len(pool) else fold
        fraction = Fraction(share).limit_denominator(most)
        chosen = random.permutation(fraction.denominator)[: fraction.numerator]
        return pool if fraction >= 1 else pool[np.isin(self._folds(pool, fraction.denominator, seed), chosen)]

    def _fill_classes(self, giver: Indices, taker: Indices, random: np.random.Generator) -> tuple[Indices, Indices]:
        """Move one group over for each class that `taker` lacks."""
        for label in np.setdiff1d(self.labels[giver], self.labels[taker]):
            if label not in self.labels[taker]:
                giver, moved = self._divide(giver, random.choice(giver[self.labels[giver] == label], 1))
                taker = np.union1d(taker, moved)
        return giver, taker

    def _folds(self, pool: Indices, folds: int, seed: int) -> Indices:
        return _assign_folds(self.labels[pool].tobytes(), self.units[pool].tobytes(), folds, seed)

    def _check_groups(self, pool: Indices, least: int, purpose: str) -> None:
        pairs = np.unique(self.units[pool] * len(self.classes) + self.labels[pool])
        labels, counts = np.unique(pairs % len(self.classes), return_counts=True)
        if counts.min() < least:
            raise InputError(
                f"the class {self.classes[labels[counts.argmin()]]!r} has too few groups for {purpose}: grouped by"
                f" {self.source}, it has {counts.min()} there and needs {least}; add groups, or change the split or"
                " split.group"
            )


@lru_cache(maxsize=16)
def _assign_folds(label_bytes: bytes, group_bytes: bytes, folds: int, seed: int) -> Indices:
    """Each image's fold. The arrays come as bytes so that all the folds of one seed share one cached answer."""
    from sklearn.model_selection import StratifiedGroupKFold

    labels, random = np.frombuffer(label_bytes, np.int64), np.random.default_rng(seed)
    names, groups = np.unique(np.frombuffer(group_bytes, np.int64), return_inverse=True)
    # Numbering the groups at random shuffles them. The splitter's own shuffle loses the balance in older releases.
    groups = random.permutation(len(names))[groups]
    by_size = np.argsort(-np.bincount(groups), kind="stable")
    large, small = by_size[:_BALANCED_GROUPS], by_size[_BALANCED_GROUPS:]
    fold_of, among_large = np.zeros(len(names), np.int64), np.isin(groups, large)
    if np.bincount(labels[among_large]).max() < folds:  # the splitter refuses classes that are all this small
        small = by_size
    else:
        with warnings.catch_warnings(action="ignore"):  # that a class is smaller than the number of folds
            members = groups[among_large]
            for fold, (_, test) in enumerate(StratifiedGroupKFold(folds).split(members, labels[among_large], members)):
                fold_of[members[test]] = fold
    # Groups are dealt in the order of their mean class, which keeps groups of one class, or one mixture, together.
    mixture = np.bincount(groups, labels) / np.bincount(groups)
    fold_of[small[np.argsort(mixture[small], kind="stable")]] = np.arange(len(small)) % folds
    return fold_of[groups]
