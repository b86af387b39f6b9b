"""Finds each image's class and part from the folders that hold it."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from poolbench.datasets.groups import SUBJECT_IN_PATH
from poolbench.datasets.spelling import PartName, composed, part_named, some, words
from poolbench.errors import InputError, suggestion

Folders = tuple[str, ...]
"""The folders that lead to an image, from the dataset's own folder down."""

_FOLD = re.compile(r"(.* )?(k ?)?(fold|split|cv|part|batch) (\d+|[a-z])|\d+ fold")
_FEWEST_GROUPS = 3
"""With fewer, whole groups cannot make a training, a validation and a test set."""


class Labelled(NamedTuple):
    name: str
    """The file's path within the dataset's folder."""
    label: str
    part: PartName = "train"
    group: str = ""
    cells: Mapping[str, str] = {}
    """The other columns of its row in a table."""


class _Place(NamedTuple):
    label: str
    part: PartName
    holder: Folders
    """The folder that holds the class folder, such as a fold or a patient."""


@dataclass
class FolderLayout:
    parts: Mapping[PartName, str] | None = None
    """Each part's folder, if the user named them."""
    class_level: int | None = None
    notes: list[str] = field(default_factory=list)
    left_out: set[str] = field(default_factory=set)
    """The folders that the notes account for."""

    def read(self, images: Sequence[str]) -> list[Labelled]:
        """The images that lie in a class folder."""
        homes = [composed(name.rpartition("/")[0]) for name in images]
        folders = [tuple(home.split("/")) for home in dict.fromkeys(homes) if home]
        parts = self._named_parts(folders) if self.parts else self._found_parts(folders)
        train = parts.pop("train")
        level = self.class_level - 1 if self.class_level else _class_level(train)
        places = {"/".join(each): _Place(each[level], "train", each[:level]) for each in train if each[level:]}
        classes = {place.label for place in places.values()}
        holders = {place.holder[-1] for place in places.values() if place.holder}
        if len(classes) < 2:
            raise InputError(
                f"{_shared_folder(train) or 'the folder'} needs a folder for each of at least 2 classes:"
                " sort the images into them, or set labels to a table of file names and labels"
            )
        for part, own in parts.items():
            places |= self._held_out(part, own, classes, level)
        if grouped := len(holders) >= _FEWEST_GROUPS:
            self.notes.append(
                f"the class folders lie in {some(sorted(holders))}, which are the dataset's own groups;"
                f" split: {{folds: {min(len(holders), 10)}}} cross-validates over them"
            )
        return [
            Labelled(name, place.label, place.part, place.holder[-1] if grouped and place.holder else "")
            for name, home in zip(images, homes, strict=True)
            if (place := places.get(home))
        ]

    def _named_parts(self, folders: list[Folders]) -> dict[PartName, list[Folders]]:
        parts = {}
        for part, name in (self.parts or {}).items():
            wanted = tuple(composed(name).strip("/").split("/"))
            parts[part] = [each for each in folders if each[: len(wanted)] == wanted]
            if not parts[part]:
                raise InputError(f"parts: no images in {name!r}: {suggestion(name, _branches(folders, 0))}")
        return parts

    def _found_parts(self, folders: list[Folders]) -> dict[PartName, list[Folders]]:
        level = _first_fork(folders)
        tops = _branches(folders, level)
        trains = [name for name in tops if part_named(name) == "train"]
        # A class may be called train. Its folder then holds images, where that of a training set holds folders.
        holds_folders = any(_branches(tops[name], level + 1) for name in trains)
        if trains and self.class_level != level + 1 and (holds_folders or all(map(part_named, tops))):
            return self._split_at(tops, level)
        inner = _branches(folders, level + 1)
        if "train" in map(part_named, inner) and len(inner) > 1 and all(map(part_named, inner)):
            if all(map(_is_fold, tops)):
                raise InputError(
                    f"{some(list(tops))} each hold a split of their own: set path to one of them, and add"
                    " split: k-fold to cross-validate over its images"
                )
            return self._split_at(inner, level + 1)
        return {"train": folders}

    def _split_at(self, branches: dict[str, list[Folders]], level: int) -> dict[PartName, list[Folders]]:
        named = defaultdict(list)
        for name in branches:
            named[part_named(name)].append(name)
        train, others = named["train"][0], named.pop(None, [])
        # Beside a whole split, a folder of loose images holds samples or images to predict.
        strange = [name for name in others if len(named) < 2 or len(_branches(branches[name], level + 1)) > 1]
        if strange := [name for name in strange if not re.search(r"(?i)pred|unlabel|infer", name)]:
            raise InputError(
                f"cannot tell which part {some(strange)} is, beside {train}: name the folders to use, as in"
                f" parts: {{train: {'/'.join(branches[train][0][: level + 1])}, test: …}}, or set class_level:"
                f" {level + 1} if these are the classes"
            )
        for part, names in named.items():
            if len(names) > 1:
                raise InputError(
                    f"{some(names)} could each be the {part} set: choose, as in parts: {{{part}: {names[0]}}}"
                )
        if others:
            self.left_out |= {"/".join(each) for name in others for each in branches[name]}
            self.notes.append(f"left out {some(others)}, which is no training, validation or test set")
        return {part: branches[names[0]] for part, names in named.items() if part}

    def _held_out(
        self, part: PartName, folders: list[Folders], classes: Collection[str], level: int
    ) -> dict[str, _Place]:
        """The place of each folder of a validation or test set, which may be nested differently."""
        known = {name.casefold(): name for name in classes} | {name: name for name in classes}

        def label(name: str) -> str | None:
            return known.get(name) or known.get(name.casefold())

        for depth in (level, *range(max(map(len, folders)))):
            if any(label(name) for name in _branches(folders, depth)):
                return {
                    "/".join(each): _Place(label(each[depth]) or each[depth], part, each[:depth])
                    for each in folders
                    if each[depth:]
                }
        name, found = folders[0][0], list(_branches(folders, _first_fork(folders)))
        if len(found) > 1:
            raise InputError(
                f"the {part} set's folders ({some(found)}) are not the training set's classes"
                f" ({some(sorted(classes))}): give them the same names"
            )
        if part == "validation":
            raise InputError(
                f"{name} has no class folders: sort its images into them, or leave it out by naming the other"
                " folders, as in parts: {train: train}"
            )
        self.left_out |= set(map("/".join, folders))
        self.notes.append(f"left out {name}, which has no class folders; a test set is drawn from the training images")
        return {}


