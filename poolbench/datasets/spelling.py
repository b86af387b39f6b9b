"""The ways in which people write one name, number or missing value."""

import re
import unicodedata
from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

PartName = Literal["train", "validation", "test"]
PARTS: tuple[PartName, ...] = ("train", "validation", "test")

_PART_WORDS: dict[PartName, str] = {
    "train": "train|training|trainval|trn",
    "validation": "val|valid|validation|validate|validating|dev",
    "test": "test|testing|tst|holdout|heldout",
}
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null"}


def composed(text: str) -> str:
    """With each accent joined to its letter. macOS stores them apart in file names."""
    return unicodedata.normalize("NFC", text)


def words(name: str) -> list[str]:
    """`PatientID`, `patient_id` and `Patient ID` → `patient`, `id`. A number is a word of its own."""
    return re.findall(r"[^\W\d_]+|\d+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", composed(name)).casefold())


def stem(path: str) -> str:
    """`a/b.c.png` → `b.c`."""
    name = path.rpartition("/")[2]
    return name.rpartition(".")[0] or name


@lru_cache(maxsize=1024)
def part_named(name: str) -> PartName | None:
    """The part that a name such as `seg_train`, `TestSet` or `val2017` stands for, if it is just one."""
    found = [
        part
        for part, spellings in _PART_WORDS.items()
        if any(re.fullmatch(rf"({spellings})(set|data|dataset|images|imgs)?", word) for word in words(name))
    ]
    return "train" if found == ["train", "validation"] else found[0] if len(found) == 1 else None


def column_key(name: str) -> str:
    """`File Name` → `file_name`."""
    return re.sub(r"[\s-]+", "_", composed(name).strip().casefold())


def whole_number(cell: str) -> str:
    """`1.0`, `1,00` and `1.00E+00` → `1`. Any other text stays as it is."""
    return re.sub(r"(?i)^(-?\d+)[.,]0+(e[+-]?0+)?$", r"\1", cell)


def label_key(label: str) -> str:
    """`Benign` and `benign.` are one class; the letters `A` and `a` are two."""
    label = unicodedata.normalize("NFKC", label)
    return label.casefold().rstrip(".") if len(label) > 1 else label


def is_missing(cell: str) -> bool:
    return cell.casefold() in _MISSING


def some(names: Sequence[str], most: int = 3) -> str:
    """The first few names, for a message: `a, b, c and 7 more`."""
    rest = len(names) - most
    return ", ".join(names[:most]) + (f" and {rest:,} more" if rest > 0 else "")
