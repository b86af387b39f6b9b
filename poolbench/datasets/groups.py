"""Which images show the same patient, lesion or subject.

Yagis et al. (2021) found that accuracy on MRI slices is inflated by 29 to 55% when one subject's slices may fall on
both sides of a split.
"""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from poolbench.datasets.spelling import column_key, is_missing, label_key, some, stem, whole_number, words
from poolbench.errors import InputError, suggestion

Numbers = NDArray[np.int64]
GroupRule = Literal["auto", "none"] | str | dict[Literal["folder", "name"], int | str]

GIVEN = "groups"
"""The column under which `Part.groups` is kept."""

_SUBJECTS = "patient|pat|pt|subject|subj|lesion|participant|person|individual|donor|volunteer|animal|mouse"
_RECORDINGS = "case|study|exam|scan|series|session|video|slide|specimen"
_IDENTIFIER = "id|ids|uid|uuid|identifier|no|nr|num|number|code|key|name|idx|index"
_SUBJECT_COLUMN = re.compile(rf"({_SUBJECTS})s?|(.* )?(({_SUBJECTS}) ?({_IDENTIFIER})|pid|ptid|mrn)|id ({_SUBJECTS})")
_RECORDING_COLUMN = re.compile(rf"({_RECORDINGS})|(.* )?({_RECORDINGS})( instance)? ?({_IDENTIFIER})")
_OTHER_IDENTIFIER_COLUMN = re.compile(r"(.* )?(id|uid|uuid)|group")
SUBJECT_IN_PATH = re.compile(
    r"(?i)(?<![^\W\d_])(?:patient|subject|subj|sub|lesion|participant|person|case)[-_ ]?(?:id[-_ ]?)?\d+"
)
_UNKNOWN = {"unknown", "none", "-", "?", "-1"}
_FEWEST_RECORDINGS = 10
"""A `study` or `scan` column with fewer values is more likely a kind of study or scan than one of them."""


class Metadata(BaseModel):
    """What is known of each image besides its pixels and its class."""

    names: list[str] = []
    columns: dict[str, list[str]] = {}


@dataclass(frozen=True)
class Grouping:
    source: str
    """Where the groups come from, in words that fit after `grouped by`."""
    numbers: Numbers
    """Each image's group, counted from 0."""
    names: Sequence[str]
    """Each image's group as the user wrote it; empty where that is not known."""


def identifies_subjects(column: str) -> bool:
    """Whether a column's name says that it tells patients, lesions or recordings apart."""
    name = " ".join(words(column))
    return bool(_SUBJECT_COLUMN.fullmatch(name) or _RECORDING_COLUMN.fullmatch(name))


def check_rule(rule: dict[str, object]) -> None:
    if set(rule) not in ({"folder"}, {"name"}):
        raise ValueError("write {folder: LEVEL}, {name: POSITION} or {name: PATTERN}")
    [(kind, value)] = rule.items()
    if not value or not isinstance(value, int if kind == "folder" else int | str):
        raise ValueError(f"give {kind} a position: 1 is the first, and -1 the last")
    if isinstance(value, str):
        try:
            re.compile(value)
        except re.error as error:
            raise ValueError(f"name is neither a position nor a regular expression ({error})") from error


def find_groups(rule: GroupRule, metadata: Metadata, labels: Numbers) -> Grouping | None:
    """The groups that a recipe's `split.group` stands for, or None if every image stands alone."""
    if rule == "none":
        return None
    if rule == "auto":
        return _by_default(metadata, labels)
    if isinstance(rule, dict):
        return _from_paths(*next(iter(rule.items())), metadata.names)
    for column, cells in metadata.columns.items():
        if column_key(column) == column_key(rule):
            return _grouping(column, cells)
    if rule == "folder":
        return _from_paths("folder", -1, metadata.names)
    others = "or use {folder: LEVEL}, {name: POSITION} or none"
    if not metadata.columns:
        raise InputError(f"split.group: the dataset has no column {rule!r}, nor any other: add one, {others}")
    raise InputError(f"split.group: no column {rule!r}: {suggestion(rule, metadata.columns)} ({others})")


def join_copies(grouping: Grouping, twins: Numbers, is_blank: Callable[[int], bool]) -> Grouping:
    """Make one group of any that share an image. A blank image, such as the first slice of a scan, joins none."""
    numbers = grouping.numbers
    copies = [int(index) for index in np.flatnonzero(numbers != numbers[twins]) if not is_blank(int(index))]
    if not copies:
        return grouping
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    links = coo_array((np.ones(len(copies)), (numbers[copies], numbers[twins[copies]])), shape=[numbers.max() + 1] * 2)
    joined = connected_components(links, directed=False)[1].astype(np.int64)
    return Grouping(grouping.source, joined[numbers], grouping.names)


