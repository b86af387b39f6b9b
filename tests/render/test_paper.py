import csv
import io
import re
import shutil
import subprocess
import unicodedata
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from poolbench import InputError, load_report
from poolbench.plugin.registry import Registry
from poolbench.render.export import render, source
from poolbench.render.latex import latex, paper_latex
from poolbench.render.names import displayed
from poolbench.render.paper_table import PaperTable
from poolbench.render.references import bibtex

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format-1"
GOOD, BASE, NOISY = [0.95, 0.962, 0.955, 0.957], [0.9, 0.91, 0.905, 0.906], [0.99, 0.9, 0.97, 0.92]
LONG = "t-max-avg(k=3, threshold=0.75, condition=all)"
NASTY = r"=a|b_c* [red] & 50% $\input{z}^~# é α 猫 " + "W" * 70


@pytest.fixture
def costed(made_up):
    """A report in which every operator has costs. A setting's networks grow with its place."""

    def costed(results, grow=False, **options):
        report = made_up(results, **options)
        for place, setting in enumerate(report.settings):
            for number, operator in enumerate(setting.operators, 1):
                operator.multiply_adds, operator.latency = 416_520 * (1 + grow * place), 2.04e-4 * number
        for trial in report.trials:
            trial.metrics["parameters"] = 61_706
        return report

    return costed


def cells(text):
    """The rows of a Markdown table, with bold cells in stars."""
    rows, inside = [], False
    for token in MarkdownIt("commonmark").enable("table").parse(text):
        inside = {"tr_open": True, "tr_close": False}.get(token.type, inside)
        rows += [[]] * (token.type == "tr_open")
        if inside and token.type == "inline":
            rows[-1].append("".join(child.content or child.markup for child in token.children))
    return rows


def test_one_setting_has_its_verdicts_and_costs_beside_each_result(costed):
    report = costed({"s": {"new": GOOD, "max": BASE, "avg": GOOD[::-1], "min": NOISY}}, baselines=["max", "avg"])
    text = render([report], "markdown", "paper", {})
    assert cells(text) == [
        ["Operator", "s", "Params", "Mult-adds", "Latency (ms)"],
        ["max", "90.53 ± 0.41", "61.7k", "417k", "0.41"],
        ["avg", "**95.60 ± 0.50**", "61.7k", "417k", "0.61"],
        ["new", "**95.60 ± 0.50** (+?)", "61.7k", "417k", "0.20"],
        ["min", "94.50 ± 4.20 (??)", "61.7k", "417k", "0.82"],
    ]
    assert "against max and avg, in that order: + better, ? inconclusive" in text


def test_several_reports_make_one_table_with_each_networks_costs(costed):
    first = costed({"s": {"new": GOOD, "max": BASE}, "t": {"new": BASE, "max": GOOD}}, grow=True)
    second = costed({"s": {"other": [0.99, None, 0.99, 0.99], "max": BASE}})
    rows = cells(render([first, second], "markdown", "paper", {}))
    assert rows[:4] == [
        ["Operator", "s (made-up 1)", "t", "s (made-up 2)"],
        ["max", "90.53 ± 0.41", "**95.60 ± 0.50**", "**90.53 ± 0.41**"],
        ["new", "**95.60 ± 0.50** (+)", "90.53 ± 0.41 (−)", "–"],
        ["other", "–", "–", "*99.00 ± 0.00 (·)"],
    ]
    assert ["Mult-adds", "417k", "833k", "417k"] in rows


def test_a_sweep_has_one_row_and_a_lower_loss_is_the_best(made_up):
    results = {"s": {"alpha(alpha=0.1)": BASE, "alpha(alpha=0.9)": GOOD, "max": NOISY}}
    report = made_up(results, metric="loss", validation={"alpha(alpha=0.1)": 0.1, "alpha(alpha=0.9)": 0.2})
    rows = list(csv.DictReader(io.StringIO(render([report], "csv", "paper", {}))))
    assert [(row["operator"], row["s: best"]) for row in rows] == [("max", "False"), ("alpha", "True")]
    assert PaperTable([report]).table().notes[-1] == "Chosen on validation data: alpha(alpha=0.1)."
    assert float(rows[1]["s: mean"]) == pytest.approx(sum(BASE) / 4)


def test_reports_of_different_metrics_are_refused(made_up):
    with pytest.raises(InputError, match="choose one with --metric"):
        PaperTable([made_up({"s": {"max": BASE}}, metric=metric) for metric in ("loss", "accuracy")])


