from pathlib import Path

import pytest

from poolbench import load_report
from poolbench.results.store import Store
from poolbench.study.output import write_report

OUT = Path("out")


@pytest.fixture
def put(made_up, monkeypatch):
    monkeypatch.setattr("poolbench.render.html.html_page", lambda report: f"page of {report.recipe}")

    def put(epochs, value=0.9, partial=False):
        report = made_up({"one": {"max": [0.8, 0.81], "mine": [value, 0.91]}})
        report = report.model_copy(update={"recipe": {"name": "study", "epochs": epochs}, "partial": partial})
        return write_report(report, OUT, Store(Path("store")), lambda message: None)

    return put


def test_a_partial_report_goes_beside_a_finished_one_until_the_study_ends(put):
    put(1)
    finished = (OUT / "report.json").read_bytes()
    assert load_report(put(2, partial=True)).partial
    assert (OUT / "report.json").read_bytes() == finished
    assert put(2) == OUT
    assert not (OUT / "partial").exists()


def test_a_partial_report_replaces_a_partial_one(put):
    assert put(1, partial=True) == put(2, partial=True) == put(2) == OUT
    assert sorted(path.name for path in OUT.iterdir()) == ["predictions.npz", "report.html", "report.json"]


@pytest.mark.parametrize("second", [{"epochs": 2}, {"epochs": 1, "value": None}], ids=["other recipe", "with failures"])
def test_a_different_report_moves_the_finished_one_aside(put, second):
    put(1)
    before = {path.name: path.read_bytes() for path in OUT.iterdir()}
    put(**second)
    assert {path.name: path.read_bytes() for path in OUT.glob("earlier/*/*")} == before
    assert (OUT / "report.json").read_bytes() != before["report.json"]


def test_running_a_study_again_leaves_one_report(put):
    put(1)
    put(1)
    assert not (OUT / "earlier").exists()
