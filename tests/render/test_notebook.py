import os
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

from poolbench import InputError, load_report

ROOT = Path(__file__).parents[2]


def test_frames_hold_the_reports_figures(run, recipe):
    report = run(recipe, out="out")
    assert report.to_frame("leaderboard")["mean"].tolist() == [each.mean for each in report.leaderboard]
    assert report.to_frame("comparisons")["baseline"].tolist() == ["max", "avg"]
    trials = report.to_frame("trials").set_index(["label", "seed"])["accuracy"]
    predictions = load_report("out").to_frame("predictions")
    assert len(predictions) == 6 * 45
    assert predictions.groupby(["label", "seed"], observed=True)["correct"].mean().to_dict() == pytest.approx(
        trials.to_dict()
    )
    with pytest.raises(InputError, match="did you mean trials"):
        report.to_frame("trial")


def test_a_report_is_short_as_text_and_keeps_names_as_text_in_html(made_up):
    report = made_up({f"s{number}": {"<b>x": [0.9, 0.91], "max": [0.8, 0.82]} for number in range(30)})
    assert len(repr(report)) < 500
    assert "30 settings, 120 trials" in str(report)
    assert "<b>" not in report._repr_html_()


def test_the_example_notebook_runs_in_a_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")]))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    notebook = nbformat.read(ROOT / "docs" / "example.ipynb", as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    results = [output.data for output in outputs if output.output_type == "execute_result"]
    assert all(part in results[0]["text/html"] for part in ("soft-top", "MixPool", "<table>", "<img"))
    said = " ".join(output.get("text") or output.get("data", {}).get("text/plain", "") for output in outputs)
    assert "Training 9 trials" in said
    assert "Training 3 trials on cpu; 6 more in the store" in said.replace("cuda", "cpu")
    assert "failed" not in said
    assert float(results[-1]["text/plain"]) > 0.8
    assert (tmp_path / "digits.pt2").exists()