@pytest.mark.usefixtures("with_costs")
def test_a_study_gives_its_display_names_methods_and_references(cli, recipe, write, run):
    plugin = write(
        "mine.py",
        """
        from poolbench.plugin import WindowOperator, hookimpl

        class Mine(WindowOperator):
            name = "mine"
            bibtex = "@misc{mine2026, title = {Twice the Mean}}"
            def reduce(self, window):
                return 2 * window.mean(-1)

        @hookimpl
        def poolbench_operators():
            return [Mine]
        """,
    )
    recipe |= {"plugins": [plugin], "operators": ["mine"], "baselines": ["avg-topk"], "seeds": 3}
    recipe |= {"display_names": {"npz": "Stripes-3", "mine": "MyPool"}, "augment": {"flip": True}}
    report = run(recipe, out="out")
    assert (report.settings[0].name, report.trials[0].label) == ("npz lenet5", "mine")
    assert "Stripes-3 lenet5" in Path("out/report.html").read_text(encoding="utf-8")
    text = cli("report", "out", "--table", "paper", "--format", "latex", "--name", "lenet5=LeNet-5").stdout
    for fact in [
        r"We compared MyPool~\cite{mine2026} with avg-topk (k = 2)~\cite{ozdemir2023avgtopk}.",
        "Stripes-3 (3 classes; 81 training, 9 validation and 45 test images)",
        "the pooling of LeNet-5 at pool1 and pool2",
        "augmented with horizontal flips",
        "Adam at a learning rate of 0.001, in batches of 16, for 2 epochs",
        "with 3 seeds",
    ]:
        assert fact in text
    references = cli("report", "out", "--format", "bibtex").stdout
    assert re.findall(r"@\w+\{(\w+)", references) == ["mine2026", "ozdemir2023avgtopk"]
    result = cli("report", "out", "--name", "lenet=LeNet")
    assert (result.exit_code, "did you mean lenet5?" in result.stderr) == (2, True)


def test_a_file_goes_by_its_own_name_and_no_two_operators_share_one():
    report = load_report(FORMAT_1)
    report.settings[0].config |= {
        "dataset": {"name": "npz", "path": "../data/cifar10.npz"},
        "architecture": {"name": "lenet5"},
    }
    report.settings[0].name = "npz lenet5 path=../data/cifar10.npz pool.size=3"
    labels = [each.label for each in report.settings[0].operators]
    (setting,) = displayed(report, dict.fromkeys(labels, "Same")).settings
    assert setting.name == "cifar10 lenet5 pool.size=3"
    assert [each.label for each in setting.operators] == [f"Same ({label})" for label in labels]
    assert (
        displayed(report, {"cifar10.npz": "CIFAR-10", "pool.size=3": "3×3"}).settings[0].name == "CIFAR-10 lenet5 3×3"
    )


def test_every_shipped_operator_has_the_reference_that_it_cites(made_up):
    def letters(text):
        return re.sub(r"[^a-z0-9]", "", unicodedata.normalize("NFD", text).lower())

    for each in Registry().registrations("operator"):
        if each.model.citation and each.origin.name in ("poolbench", "poolbench-wavelets"):
            found = letters(bibtex([made_up({"s": {each.name: BASE}})]))
            facts = [each.model.citation.split()[0], *re.findall(r"\d{4}", each.model.citation)]
            assert all(letters(fact) in found for fact in facts), each.name


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
@pytest.mark.parametrize("options", ["10pt", "10pt,twocolumn", "12pt,twocolumn"])
def test_latex_has_labels_and_references_and_fits_the_page(costed, made_up, options):
    baselines = ["max", "avg", LONG, "avg-topk"]
    usual = {"alpha(alpha=0.25)": GOOD, "alpha(alpha=0.75)": NOISY, **dict.fromkeys(baselines, BASE)}
    short = {"alpha": GOOD, "max": BASE, "avg": BASE, "t-max-avg": NOISY, "avg-topk": BASE}
    reports = [
        costed({f"cifar10 lenet5 pool.size={size}": usual for size in (2, 3)}, baselines=baselines),
        costed({"MNIST LeNet-5": short}, baselines=list(short)[1:]),
        costed({f"CIFAR-{number} LeNet-5": short for number in range(4)}, grow=True, baselines=list(short)[1:]),
        costed({f"[{number}] {NASTY}": {NASTY: GOOD, "[x]": [None] * 4, "max": BASE} for number in range(9)}),
        costed(
            {"s": {"max": BASE, **{f"op-{number}": [each - number / 1e3 for each in GOOD] for number in range(70)}}}
        ),
        source(FORMAT_1, None, None, None),
    ]
    for number, report in enumerate(reports):
        report.recipe["name"] = f"study {number}"
    reports[3].citations = {"[x]": "Smith & Sons} 100%"}
    assert paper_latex(reports[2:3]).count(r"\begin{table") == 1
    text = "\n\\clearpage\n".join(each for report in reports for each in (latex(report), paper_latex([report])))
    assert len(set(re.findall(r"\\label\{(.*?)\}", text))) == text.count(r"\begin{table")
    Path("references.bib").write_text(bibtex(reports), encoding="utf-8")
    Path("paper.tex").write_text(
        f"\\documentclass[{options}]{{article}}\\usepackage{{booktabs}}\\begin{{document}}\n{text}"
        "\\bibliographystyle{plain}\\bibliography{references}\\end{document}",
        encoding="ascii",
    )
    for command in (["pdflatex", "-draftmode", "-halt-on-error"], ["bibtex"], ["pdflatex", "-halt-on-error"]):
        done = subprocess.run([*command, "paper"], capture_output=True, stdin=subprocess.DEVNULL, encoding="latin-1")
        assert (done.returncode, "didn't find" in done.stdout) == (0, False), done.stdout[-2000:]
    assert re.findall(r"Overfull.*|.*Float too large.*", done.stdout) == []
