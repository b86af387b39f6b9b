"""A report as booktabs tables, to `\\input` into a paper."""

import unicodedata

from tabulate import tabulate

from poolbench.render.answer import answer
from poolbench.render.blocks import Table, printable
from poolbench.render.summary import faults, footnotes, ranks, setting_tables
from poolbench.results.report import Report

_SPECIAL = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{char: f"{{{char}}}" for char in "[]*"},  # a row that starts with one would be read as part of `\\`
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": "$<$", ">": "$>$", "±": r"$\pm$", "×": r"$\times$", "−": "$-$", "–": "--", "…": r"\ldots{}", "ß": r"\ss{}"},
    "†": r"\dag{}",
}
_GREEK = "alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi o pi rho varsigma sigma tau"
_GREEK += " upsilon phi chi psi omega"
_SPECIAL |= {chr(ord("α") + index): f"$\\{name}$" for index, name in enumerate(_GREEK.split()) if name != "o"}
_ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0308\u030c\u0327", "`'^~\"vc", strict=True))
_ROWS_A_PAGE = 36
_FLOATS_AT_ONCE = 12


def latex(report: Report) -> str:
    tables = [
        Table(table.title or f"{name}: differences", table.headers, table.rows, table.aligns, table.leader, table.notes)
        for name, own in setting_tables(report).items()
        for table in own
    ] + ranks(report)
    floats = [_float(table, start) for table in tables for start in range(0, len(table.rows), _ROWS_A_PAGE)]
    for index in range(_FLOATS_AT_ONCE, len(floats), _FLOATS_AT_ONCE):  # LaTeX holds only so many unplaced floats
        floats[index] = "\\clearpage\n" + floats[index]
    closing = " ".join(map(escape, [*faults(report), *footnotes(report)]))
    return "\n\n".join(["% Needs \\usepackage{booktabs}.", escape(answer(report)), *floats, closing]) + "\n"


def escape(text: str) -> str:
    """ASCII that any engine sets. A character with no such form appears as its code point."""
    return "".join(map(_character, printable(text)))


def _character(char: str) -> str:
    if char in _SPECIAL or char.isascii():
        return _SPECIAL.get(char, char)
    base, *marks = list(unicodedata.normalize("NFD", char))
    if base.isascii() and base.isalpha() and len(marks) == 1 and marks[0] in _ACCENTS:
        return f"\\{_ACCENTS[marks[0]]}{{{base}}}"
    return f"(U+{ord(char):04X})"


def _float(table: Table, start: int) -> str:
    rows = []
    for number, row in enumerate(table.rows[start : start + _ROWS_A_PAGE], start):
        cells = [
            escape(cell.replace("-", "−") if align == "r" else cell)
            for cell, align in zip(row, table.aligns, strict=True)
        ]
        rows.append([f"\\textbf{{{cell}}}" for cell in cells] if number == table.leader else cells)
    header, *body = tabulate(rows, list(map(escape, table.headers)), "latex_raw", disable_numparse=True).splitlines()[
        2:-2
    ]
    caption = " ".join(escape(text).rstrip(".") + "." for text in [table.title, *table.notes])
    lines = [
        r"\begin{table}[htbp]",
        r"\centering\footnotesize\setlength{\tabcolsep}{3pt}",
        f"\\caption{{{caption}}}",
        f"\\begin{{tabular}}{{{table.aligns}}}",
    ]
    return "\n".join(
        [*lines, r"\toprule", header, r"\midrule", *body[1:], r"\bottomrule", r"\end{tabular}", r"\end{table}"]
    )
