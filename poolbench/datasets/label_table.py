"""Reads a CSV of file names and labels, as ISIC ships it and as spreadsheets save it."""

import csv
import io
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from poolbench.errors import Problems, suggestion
from poolbench.plugin import InputError

_FILE_COLUMNS = ("file", "filename", "file_name", "path", "image", "image_name", "image_id", "isic_id", "id")
_LABEL_COLUMNS = ("label", "class", "target", "benign_malignant", "dx", "diagnosis", "diagnosis_1", "category")
_ABSENT = {"", "na", "n/a", "#n/a", "nan", "null"}
_DELIMITERS = ",;\t|"


class Row(NamedTuple):
    line: int
    cells: list[str]


class Labelled(NamedTuple):
    path: Path
    label: str
    part: str
    """What the row's `split` column says, if there is one."""


def read_labels(table: Path, images: Sequence[Path], root: Path, label_column: str | None) -> list[Labelled]:
    """The labelled images. The column of file names is the one that names files among `images`."""
    index = _index(images, root)
    rows = _rows(table, index)
    start, file = next(
        (number, column)
        for number, row in enumerate(rows)
        if (column := _file_column(row, rows[number - 1] if number else None, index)) is not None
    )
    width = len(rows[start].cells)
    # Above the first file that exists lie titles, then the header, then any rows whose files are missing.
    wide = [number for number in range(start) if sum(map(bool, rows[number].cells)) > 1]
    known = [number for number in wide if _holds_names(rows[number], label_column)]
    heading = known[-1] if known else wide[0] if wide else None
    header = [cell.strip() for cell in rows[heading].cells] if heading is not None else [""] * width
    body = [Row(row.line, row.cells + [""] * len(header)) for row in rows[start if heading is None else heading + 1 :]]
    columns = _label_columns(table, header, body, file, label_column)
    split = next((column for column, name in enumerate(header) if _key(name) == "split"), None)

    problems, found = Problems(), dict[Path, Labelled]()
    spellings: dict[str, str] = {}
    for line, cells in body:
        with problems.at(f"{table.name}:{line}"):
            if any(cells[len(header) :]):
                raise InputError("the row has more cells than the header: put quotes around text with a separator")
            matches = index.get(_file_key(cells[file]), [])
            if len(matches) != 1:
                raise InputError(f"{len(matches) or 'no'} images under {root} are named {cells[file]!r}")
            label = _label(cells, columns, header)
            label = spellings.setdefault(_spelling(label), label)
            entry = Labelled(matches[0], label, "" if split is None else cells[split] or "(empty)")
            if found.setdefault(entry.path, entry) != entry:
                raise InputError(f"{cells[file]} is listed before with another label or split")
    problems.stop_if_any()
    return sorted(found.values())


def _key(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def _file_key(name: str) -> str:
    return name.replace("\\", "/").removeprefix("./").casefold()


def _index(images: Sequence[Path], root: Path) -> dict[str, list[Path]]:
    """The images by every way of naming them: with or without folders and suffix."""
    index = defaultdict(list)
    for path in images:
        parts = path.relative_to(root.parent).parts
        for name in ["/".join(parts[skip:]) for skip in range(len(parts))] + [str(path)]:
            index[_file_key(name)].append(path)
            index[_file_key(name.removesuffix(path.suffix))].append(path)
    return index


def _rows(table: Path, index: dict[str, list[Path]]) -> list[Row]:
    """The rows that hold anything, split by the separator under which most cells name a file."""
    try:
        text = table.read_text(encoding="utf-8-sig")
        readings = []
        for delimiter in _DELIMITERS:
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
            rows = [Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
            readings.append([row for row in rows if any(row.cells)])
    except UnicodeDecodeError as error:
        raise InputError(f'{table} is not UTF-8: save it as "CSV UTF-8"') from error
    except (OSError, csv.Error) as error:
        raise InputError(f"cannot read {table}: {error}") from error
    scores = [sum(_file_key(cell) in index for row in rows for cell in row.cells) for rows in readings]
    if not max(scores):
        raise InputError(f"no cell in {table} names an image in the dataset's folder")
    return readings[scores.index(max(scores))]


def _holds_names(row: Row, label_column: str | None) -> bool:
    return any(_key(cell) in (*_FILE_COLUMNS, *_LABEL_COLUMNS, _key(label_column or "label")) for cell in row.cells)


def _file_column(row: Row, above: Row | None, index: dict[str, list[Path]]) -> int | None:
    """With files called 0.png, 1.png, … a label or a row number also names a file: the header then decides."""
    columns = [column for column, cell in enumerate(row.cells) if _file_key(cell) in index]
    names = dict(enumerate(map(_key, above.cells))) if above else {}
    columns.sort(key=lambda column: (row.cells[column].isdigit(), names.get(column) not in _FILE_COLUMNS))
    return columns[0] if columns else None


def _label_columns(table: Path, header: list[str], body: list[Row], file: int, wanted: str | None) -> list[int]:
    """One column of labels, or several one-hot columns."""
    keys = [_key(name) for name in header]
    if wanted is not None:
        if _key(wanted) not in keys:
            raise InputError(f"{table.name} has no column {wanted!r}: {suggestion(wanted, filter(None, header))}")
        return [keys.index(_key(wanted))]
    others = [
        column
        for column, key in enumerate(keys)
        if column != file and key != "split" and (key or any(row.cells[column] for row in body))
    ]
    named = [column for column in others if keys[column] in _LABEL_COLUMNS]
    if len(named or others) == 1:
        return named or others
    if others and not named and all(_number(row.cells[column]) in ("0", "1") for row in body for column in others):
        return others
    choices = ", ".join(header[column] or f"column {column + 1}" for column in named or others)
    raise InputError(f"{table.name}: cannot tell which column holds the labels: set label_column (found: {choices})")


def _number(cell: str) -> str:
    """`1.0`, `1,00` and `1.00E+00` → `1`."""
    return re.sub(r"(?i)^(-?\d+)[.,]0+(e[+-]?0+)?$", r"\1", cell)


def _spelling(label: str) -> str:
    """`Benign` and `benign.` are one class; the letters `A` and `a` are two."""
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".") if len(label) > 1 else label


def _label(cells: list[str], columns: list[int], header: list[str]) -> str:
    if len(columns) > 1:
        marked = [header[column] for column in columns if _number(cells[column]) == "1"]
        if len(marked) != 1:
            raise InputError(f"{len(marked)} classes are marked 1: mark exactly one, or set label_column")
        return marked[0]
    if cells[columns[0]].casefold() in _ABSENT:
        raise InputError("the label is missing: fill it in or remove the row")
    return " ".join(_number(cells[columns[0]]).split())
