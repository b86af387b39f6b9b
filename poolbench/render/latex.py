"""Reports as booktabs tables and paragraphs, to `\\input` into a paper."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from poolbench.render.answer import answer
from poolbench.render.blocks import Table
from poolbench.render.latex_tables import floats, slug
from poolbench.render.latex_text import prose
from poolbench.render.methods import Cited, methods
from poolbench.render.paper_table import PaperTable
from poolbench.render.summary import faults, footnotes, ranks, setting_tables
from poolbench.results.report import Report

_FLOATS_AT_ONCE = 12
_NEEDS = "% Needs \\usepackage{booktabs}."


def latex(report: Report) -> str:
    """Every table of a report. With several settings, a label ends in its setting's number."""
    start, tables = slug(report.name) or "study", {}
    for number, (name, (leaderboard, *differences)) in enumerate(setting_tables(report).items(), 1):
        end = f"-{number}" * (len(report.settings) > 1)
        tables[f"{start}-leaderboard{end}"] = leaderboard
        tables |= {f"{start}-differences{end}": replace(each, title=f"{name}: differences") for each in differences}
    tables |= {f"{start}-ranks": table for table in ranks(report)}
    closing = "\n".join(map(prose, [*faults(report), *footnotes(report)]))
    return (
        "\n\n".join([_NEEDS, _paragraph(prose(answer(report))), *_floats(tables.items()), _paragraph(closing)]) + "\n"
    )


def paper_latex(reports: Sequence[Report]) -> str:
    """The table of operators × settings, and a paragraph of methods for each report."""
    label = slug("-".join(report.name for report in reports)) or "study"
    paragraphs = [
        "".join(f"~\\cite{{{','.join(part.keys)}}}" if isinstance(part, Cited) else prose(part) for part in parts)
        for parts in methods(reports)
    ]
    comment = f"{_NEEDS} The same command with --format bibtex writes the references."
    tables = _floats([(f"{label}-results", PaperTable(reports).table())])
    return "\n\n".join([comment, *tables, *map(_paragraph, paragraphs)]) + "\n"


def _floats(tables: Iterable[tuple[str, Table]]) -> list[str]:
    found = [each for label, table in tables for each in floats(table, label)]
    for index in range(_FLOATS_AT_ONCE, len(found), _FLOATS_AT_ONCE):  # LaTeX holds only so many unplaced floats
        found[index] = "\\clearpage\n" + found[index]
    return found


def _paragraph(text: str) -> str:
    """Loose spacing keeps lines with long names inside a narrow column."""
    return f"{text}{{\\sloppy\\par}}" if text else ""
