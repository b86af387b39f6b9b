import json
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import pytest

import poolbench


@pytest.fixture
def study(recipe, write):
    return write("study.yaml", json.dumps(recipe, indent=1))


@pytest.fixture
def losing(made_up, write):
    return write("report.json", made_up({"s": {"new": [0.8, 0.81, 0.8], "max": [0.9, 0.92, 0.9]}}).model_dump_json())


def test_run_prints_results_on_standard_output_and_writes_a_report_that_fits_its_schema(cli, study):
    done = cli("run", study, "--set", "seeds=3")
    report = json.loads(Path("results/small/report.json").read_text(encoding="utf-8"))
    jsonschema.validate(report, json.loads(cli("schema", "report").stdout))
    best = report["leaderboard"][0]
    assert f"{100 * best['mean']:.2f} ± {100 * best['std']:.2f}" in done.stdout
    assert (done.exit_code, len(report["trials"]), len(report["comparisons"])) == (0, 9, 2)
    assert ("Training 9 trials" in done.stderr, "Training 9" in done.stdout) == (True, False)


def test_a_dry_run_shows_the_plan_and_writes_nothing(cli, study, trained):
    assert "6 trials over 2 seeds; 6 to train" in cli("run", study, "--dry-run").stdout
    assert (trained, Path(".poolbench").exists(), Path("results").exists()) == ([], False, False)


def test_problems_of_shape_and_of_spelling_come_together_with_status_2(cli, write):
    text = """
        dataset: digits
        architecture: lenet5
        operators: [{name: avg-topk, k: 6}, alpah]
        pool: {size: [2, 9]}
        evaluation: {positive_class: ten}
        split: {folds: 100, subset: 500}
    """
    done = cli("run", write("study.yaml", text))
    assert (done.exit_code, done.stdout) == (2, "")
    for expected in [
        "study.yaml:3: avg-topk: k = 6, but a 2×2 window holds 4 values",
        "study.yaml:3: unknown operator 'alpah': did you mean alpha?",
        "study.yaml:4: lenet5: the map of a 32×32 image shrinks to nothing",
        "study.yaml:5: no class 'ten'",
        "study.yaml:6: the class '8' is too small for 100 folds",
    ]:
        assert expected in done.stderr


@pytest.mark.parametrize(
    "words", [["--help"], ["run", "--help"], ["compare", "report.json"], ["run", "quickstart", "--set", "seeds=999999"]]
)
def test_quick_commands_import_nothing_heavy(losing, words):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "poolbench", *words], capture_output=True, text=True
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "typer" in imported
    assert not imported & {"torch", "sklearn", "scipy.stats", "matplotlib"}


@pytest.mark.parametrize(
    ("format", "complete"),
    [
        ("table", lambda text: text.endswith("FAILED: the gate not-worse, on 1 of 2 checks.\n")),
        ("markdown", lambda text: "FAILED" in text and "| worse" in text),
        ("json", lambda text: json.loads(text)["comparisons"][0]["verdict"] == "worse"),
        ("junit", lambda text: len(ElementTree.fromstring(text).findall(".//failure")) == 1),
    ],
)
def test_a_failing_gate_writes_its_whole_output(cli, losing, format, complete):
    done = cli("compare", losing, "--require", "not-worse", "--format", format)
    assert (done.exit_code, complete(done.stdout)) == (1, True)


def test_compare_exits_by_what_was_asked(cli, losing):
    asked = [
        [],
        ["--require", "not-worse", "--margin", "0.5"],
        [losing],
        ["--margin", "-1"],
        ["--metric", "auc"],
        ["gone.json"],
    ]
    assert [cli("compare", losing, *words).exit_code for words in asked] == [0, 0, 0, 2, 2, 2]


def test_report_writes_each_format_and_figures_but_never_over_its_source(cli, losing):
    for format, start in (
        ("html", "<!doctype html>"),
        ("markdown", "## made-up"),
        ("latex", "% Needs"),
        ("csv", "setting,label"),
    ):
        cli(
            "report",
            losing,
            "--format",
            format,
            "--output",
            "written",
            "--figures",
            "figures",
            "--figure-format",
            "pdf",
        )
        assert Path("written").read_text(encoding="utf-8").startswith(start)
    assert Path("figures/1-s-differences.pdf").read_bytes().startswith(b"%PDF")
    assert cli("report", losing, "--output", losing).exit_code == 2
    assert poolbench.load_report(losing).trials


def test_check_exits_by_what_it_finds(cli, write):
    source = (Path(__file__).parents[2] / "benchmarks" / "tempered.py").read_text(encoding="utf-8")
    broken = cli("check", write("naive.py", source.replace(".softmax(-1)", ".exp()")))
    assert (broken.exit_code, "overflow: On all 100" in broken.stdout) == (1, True)
    assert [cli("check", name).exit_code for name in ("digits", "digts")] == [0, 2]


def test_speed_gives_ratios_to_max_pooling_and_says_what_it_left_out(cli):
    rows = json.loads(
        cli("speed", "max", "softpool", "s3pool", "--output-size", "2", "--shape", "2,4,8,8", "--json").stdout
    )["operators"]
    found = {row["label"]: row for row in rows}
    assert found["max"]["memory_ratio"] == 1
    assert found["softpool"]["bytes"] >= 2 * 4 * 8 * 8 * 4
    assert found["softpool"]["time_ratio"] == found["softpool"]["seconds"] / found["softpool"]["max_seconds"]
    assert "give size" in found["s3pool"]["refused"]
