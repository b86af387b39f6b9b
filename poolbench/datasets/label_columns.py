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
        chosen = [name for name in columns if column_key(name) == column_key(wanted)]
        if not chosen:
            raise InputError(f"no column {wanted!r}: {suggestion(wanted, columns)}")
        if _holds_measurements(chosen[0], columns[chosen[0]], chosen=True):
            raise InputError(f"{_as_measurements(chosen[0], columns)}: add a column that sorts them into classes")
        return chosen[:1]
    named = [name for name in columns if column_key(name) in LABEL_COLUMNS]
    others = [name for name, cells in columns.items() if not _is_bookkeeping(name, cells)]
    if (
        len(others) > 1
        and not named
        and all(set(map(whole_number, set(columns[name]))) <= {"0", "1"} for name in others)
    ):
        return others
    if len(candidates := named or others) > 1:
        raise InputError(f"cannot tell which column holds the labels: set label_column (found: {some(candidates, 12)})")
    if candidates and _holds_measurements(candidates[0], columns[candidates[0]], chosen=False):
        raise InputError(f"{_as_measurements(candidates[0], columns)}: set label_column to a column of classes")
    return candidates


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
