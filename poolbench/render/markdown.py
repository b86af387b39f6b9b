"""Blocks as GitHub's Markdown."""

import re
from collections.abc import Iterable

from tabulate import tabulate

from poolbench.render.blocks import Block, Table, printable


def markdown(title: str, blocks: Iterable[Block]) -> str:
    parts = [f"## {escape(title)}", *(escape(block) if isinstance(block, str) else _table(block) for block in blocks)]
    return "\n\n".join(parts) + "\n"


def escape(text: str) -> str:
    """Text that makes no markup, link, mention or emoji."""
    text = re.sub(r"[\\`*_\[\]<>|~&$#]|^[-+=](?= |$)", r"\\\g<0>", printable(text).strip())
    text = re.sub(r"^(\d+)([.)] )", r"\1\\\2", text)
    # GitHub finds these after it has undone escapes, so an empty comment has to break them up.
    return re.sub(r"@(?=\w)|:(?=//|\w+:)|www(?=\.)|#(?=\d)", r"\g<0><!-- -->", text)


def _table(table: Table) -> str:
    rows = [[escape(cell) for cell in row] for row in table.rows]
    if table.leader is not None:
        rows[table.leader] = [cell and f"**{cell}**" for cell in rows[table.leader]]
    for row, column in table.bold:
        rows[row][column] = f"**{rows[row][column]}**"
    for (row, column), mark in table.marks.items():
        rows[row][column] += f" ({escape(mark)})"
    aligns = ["left" if align == "l" else "right" for align in table.aligns]
    grid = tabulate(rows, [escape(header) for header in table.headers], "pipe", colalign=aligns, disable_numparse=True)
    return "\n\n".join([*([f"### {escape(table.title)}"] if table.title else []), grid, *map(escape, table.notes)])
