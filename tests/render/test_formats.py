import csv
import io
import itertools
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from poolbench.analysis.gates import against_baselines
from poolbench.render import ruling, terminal
from poolbench.render.latex import latex
from poolbench.render.markdown import markdown
from poolbench.render.spreadsheet import spreadsheet
from poolbench.render.summary import summary

NASTY = r"=a|b_c* <i>[red]x[/red](y) & 50% $\input{z}^~# @you `é` α 猫"
GOOD, BASE = [0.95, 0.962, 0.955], [0.9, 0.91, 0.905]


@pytest.fixture
def report(made_up):
    return made_up({name: {NASTY: GOOD, "max": BASE} for name in ("plain", NASTY + "\x1b[2J")})


def test_names_stay_text_in_markdown(report):
    tokens = MarkdownIt("commonmark").enable("table").parse(markdown("title", summary(report)))
    inline = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in inline for child in children} <= {
        "text",
        "strong_open",
        "strong_close",
        "html_inline",
    }
    assert {child.content for children in inline for child in children if child.type == "html_inline"} == {"<!-- -->"}
    assert NASTY in ["".join(child.content for child in children if child.type == "text") for children in inline]


@pytest.mark.parametrize("sheet", ["leaderboard", "comparisons", "trials"])
def test_names_are_no_formulas_in_a_spreadsheet(report, sheet):
    first = next(csv.DictReader(io.StringIO(spreadsheet(report, sheet))))
    assert first.get("label", first.get("candidate")) == f"'{NASTY}"


def test_a_negative_number_stays_a_number_in_a_spreadsheet(made_up):
    (row,) = csv.DictReader(io.StringIO(spreadsheet(made_up({"s": {"new": BASE, "max": GOOD}}), "comparisons")))
    assert float(row["low"]) < float(row["difference"]) < float(row["high"]) < 0


def test_names_stay_text_in_junit(report):
    root = ElementTree.fromstring(ruling.junit(against_baselines(report, "better")))
    assert f"{NASTY} vs max" in [case.get("name") for case in root.iter("testcase")]


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_latex_compiles_whatever_the_names_and_the_size(made_up):
    text = latex(made_up({f"[{number}] {NASTY}": {NASTY: GOOD, "[x]": GOOD, "max": BASE} for number in range(30)}))
    Path("paper.tex").write_text(
        rf"\documentclass{{article}}\usepackage{{booktabs}}\begin{{document}}" f"\n{text}\\end{{document}}",
        encoding="utf-8",
    )
    done = subprocess.run(
        ["pdflatex", "-halt-on-error", "paper.tex"], capture_output=True, text=True, stdin=subprocess.DEVNULL
    )
    assert done.returncode == 0, done.stdout[-2000:]
    assert r"\textbf{95.57 $\pm$ 0.60}" in text


def test_the_terminal_shows_names_and_obeys_none(report, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    terminal.show(summary(report))
    shown = capsys.readouterr().out
    assert NASTY in shown
    assert "\x1b" not in shown


def test_a_grid_of_72_settings_takes_a_line_each_in_80_columns(made_up, capsys):
    grid = itertools.product([0, 0.1, 0.2, 0.3, 0.4, 0.5], [32, 64, 128, 256], [0.01, 0.001, 0.0001])
    names = [f"mnist simple-cnn dropout={d} batch_size={b} learning_rate={r}" for d, b, r in grid]
    terminal.show(summary(made_up({name: {"avg": [0.9, 0.93, 0.89], "max": BASE} for name in names}), brief=True))
    lines = capsys.readouterr().out.splitlines()
    assert max(map(len, lines)) <= 80
    expected = "90.67 ± 2.08 max +0.17 [-38.28, +38.62] inconclusive"
    assert sum(" ".join(line.split()[3:]) == expected for line in lines) == 72