def _grouping(source: str, cells: Sequence[str]) -> Grouping:
    """An image whose group is not known is a group of its own."""
    keys = {cell: label_key(whole_number(cell.strip())) for cell in set(cells)}
    unknown = {cell for cell, key in keys.items() if is_missing(key) or key in _UNKNOWN}
    numbers = _numbered(index if cell in unknown else keys[cell] for index, cell in enumerate(cells))
    return Grouping(source, numbers, ["" if cell in unknown else cell for cell in cells])


def _numbered(values: Iterable[Hashable]) -> Numbers:
    seen: dict[Hashable, int] = {}
    return np.array([seen.setdefault(value, len(seen)) for value in values], np.int64)


def _from_paths(kind: str, value: int | str, paths: Sequence[str]) -> Grouping:
    if not paths:
        raise InputError(f"split.group: the dataset's images have no {kind}s: name a column, or use none")
    if isinstance(value, str):
        source, cells = f"{value} in the file name", [_match(value, path.rpartition("/")[2]) for path in paths]
    elif kind == "folder":
        source = "the folder of each image" if value == -1 else f"folder level {value}"
        cells = [_at(path.split("/")[:-1], value) for path in paths]
    else:
        source = f"part {value} of the file name"
        cells = [_at(re.split(r"[-_. ]+", stem(path)), value) for path in paths]
    if lacking := [path for path, cell in zip(paths, cells, strict=True) if not cell]:
        raise InputError(f"split.group: {{{kind}: {value}}} finds nothing in {some(lacking)}: make it fit every image")
    return _grouping(source, cells)


def _at(pieces: list[str], position: int) -> str:
    return pieces[position - 1 if position > 0 else position] if abs(position) <= len(pieces) else ""


def _match(pattern: str | re.Pattern[str], text: str) -> str:
    """What the pattern's brackets capture, or all that it matches if it has none."""
    found = re.search(pattern, text)
    return ("_".join(filter(None, found.groups())) or found[0]) if found else ""


def _by_default(metadata: Metadata, labels: Numbers) -> Grouping | None:
    if GIVEN in metadata.columns:
        return _grouping("the dataset's own groups", metadata.columns[GIVEN])
    plain, doubtful = _candidates(metadata, labels)
    # Where lesions lie within patients, keeping each patient together keeps each lesion together as well.
    for candidate in plain:
        if all(_lies_within(other.numbers, candidate.numbers) for other in plain):
            return candidate
    if plain or doubtful:
        columns = " or ".join(each.source for each in plain or doubtful)
        raise InputError(
            f"{columns} may mark images of one subject, which must stay on one side of a split:"
            " set split.group to the column that does, or to none"
        )
    subjects = ["".join(words(_match(SUBJECT_IN_PATH, path))) for path in metadata.names]
    # Files numbered afresh in each class folder repeat a number between classes, but never within one.
    known = [(subject, label) for subject, label in zip(subjects, labels.tolist(), strict=False) if subject]
    if len(set(known)) < len(known) and len(known) > len(labels) / 2 and len(set(subjects)) > len(set(labels.tolist())):
        return _grouping(f"the subject in each path, such as {known[0][0]}", subjects)
    return None


def _candidates(metadata: Metadata, labels: Numbers) -> tuple[list[Grouping], list[Grouping]]:
    """The columns with repeated values that plainly identify subjects, and those that may."""
    plain, doubtful, classes = [], [], len(np.unique(labels))
    for column, cells in metadata.columns.items():
        name = " ".join(words(column))
        if not (identifies_subjects(column) or _OTHER_IDENTIFIER_COLUMN.fullmatch(name)):
            continue
        grouping = _grouping(column, cells)
        count = len(set(grouping.names) - {""})
        if grouping.numbers.max() + 1 == len(labels):
            continue
        if _SUBJECT_COLUMN.fullmatch(name):
            # A column called just `lesion` may hold the kind of lesion, or whether there is one.
            if count > classes or not re.fullmatch(_SUBJECTS, name):
                plain.append(grouping)
        elif _RECORDING_COLUMN.fullmatch(name) and count >= _FEWEST_RECORDINGS and count > classes:
            plain.append(grouping)
        elif count > classes and (count >= _FEWEST_RECORDINGS or _lies_within(grouping.numbers, labels)):
            doubtful.append(grouping)
    return plain, doubtful


def _lies_within(inner: Numbers, outer: Numbers) -> bool:
    """Whether all the images of each inner group have one outer group."""
    first = np.unique(inner, return_index=True)[1]
    return bool((outer[first][inner] == outer).all())
