"""Reads a table of file names and labels, as ISIC ships it, as spreadsheets save it, or as lines of `path label`."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from poolbench.datasets.image_files import SUFFIXES
from poolbench.datasets.label_columns import LABEL_COLUMNS, label_columns, mark
from poolbench.datasets.layout import Labelled
from poolbench.datasets.spelling import PartName, column_key, composed, is_missing, label_key, part_named, whole_number
from poolbench.errors import InputError

_FILE_COLUMNS = ("file", "filename", "file_name", "path", "image", "image_name", "image_id", "isic_id", "id")
_DELIMITERS = ",;\t|"
_PATH_FIRST = re.compile(rf"(?i)(.*?(?:{'|'.join(map(re.escape, SUFFIXES))})|\S+)\s+(.*)")
_SAMPLE_ROWS = 1000


class Row(NamedTuple):
    line: int
    cells: list[str]


class ImageIndex:
    """The images under a folder, by every way of naming them: with or without folders and suffix."""

    def __init__(self, root: Path, images: Sequence[str], masks: Collection[str]) -> None:
        self.root, self.images, self._masks = root, images, masks
        self._by_file: dict[str, list[tuple[str, str]]] = defaultdict(list)
        self._by_path: dict[str, list[tuple[str, str]]] = defaultdict(list)
        prefix = _file_key(root.as_posix())
        for name in images:
            path = f"/{prefix}/{_file_key(name)}"
            for spelling in (path, path.rpartition(".")[0]):
                *_, folder, file = spelling.rsplit("/", 2)
                self._by_file[file].append((spelling, name))
                self._by_path[f"{folder}/{file}"].append((spelling, name))

    def find(self, cell: str) -> list[str]:
        key = _file_key(cell)
        if "/" in key:
            found = [
                name for path, name in self._by_path.get("/".join(key.split("/")[-2:]), ()) if path.endswith(f"/{key}")
            ]
        else:
            found = [name for _, name in self._by_file.get(key, ())]
        if len(found) > 1:
            whole = [name for name in found if _file_key(name) == key]
            return whole or [name for name in found if name not in self._masks]
        return found


def read_labels(
    tables: Mapping[PartName, Path], index: ImageIndex, label_column: str | None
) -> tuple[list[Labelled], list[str]]:
    """The labelled images in the order of the index, and notes on them."""
    reader = _Reader(index, label_column)
    for part, table in tables.items():
        reader.read(table, part if len(tables) > 1 else None)
    if reader.faults:
        raise InputError(*(_one_message(cause, rows) for cause, rows in reader.faults.items()))
    return [reader.found[name] for name in index.images if name in reader.found], list(reader.notes)


def _one_message(remedy: str, rows: list[str]) -> str:
    rest = len(rows) - 1
    return rows[0] + (f" (and so in {rest:,} more {'row' if rest == 1 else 'rows'})" if rest else "") + f": {remedy}"


class _Reader:
    def __init__(self, index: ImageIndex, label_column: str | None) -> None:
        self._index, self._label_column = index, label_column
        self._spellings: dict[str, str] = {}
        self.found: dict[str, Labelled] = {}
        self.faults: dict[str, list[str]] = defaultdict(list)
        """What is wrong in which rows, by remedy."""
        self.notes: dict[str, None] = {}

    def read(self, path: Path, part: PartName | None) -> None:
        """Add a table's rows. Without `part`, each row's part comes from a column or from its image's folder."""
        rows, files, columns = _read_table(path, self._index, self._label_column)
        split = next((name for name, cells in columns.items() if _holds_parts(name, cells)), None)
        splits = columns.pop(split) if split else None
        try:
            chosen = label_columns(columns, self._label_column)
        except InputError as error:
            raise InputError(f"{path.name}: {error}") from None
        marks = {name: columns.pop(name) for name in chosen}
        entries = []
        for number, (row, cell) in enumerate(zip(rows, files, strict=True)):
            try:
                if row.cells:
                    raise InputError(
                        "the row has more cells than the header", "put quotes around text with a separator"
                    )
                stated = part or (_part_in(splits[number]) if splits else None)
                name = self._image(cell, stated or part_named(path.stem))
                label = self._label({column: cells[number] for column, cells in marks.items()}, name)
                own = stated or _part_of_folder(name, label)
                if label:
                    cells = {column: cells[number] for column, cells in columns.items()}
                    entries.append((row.line, Labelled(name, label, own, cells=cells)))
                elif own == "test":
                    self.notes["left out the test images that have no label"] = None
                else:
                    raise InputError("the label is missing", "fill it in or remove the row")
            except InputError as error:
                self.faults[error.args[1]].append(f"{path.name}:{row.line}: {error.args[0]}")
        if not chosen and not self.faults and len({entry.label for _, entry in entries}) < 2:
            raise InputError(f"{path.name} has no column of labels: add one")
        # Folders make a split only if one of them is for training.
        pooled = not (part or splits) and all(entry.part != "train" for _, entry in entries)
        for line, entry in entries:
            entry = entry._replace(part="train") if pooled else entry
            if self.found.setdefault(entry.name, entry)[:3] != entry[:3]:
                fault = f"{path.name}:{line}: {entry.name} is listed before with another label or split"
                self.faults["list each image once"].append(fault)

    def _image(self, cell: str, part: PartName | None) -> str:
        if not cell:
            raise InputError("the row names no file", "name one or remove the row")
        found = self._index.find(cell)
        if len(found) > 1 and part:  # train/0.png and test/0.png
            found = [name for name in found if _part_of_folder(name, "") == part] or found
        if not found:
            raise InputError(f"no images under {self._index.root} are named {cell!r}", "add them or remove the rows")
        if len(found) > 1:
            raise InputError(f"{cell!r} may be {found[0]} or {found[1]}", "write the folder and the suffix as well")
        return found[0]

    def _label(self, cells: dict[str, str], image: str) -> str:
        """Empty if the label is missing."""
        if not cells:
            return composed(["", *image.split("/")][-2]) or "unknown"
        if len(cells) > 1:
            if unclear := [column for column, cell in cells.items() if mark(cell) is None]:
                raise InputError(f"{unclear[0]} is {cells[unclear[0]] or 'empty'}", "write 0 or 1")
            marked = [column for column, cell in cells.items() if mark(cell)]
            if len(marked) > 1:
                raise InputError(f"{' and '.join(marked)} are marked 1", "mark one class at most, or set label_column")
            if marked:
                return marked[0]
            rest = "none" if "none" not in map(label_key, cells) else "none of the columns"
            self.notes[f"the rows that are 0 in every label column are the class {rest!r}"] = None
            return rest
        [cell] = cells.values()
        label = "" if is_missing(cell) else " ".join(whole_number(composed(cell).strip("\0")).split())
        return self._spellings.setdefault(label_key(label), label)


