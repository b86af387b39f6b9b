"""Lays a table out as booktabs floats that fit the column or the page of a usual paper.

Widths are worked out here, so the result is plain LaTeX that an author can edit and that needs only booktabs.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, zip_longest
from typing import NamedTuple

from poolbench.render.blocks import Table
from poolbench.render.latex_text import escape, prose, width
from poolbench.render.wrapping import longest_word, narrowed, wrap


class _Frame(NamedTuple):
    environment: str
    size: str
    room: float
    """In ems of that size: the least over the article class at 10 to 12 pt, IEEE, ACL and LNCS."""


_FRAMES = (
    _Frame("table", r"\footnotesize", 22.5),
    _Frame("table", r"\scriptsize", 25.5),
    _Frame("table*", r"\footnotesize", 37),
    _Frame("table*", r"\scriptsize", 42),
)
"""The first that a table fits is used. On a page of one column, `table*` is the same as `table`."""

_GAP = 0.8
"""Between columns, in ems."""
_BOLD, _RAISED = 1.18, 0.9
"""How much wider bold text and superscripts are."""
_WIDEST_WORD = 12
"""A longer word in a name is broken if the table would not fit otherwise."""
_LINES_A_FLOAT = 34


@dataclass(frozen=True)
class _Cell:
    text: str
    bold: bool = False
    mark: str = ""
    mark_below: bool = False

    def measure(self, text: str) -> float:
        return width(text) * (_BOLD if self.bold else 1)

    def lines(self, room: float) -> list[str]:
        lines = [escape(line) for line in wrap(self.text, room, self.measure)]
        lines = [f"\\textbf{{{line}}}" if self.bold and line else line for line in lines]
        mark = "".join(_MARKS.get(char, escape(char)) for char in self.mark)
        if mark and self.mark_below:
            return [*lines, f"\\textsuperscript{{{mark}}}"]
        return [*lines[:-1], lines[-1] + f"\\rlap{{\\textsuperscript{{{mark}}}}}" * bool(mark)]


_MARKS = {"+": "$+$", "=": "$=$"}


class _Column:
    """The header comes first among its cells. Marks hang into a margin, so that the figures stay aligned."""

    def __init__(self, table: Table, index: int, marks_below: bool) -> None:
        self.align, self.cells = table.aligns[index], [_Cell(table.headers[index])]
        for number, row in enumerate(table.rows):
            text = row[index] if self.align == "l" else row[index].replace("-", "−")
            is_bold = number == table.leader or (number, index) in table.bold
            self.cells.append(_Cell(text, is_bold, table.marks.get((number, index), ""), marks_below))
        marks = max(width(cell.mark) for cell in self.cells) * _RAISED
        self.margin = 0 if marks_below else marks
        self.whole = max(marks, *(cell.measure(cell.text) for cell in self.cells))
        words = [min(longest_word(cell.text, cell.measure), _WIDEST_WORD) for cell in self.cells]
        self.below_header = max([marks, words[0], *(cell.measure(cell.text) for cell in self.cells[1:])])
        self.least = max(words) if self.align == "l" else self.below_header

    @property
    def specification(self) -> str:
        return self.align + f"@{{\\hspace{{{self.margin + _GAP:.1f}em}}}}" * bool(self.margin)


def floats(table: Table, label: str) -> Iterator[str]:
    """One float, or several if the table is too wide or too long for a page. Each repeats the first column."""
    numbers = count(1)
    for columns in _column_groups(table):
        frame, widths = _fit(columns)
        header, *body = (
            [each.cells[row].lines(room) for each, room in zip(columns, widths, strict=True)]
            for row in range(len(table.rows) + 1)
        )
        head = _lines([[""] * (max(map(len, header)) - len(lines)) + lines for lines in header])
        pages: list[list[str]] = [[]]
        for number, row in enumerate(map(_lines, body)):
            if pages[-1] and len(pages[-1]) + len(row) > _LINES_A_FLOAT:
                pages.append([])
            pages[-1] += [r"\midrule"] * (number in table.rules and bool(pages[-1])) + row
        for page in pages:
            number = next(numbers)
            caption = table.title.rstrip(".") + " (continued)" * (number > 1)
            notes = " ".join(f"{prose(note.rstrip('.'))}." for note in table.notes if number == 1)
            yield "\n".join(
                [
                    f"\\begin{{{frame.environment}}}[{'tp' if frame.environment == 'table*' else 'htbp'}]",
                    f"\\caption{{{prose(caption)}.{f' {notes}' * bool(notes)}}}",
                    f"\\label{{tab:{label}{f'-part-{number}' * (number > 1)}}}",
                    f"\\smallskip\\centering{frame.size}\\setlength{{\\tabcolsep}}{{{_GAP / 2}em}}",
                    f"\\begin{{tabular}}{{@{{}}{''.join(each.specification for each in columns)}@{{}}}}",
                    *(r"\toprule", *head, r"\midrule", *page, r"\bottomrule"),
                    r"\end{tabular}",
                    f"\\end{{{frame.environment}}}",
                ]
            )


def slug(text: str) -> str:
    """For a label."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower())[:60].strip("-")


def _lines(cells: Sequence[Sequence[str]]) -> list[str]:
    return [" & ".join(parts) + r" \\" for parts in zip_longest(*cells, fillvalue="")]


def _room(columns: Sequence[_Column], frame: _Frame) -> float:
    """For the text itself."""
    gaps = len(columns) - (0 if columns[-1].margin else 1)
    return frame.room - _GAP * gaps - sum(column.margin for column in columns)


def _column_groups(table: Table) -> list[list[_Column]]:
    """Marks go below their figures if that takes fewer floats."""
    layouts = ([_Column(table, index, below) for index in range(len(table.headers))] for below in (False, True))
    return min(map(_grouped, layouts), key=len)


def _grouped(columns: list[_Column]) -> list[list[_Column]]:
    groups = [columns[:2]]
    for column in columns[2:]:
        if sum(each.least for each in [*groups[-1], column]) <= _room([*groups[-1], column], _FRAMES[-1]):
            groups[-1].append(column)
        else:
            groups.append([columns[0], column])
    return groups


def _fit(columns: Sequence[_Column]) -> tuple[_Frame, list[float]]:
    """Headers may wrap in any frame, and names only once the widest frame is full."""
    below_header = [column.below_header for column in columns]
    frame = next((frame for frame in _FRAMES if sum(below_header) <= _room(columns, frame)), _FRAMES[-1])
    widths = [column.whole for column in columns]
    for least in (below_header, [column.least for column in columns]):
        widths = narrowed(widths, least, _room(columns, frame), step=0.25)
    return frame, widths
