"""Blocks on a terminal. Colour only repeats what the words say."""

from collections.abc import Iterable

import rich.table
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from poolbench.render.blocks import Block, Headline, Table, printable

_COLOURS = {"better": "green", "worse": "red", "equivalent": "cyan", "PASSED:": "bold green", "FAILED:": "bold red"}
_GAP = 2
_NARROWEST = 10


def show(blocks: Iterable[Block], console: Console | None = None) -> None:
    console = console or Console(highlight=False)
    for block in blocks:
        if isinstance(block, Headline):
            console.print(Text(printable(block), "bold"), end="\n\n")
            continue
        if isinstance(block, str):
            console.print(_text(block))
            continue
        if block.title:
            console.print(Text(printable(block.title), "bold"))
        console.print(_table(block, console.width))
        for note in block.notes:
            console.print(Text(printable(note), "dim"))
        console.print()


def _text(text: str) -> Text:
    return Text(printable(text), _COLOURS.get(text.partition(" ")[0], ""))


def _table(table: Table, room: int) -> rich.table.Table:
    shown = rich.table.Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, _GAP - 1, 0, 0), pad_edge=False)
    for header, align, width in zip(table.headers, table.aligns, _widths(table, room), strict=True):
        shown.add_column(
            Text(printable(header)), justify="left" if align == "l" else "right", width=width, overflow="fold"
        )
    for number, row in enumerate(table.rows):
        shown.add_row(*map(_text, row), style="bold" if number == table.leader else None)
    return shown


def _widths(table: Table, room: int) -> list[int]:
    """Figures stay whole. Headers wrap first, then the widest column of words, and nothing is cut off."""
    cells = [max((cell_len(row[column]) for row in table.rows), default=1) for column in range(len(table.headers))]
    widths = [max(width, cell_len(header)) for width, header in zip(cells, table.headers, strict=True)]
    room -= _GAP * (len(widths) - 1)
    if sum(widths) > room:
        widths = [
            max(width, *map(cell_len, header.split(" "))) for width, header in zip(cells, table.headers, strict=True)
        ]
    words = [column for column, align in enumerate(table.aligns) if align == "l"]
    while sum(widths) > room and widths[widest := max(words, key=widths.__getitem__)] > _NARROWEST:
        widths[widest] -= 1
    return widths