def _holds_parts(column: str, cells: Sequence[str]) -> bool:
    parts = set(map(part_named, set(cells)))
    return column_key(column) == "split" or ("train" in parts and None not in parts)


def _part_in(cell: str) -> PartName:
    if part := part_named(cell):
        return part
    raise InputError(f"the split is {cell or 'empty'}", "use train, val or test, or rename the column")


def _part_of_folder(image: str, label: str) -> PartName:
    parts = (part_named(folder) for folder in image.split("/")[:-1] if label_key(folder) != label_key(label))
    return next(filter(None, parts), "train")


def _file_key(name: str) -> str:
    return composed(name).replace("\\", "/").removeprefix("./").strip("/").casefold()


def _read_table(
    path: Path, index: ImageIndex, label_column: str | None
) -> tuple[list[Row], list[str], dict[str, list[str]]]:
    """The rows with any cells that they have beyond the header, the column of file names, and the other columns."""
    rows = _rows(path, index)
    start, file = next(
        (number, column)
        for number, row in enumerate(rows)
        if (column := _file_column(row, rows[number - 1] if number else None, index)) is not None
    )
    # Above the first file that exists lie titles, then the header, then any rows whose files are missing.
    wide = [number for number in range(start) if sum(map(bool, rows[number].cells)) > 1]
    known = [number for number in wide if _holds_names(rows[number], label_column)]
    unknown = [
        number for number in wide if not any(Path(cell).suffix.lower() in SUFFIXES for cell in rows[number].cells)
    ]
    heading = known[-1] if known else unknown[0] if unknown else None
    header = [""] * len(rows[start].cells) if heading is None else rows[heading].cells
    body = rows[min([start, *wide]) if heading is None else heading + 1 :]
    columns: dict[str, list[str]] = {}
    for number, name in enumerate(header):
        cells = [row.cells[number] if row.cells[number:] else "" for row in body]
        if number != file and (name or any(cells)):
            columns[composed(name) if name and name not in columns else f"column {number + 1}"] = cells
    files = [row.cells[file] if row.cells[file:] else "" for row in body]
    return [Row(row.line, list(filter(None, row.cells[len(header) :]))) for row in body], files, columns


def _rows(table: Path, index: ImageIndex) -> list[Row]:
    """The rows that hold anything, split by the separator under which most cells name a file."""
    try:
        text = table.read_text(encoding="utf-8-sig")
        readings = [*(_delimited(text, delimiter) for delimiter in _DELIMITERS), _spaced(text)]
    except UnicodeDecodeError as error:
        raise InputError(f'{table} is not UTF-8: save it as "CSV UTF-8"') from error
    except (OSError, csv.Error) as error:
        raise InputError(f"cannot read {table}: {error}") from error
    for step in (len(readings[0]) // _SAMPLE_ROWS + 1, 1):
        scores = [sum(any(map(index.find, row.cells)) for row in rows[::step]) for rows in readings]
        if max(scores):
            return readings[scores.index(max(scores))]
    raise InputError(f"no cell in {table} names an image under {index.root}, such as {index.images[0]}: check path")


def _delimited(text: str, delimiter: str) -> list[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    rows = (Row(reader.line_num, [cell.strip() for cell in cells]) for cells in reader)
    return [row for row in rows if any(row.cells)]


def _spaced(text: str) -> list[Row]:
    """Lines of `path label`. A path with a suffix may hold spaces; so may labels, if they differ in their number."""
    lines = [(number, line.strip()) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    rows = [Row(number, [*found.groups()] if (found := _PATH_FIRST.match(line)) else [line]) for number, line in lines]
    if len({len(row.cells[1].split()) for row in rows if row.cells[1:]}) > 1:
        return rows
    return [Row(row.line, [row.cells[0], *"".join(row.cells[1:]).split()]) for row in rows]


def _holds_names(row: Row, label_column: str | None) -> bool:
    names = (*_FILE_COLUMNS, *LABEL_COLUMNS, column_key(label_column or "label"))
    return any(column_key(cell) in names for cell in row.cells)


def _file_column(row: Row, above: Row | None, index: ImageIndex) -> int | None:
    """With files called 0.png, 1.png, … a label or a row number also names a file: the header then decides."""
    columns = [column for column, cell in enumerate(row.cells) if index.find(cell)]
    names = dict(enumerate(map(column_key, above.cells))) if above else {}
    columns.sort(key=lambda column: (row.cells[column].isdigit(), names.get(column) not in _FILE_COLUMNS))
    return columns[0] if columns else None
