"""Plain text as LaTeX, and how wide it will be set."""

import re
import unicodedata
from functools import cache

from poolbench.render.blocks import printable

_SPECIAL = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},  # a row that starts with one would be read as part of `\\`
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": "$<$", ">": "$>$", "±": r"$\pm$", "×": r"$\times$", "−": "$-$", "–": "--", "…": r"\ldots{}", "ß": r"\ss{}"},
    **{"·": r"$\cdot$", "°": r"$^\circ$", "≥": r"$\geq$", "≤": r"$\leq$", "’": "'", "—": "---", "†": r"\dag{}"},
}
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi o pi rho varsigma sigma tau"
_GREEK += " upsilon phi chi psi omega"
_SPECIAL |= {chr(ord("α") + index): f"$\\{name}$" for index, name in enumerate(_GREEK.split()) if name != "o"}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030c\u0327", "`'^~\"vc", strict=True))

_WIDTHS = {
    **dict.fromkeys("il.,:;![]'|·", 0.28),
    **dict.fromkeys(" -fj", 0.34),
    **dict.fromkeys("()rstI", 0.4),
    **dict.fromkeys("cez", 0.45),
    **dict.fromkeys("0123456789ago/*?–$", 0.5),
    **dict.fromkeys("bdhknpquvxyJS_", 0.56),
    **dict.fromkeys("m%#", 0.84),
    **dict.fromkeys("MW—", 1.03),
    "…": 1.4,
}
"""In ems of Computer Modern, which is wider than the other usual fonts. The remaining characters have 0.79 at most."""
_LONGEST_UNBROKEN = 16


def escape(text: str) -> str:
    """ASCII that any engine sets. A character with no such form appears as its code point."""
    return "".join(map(_character, printable(text)))


def prose(text: str) -> str:
    """Escaped, and with places to break the long names and paths that TeX cannot hyphenate."""

    def breakable(word: str) -> str:
        if len(word) <= _LONGEST_UNBROKEN and word.isascii():
            return escape(word)
        return r"\allowbreak{}".join(map(escape, _pieces(word)))

    return " ".join(map(breakable, printable(text).split(" ")))


def width(text: str) -> float:
    """An upper estimate, in ems."""
    return sum(map(_character_width, text))


def _pieces(word: str) -> list[str]:
    """After punctuation, and wherever a piece would otherwise grow too wide."""
    pieces = [""]
    for char in word:
        if re.search(r"[a-z][(=,/_]$", pieces[-1]) or width(pieces[-1] + char) > _LONGEST_UNBROKEN * 0.75:
            pieces.append("")
        pieces[-1] += char
    return pieces


@cache
def _character_width(char: str) -> float:
    written = _character(printable(char))
    return width(written) if written.startswith("(U+") else _WIDTHS.get(char, 0.79)


def _character(char: str) -> str:
    if char in _SPECIAL or char.isascii():
        return _SPECIAL.get(char, char)
    base, *marks = list(unicodedata.normalize("NFD", char))
    if base.isascii() and base.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{base}}}"
    return f"(U+{ord(char):04X})"
