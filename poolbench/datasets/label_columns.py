"""Decides which columns of a table hold the labels."""

import re
from collections.abc import Mapping, Sequence

from poolbench.datasets.groups import identifies_subjects
from poolbench.datasets.spelling import column_key, is_missing, some, whole_number, words
from poolbench.errors import InputError, suggestion

LABEL_COLUMNS = ("label", "class", "target", "benign_malignant", "dx", "diagnosis", "diagnosis_1", "category")

_QUANTITY = re.compile(r"(?i)[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?( ?(%|[mcµ]?m|k?g|ml|px|y|yrs?|years?))?")
_MEASURES = {
    *("age", "area", "bmi", "depth", "diameter", "duration", "height", "length", "mass", "price", "size"),
    *("temperature", "thickness", "time", "volume", "weight", "width", "year", "years", "months", "mm", "cm", "kg"),
}
_FEW_VALUES = 10
"""So few different numbers may well be grades or codes."""


def label_columns(columns: Mapping[str, Sequence[str]], wanted: str | None) -> list[str]:
    """One column of labels, or several one-hot columns, or none if the table says nothing of classes."""
    if wanted is not None:
        by_key = {column_key(name): name for name in columns}
        names = [wanted] if column_key(wanted) in by_key else wanted.split(",")
        if unknown := [name for name in names if column_key(name) not in by_key]:
            raise InputError(f"no column {unknown[0]!r}: {suggestion(unknown[0], columns)}")
        chosen = [by_key[column_key(name)] for name in names]
        if _holds_measurements(chosen[0], columns[chosen[0]], chosen=True):
            raise InputError(f"{_as_measurements(chosen[0], columns)}: add a column that sorts them into classes")
        return chosen
    named = [name for name in columns if column_key(name) in LABEL_COLUMNS]
    others = [name for name, cells in columns.items() if not _is_bookkeeping(name, cells)]
    if len(others) > 1 and not named and all(_holds_marks(columns[name]) for name in others):
        return others
    if len(candidates := named or others) > 1:
        raise InputError(f"cannot tell which column holds the labels: set label_column (found: {some(candidates, 12)})")
    if candidates and _holds_measurements(candidates[0], columns[candidates[0]], chosen=False):
        raise InputError(f"{_as_measurements(candidates[0], columns)}: set label_column to a column of classes")
    return candidates


def mark(cell: str) -> bool | None:
    """Whether a cell of a one-hot column is 1. None if it is not 0 either."""
    try:
        return {0.0: False, 1.0: True}.get(float(cell.replace(",", ".")))
    except ValueError:
        return None


def _holds_marks(cells: Sequence[str]) -> bool:
    """A few other cells are faults of their rows."""
    return sum(mark(cell) is not None for cell in cells) >= 0.9 * len(cells)


def _is_bookkeeping(name: str, cells: Sequence[str]) -> bool:
    """Whether a column holds subjects, folds or row numbers."""
    if identifies_subjects(name) and (
        len(words(name)) > 1 or len(set(cells)) > _FEW_VALUES or words(name) != ["lesion"]
    ):
        return True
    numbers_rows = len(cells) > _FEW_VALUES and len(set(cells)) == len(cells) and all(map(str.isdecimal, cells))
    return column_key(name) in ("fold", "kfold") or (numbers_rows and bool({"id", "index", "column"} & {*words(name)}))


def _holds_measurements(name: str, cells: Sequence[str], chosen: bool) -> bool:
    """A column that the user has chosen is refused only if it has too many values to be classes."""
    values = {whole_number(cell) for cell in set(cells) if not is_missing(cell)}
    if not values or sum(bool(_QUANTITY.fullmatch(value)) for value in values) < 0.9 * len(values):
        return False
    whole, many = all(re.fullmatch(r"-?\d+", value) for value in values), len(values) > _FEW_VALUES
    measure = bool(_MEASURES & {*words(name)}) and not {"class", "group", "label", "grade"} & {*words(name)}
    if many and (measure or not whole or len(values) > len(cells) / 2):
        return True
    if chosen:
        return False
    if not whole or (measure and values != {"0", "1"}):
        return True
    # Class numbers count up from 0 or 1, unless the column's name vouches for other codes.
    numbers = sorted(map(int, values))
    counts_up = numbers[0] in (0, 1) and numbers[-1] <= len(numbers)
    return many and not counts_up and not {*LABEL_COLUMNS, "id"} & {*words(name)}


def _as_measurements(name: str, columns: Mapping[str, Sequence[str]]) -> str:
    return f"{name} holds measurements ({some(list(dict.fromkeys(columns[name])))}), not classes"
