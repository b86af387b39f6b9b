"""What a released version wrote opens whole."""

import gzip
import json
import shutil
from pathlib import Path

import pytest

from poolbench import InputError, load_report
from poolbench.recipe.sections import Training
from poolbench.results.outcome import Outcome
from poolbench.results.store import Store

FIXTURES = Path(__file__).parents[1] / "fixtures" / "format-1"


def holds(whole, part):
    if isinstance(part, dict):
        return all(holds(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(holds, whole, part))
    return whole == part


def test_a_format_1_report_opens_whole_and_can_be_judged(cli):
    assert holds(
        load_report(FIXTURES).model_dump(mode="json"),
        json.loads((FIXTURES / "report.json").read_text(encoding="utf-8")),
    )
    assert [
        cli(*words).exit_code for words in (["compare", FIXTURES, FIXTURES], ["report", FIXTURES, "--format", "html"])
    ] == [0, 0]


def test_a_format_1_report_still_gates_one_with_todays_training_options(cli, write):
    def compared(**changes):
        report = json.loads((FIXTURES / "report.json").read_text(encoding="utf-8"))
        for setting in report["settings"]:
            setting["config"]["training"] = Training().model_dump(mode="json") | setting["config"]["training"] | changes
        return cli("compare", FIXTURES, write("newer.json", json.dumps(report)))

    assert compared().exit_code == 0
    assert "label_smoothing was 0.0 and is 0.1" in compared(label_smoothing=0.1).stderr


def test_a_format_1_store_opens_whole():
    store = Store(Path(shutil.copytree(FIXTURES / "store", "store")))
    outcomes = [store.get("trials", path.stem, Outcome) for path in Path("store/trials").iterdir()]
    assert sorted(each.metrics["loss"] for each in outcomes) == sorted(
        t.metrics["loss"] for t in load_report(FIXTURES).trials
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda report: json.dumps(report | {"format": 3}), "has format 3"),
        (lambda report: json.dumps(report)[:500], "cut off"),
        (lambda report: json.dumps(report | {"trials": report["trials"] * 2}), "is repeated"),
        (lambda report: json.dumps(report).replace('"confusion": [[', '"confusion": [[1, ', 1), "is not 2×2"),
        (lambda report: "[]", "not a poolbench report"),
    ],
)
def test_other_files_are_refused_by_cause(write, change, message):
    with pytest.raises(InputError, match=message):
        load_report(write("report.json", change(json.loads((FIXTURES / "report.json").read_text(encoding="utf-8")))))


def test_a_compressed_report_is_read_as_the_plain_one_is():
    Path("kept.json.gz").write_bytes(gzip.compress((FIXTURES / "report.json").read_bytes()))
    assert load_report("kept.json.gz") == load_report(FIXTURES)


@pytest.mark.parametrize(
    "damage", [lambda content: content[:200], lambda content: content[2:], lambda content: content[:10] + b"\xff" * 50]
)
def test_a_damaged_compressed_report_is_refused(damage):
    Path("kept.json.gz").write_bytes(damage(gzip.compress((FIXTURES / "report.json").read_bytes())))
    with pytest.raises(InputError, match="is not a poolbench report, or is cut off"):
        load_report("kept.json.gz")


def test_a_format_2_report_opens_whole_with_its_predictions_and_is_judged_as_it_was(cli):
    folder = FIXTURES.with_name("format-2")
    report, written = load_report(folder), json.loads((folder / "report.json").read_bytes())
    assert holds(report.model_dump(mode="json"), written)
    accuracies = [(each.predicted == each.label).mean() for each in report.predictions().values()]
    assert accuracies == pytest.approx([trial.metrics["accuracy"] for trial in report.trials])
    (pair,) = json.loads(cli("compare", folder, "--format", "json").stdout)["comparisons"]
    assert pair["interval"] == pytest.approx(written["comparisons"][0]["interval"])
    assert cli("compare", folder, folder).exit_code == 0
