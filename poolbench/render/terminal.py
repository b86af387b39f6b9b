"""Blocks on a terminal. Colour only repeats what the words say."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from poolbench.render.blocks import Aside, Block, Headline, Table, printable
from poolbench.render.wrapping import longest_word, narrowed, wrap

_COLOURS = {"better": "green", "worse": "red", "equivalent": "cyan", "PASSED:": "bold green", "FAILED:": "bold red"}
_GAP = "  "


def show(blocks: Iterable[Block], console: Console | None = None) -> None:
    console, blocks = console or Console(highlight=False), list(blocks)
    for place, block in enumerate(blocks):
        if isinstance(block, str):
            style = "bold" if isinstance(block, Headline) else "dim" if isinstance(block, Aside) else _colour(block)
            lines = _paragraph(block, style, console.width)
            if _ends_the_answer(blocks, place):
                lines.append(Text())
        else:
            lines = _paragraph(block.title, "bold", console.width) if block.title else []
            lines += _table(block, console.width)
            lines += [*(line for note in block.notes for line in _paragraph(note, "dim", console.width)), Text()]
        console.print(Text("\n").join(lines), soft_wrap=True)


def _ends_the_answer(blocks: Sequence[Block], place: int) -> bool:
    """The answer is a headline, with the aside that may follow it."""
    if isinstance(blocks[place], Headline):
        return not any(isinstance(each, Aside) for each in blocks[place + 1 : place + 2])
    return isinstance(blocks[place], Aside) and place > 0 and isinstance(blocks[place - 1], Headline)


def _colour(text: str) -> str:
    return _COLOURS.get(text.partition(" ")[0], "")


def _paragraph(text: str, style: str, room: int) -> list[Text]:
    return [Text(line, style) for line in wrap(printable(text), room, cell_len)]


def _table(table: Table, room: int) -> Iterator[Text]:
    """Nothing is cut off. If the words of the names leave no room, each row's first cell takes a line of its own."""
    grid = [[printable(cell) for cell in row] for row in (table.headers, *table.rows)]
    widths = _widths(grid, table.aligns, room)
    if stacked := not widths:
        widths = _widths([["", *row[1:]] for row in grid], table.aligns, room)
    for number, row in enumerate(grid, -1):
        style = "bold" if number in (-1, table.leader) else ""
        if not widths:  # so narrow that each cell needs a line
            named = [f"{header}: {cell}" for header, cell in zip(grid[0], row, strict=True) if cell and number >= 0]
            yield from (line for text in named for line in _paragraph(text, style, room))
            continue
        if stacked and row[0]:
            yield from _paragraph(row[0], style, room)
        yield from _row(["" if stacked else row[0], *row[1:]], widths, table.aligns, style, is_header=number < 0)
        if number < 0:
            yield Text("─" * (sum(widths) + len(_GAP) * (len(widths) - 1)))


def _row(cells: Sequence[str], widths: Sequence[int], aligns: str, style: str, is_header: bool) -> Iterator[Text]:
    columns = [wrap(cell, width, cell_len) for cell, width in zip(cells, widths, strict=True)]
    if is_header:
        columns = [[""] * (max(map(len, columns)) - len(lines)) + lines for lines in columns]
    for parts in zip_longest(*columns, fillvalue=""):
        texts = [Text(part, _colour(cell)) for part, cell in zip(parts, cells, strict=True)]
        for text, width, align in zip(texts, widths, aligns, strict=True):
            text.align("left" if align == "l" else "right", width)
        line = Text(_GAP, style).join(texts)
        line.rstrip()
        yield line


def _widths(grid: Sequence[Sequence[str]], aligns: str, room: int) -> list[int] | None:
    """Figures stay whole. Headers wrap first, then names between their words. None if that is not enough."""
    columns, room = list(zip(*grid, strict=True)), room - len(_GAP) * (len(aligns) - 1)
    whole = [max(map(cell_len, column)) for column in columns]
    below_header = [max([longest_word(header, cell_len), *map(cell_len, cells)]) for header, *cells in columns]
    least = [
        max(longest_word(cell, cell_len) for cell in set(column)) if align == "l" else width
        for column, align, width in zip(columns, aligns, below_header, strict=True)
    ]
    widths = narrowed(narrowed(whole, below_header, room, step=1), least, room, step=1)
    return list(map(int, widths)) if sum(widths) <= room else None