def _branches(folders: Sequence[Folders], level: int) -> dict[str, list[Folders]]:
    """The folders at a level, each with all that it leads to."""
    branches = defaultdict(list)
    for each in folders:
        if each[level:]:
            branches[each[level]].append(each)
    return dict(branches)


def _first_fork(folders: Sequence[Folders]) -> int:
    """The first level that is more than one wrapping folder, such as an archive unpacks to."""
    level = 0
    while len(_branches(folders, level)) == 1:
        level += 1
    return level


def _shared_folder(folders: Sequence[Folders]) -> str:
    return "/".join(max(folders, key=len, default=())[: _first_fork(folders)])


def _is_fold(name: str) -> bool:
    return bool(_FOLD.fullmatch(" ".join(words(name))))


def _class_level(folders: Sequence[Folders]) -> int:
    """The first fork, unless its folders repeat one set of folders within, which may then be the classes."""
    level = _first_fork(folders)
    tops = _branches(folders, level)
    inner = _branches(folders, level + 1)
    if len(inner) > 1 and all(_is_fold(name) or SUBJECT_IN_PATH.fullmatch(name) for name in tops):
        return level + 1
    repeated = [name for name, own in inner.items() if len({each[level] for each in own}) > 1]
    if len(repeated) < max(2, len(inner) / 2) or all(
        _is_fold(name) or SUBJECT_IN_PATH.search(name) for name in repeated
    ):
        return level
    raise InputError(
        f"{some(list(tops))} hold the same folders ({some(repeated)}), so either may be the classes: set class_level"
        f" to {level + 1} for the outer or {level + 2} for the inner, or name a split, as in"
        f" parts: {{train: {'/'.join(folders[0][: level + 1])}, test: …}}"
    )
