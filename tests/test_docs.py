import re
import runpy
import shlex
import subprocess
import sys
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import pytest

from poolbench import load_report
from poolbench.analysis.leaderboard import analyse

ROOT = Path(__file__).parents[1]


@pytest.mark.skipif(not find_spec("poolbench_wavelets"), reason="install plugins/wavelets")
def test_generated_pages_are_current():
    pages = runpy.run_path(ROOT / "docs" / "generate.py")["pages"]()
    assert [path.name for path, text in pages.items() if path.read_text(encoding="utf-8") != text] == [], (
        "run docs/generate.py"
    )


def test_links_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    targets = [
        page.parent / link
        for page in pages
        for link in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text(encoding="utf-8"))
    ]
    assert targets
    assert [target for target in targets if not target.exists()] == []


def test_links_to_a_heading_find_it():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}

    links = [
        (page.parent / file if file else page, anchor)
        for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
        for file, anchor in re.findall(r"\]\(([^)#:]*)#([^)]+)\)", page.read_text(encoding="utf-8"))
    ]
    assert links
    assert [(page.name, anchor) for page, anchor in links if anchor not in anchors(page)] == []


@pytest.mark.parametrize("name", ["all-operators-on-lenet5", "heads-on-dinov2", "heads-on-pretrained-resnet18"])
def test_the_leaderboard_gives_what_its_reports_do(name):
    report = analyse(load_report(ROOT / "docs" / "results" / f"{name}.json.gz"))
    page = (ROOT / "docs" / "leaderboard.md").read_text(encoding="utf-8")
    section = page.partition(f"poolbench run {name}")[2].partition("\n## ")[0]
    rows = [
        [cell.strip(" `") for cell in row.split("|")[1:-1]] for row in re.findall(r"^\| `.*", section, re.MULTILINE)
    ]

    def beaten_by(label):
        return ", ".join(
            pair.baseline for pair in report.comparisons if (pair.candidate, pair.verdict) == (label, "better")
        )

    assert [(label, accuracy, beaten) for label, accuracy, _, beaten, _ in rows] == [
        (each.label, f"{100 * each.mean:.1f} ± {100 * each.std:.1f}", beaten_by(each.label))
        for each in report.leaderboard
    ]


def test_the_tutorial_works_and_builds_the_example_package(cli, write, tmp_path, monkeypatch):
    files, site = defaultdict(list), tmp_path / "site"
    monkeypatch.setenv("PYTHONPATH", str(site))
    blocks = re.findall(
        r'```(\w+)(?: title="(.*?)")?\n(.*?)```', (ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8"), re.DOTALL
    )
    for language, title, text in blocks:
        if title:
            files[title].append(text)
            write(title, "\n\n".join(files[title]))
        for program, *words in map(shlex.split, text.splitlines() if language == "sh" else []):
            if program == "poolbench":
                done = cli(*words)
                assert done.exit_code == 0, done.output
            elif program != "twine":
                offline = ["--no-deps", "--no-index", "--no-build-isolation"] * (program == "pip")
                aside = ["--target", site] * (words[0] == "install")
                subprocess.run([sys.executable, "-m", program, *words, *offline, *aside], check=True)
                monkeypatch.syspath_prepend(site)
    for name in ("poolbench_example.py", "recipe.yaml"):
        assert Path("example", name).read_text(encoding="utf-8") == (ROOT / "plugins" / "example" / name).read_text(
            encoding="utf-8"
        )
    assert list(Path("dist").glob("poolbench_example-*.whl"))


def test_the_commands_of_your_own_model_work_and_list_the_sites_shown(cli, write, needs_weights):
    output, page = "", (ROOT / "docs" / "your-own-model.md").read_text(encoding="utf-8")
    for language, title, text in re.findall(r'```(\w+)(?: title="(.*?)")?\n(.*?)```', page, re.DOTALL):
        if title:
            write(title, text)
        if model := re.search(r"model: ([\w.]+), pretrained", text):
            needs_weights(model[1])
        for _, *words in map(shlex.split, text.splitlines() if language == "sh" else []):
            done = cli(*words)
            assert done.exit_code == 0, done.output
            output += " ".join(done.output.split())
        for line in text.splitlines() if language == "text" else []:
            assert " ".join(line.split()) in output
