"""Breaks names into lines between their words, for tables that must fit a terminal or a page."""

import re
from collections.abc import Callable, Iterable, Sequence

Measure = Callable[[str], float]


def words(text: str) -> list[str]:
    """The pieces that stay whole: `alpha(k=2, x=3)` gives `alpha(`, `k=2, ` and `x=3)`."""
    return re.split(r"(?<=[ /])(?=\S)|(?<=[^ (]\()(?!\))|(?<=,)(?=[^ \d])", text)


def longest_word(text: str, measure: Measure) -> float:
    return max(measure(word.rstrip()) for word in words(text))


def wrap(text: str, width: float, measure: Measure) -> list[str]:
    """At spaces if that will do, else between words. Only a word that is wider than a whole line is itself broken."""
    if measure(text) <= width:
        return [text]

    def divided(pieces: Iterable[str], divide: Callable[[str], Iterable[str]]) -> list[str]:
        return [part for piece in pieces for part in ([piece] if measure(piece.rstrip()) <= width else divide(piece))]

    lines = [""]
    for piece in divided(divided(re.split(r"(?<= )(?=\S)", text), words), list):
        if lines[-1] and measure((lines[-1] + piece).rstrip()) > width:
            lines.append("")
        lines[-1] += piece
    return [line.rstrip() for line in lines]


def narrowed(widths: Sequence[float], least: Sequence[float], room: float, step: float) -> list[float]:
    """Take from the widest column that can give, until all fit in `room` or each is at its `least`."""
    result = list(widths)
    while (excess := sum(result) - room) > 0:
        if not (able := [column for column, width in enumerate(result) if width > least[column]]):
            break
        widest = max(able, key=result.__getitem__)
        result[widest] = max(result[widest] - max(step, excess // (4 * len(able))), least[widest])
    return result
