"""What every format is made from: sentences and tables of plain text. Each format does its own escaping."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Table:
    title: str
    headers: list[str]
    rows: list[list[str]]
    aligns: str
    """`l` or `r` for each column."""
    leader: int | None = None
    """The row to emphasise."""
    notes: list[str] = field(default_factory=list)
    bold: frozenset[tuple[int, int]] = frozenset()
    """Cells to emphasise, by row and column."""
    marks: Mapping[tuple[int, int], str] = field(default_factory=dict)
    """Signs that follow a cell's text."""
    rules: frozenset[int] = frozenset()
    """The rows that start a new part."""


class Headline(str):
    """The answer, which a format may set apart from the other sentences."""

    __slots__ = ()


class Aside(str):
    """A line on how to read the rest, which a format may play down."""

    __slots__ = ()


Block = Table | str


def printable(text: str) -> str:
    """One line, without the control characters that a terminal would obey or XML would refuse."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufffe\uffff]", " ", text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(words: list[str], conjunction: str = "and") -> str:
    return f" {conjunction} ".join([", ".join(words[:-1]), words[-1]] if len(words) > 1 else words)
