"""How close the estimates come is measured by benchmarks/estimates.py. Here the pace is made up."""

import json
import re
from pathlib import Path

import pytest

from poolbench.recipe.document import read
from poolbench.render.progress import Progress
from poolbench.study import forecast, rehearsal
from poolbench.study.options import Options
from poolbench.study.rehearsal import Pace
from poolbench.study.run import run_document

IMAGES = 81
"""That the small recipe trains on."""


@pytest.fixture
def dry_run(trained):
    return lambda recipe: run_document(read(recipe), None, Path(".poolbench"), Options(dry_run=True), Progress(True))[0]


@pytest.fixture
def epochs_of_trials(dry_run, monkeypatch):
    """The estimated time, where each trial takes a second an image and nothing else takes any."""

    def pace(given, context):
        count = len(given.cohort.trials)
        return Pace(count, 0, 0, 0, count, 0, 0, 0, 0, None, None, False)

    monkeypatch.setattr(rehearsal, "_pace", pace)
    monkeypatch.setattr(forecast, "_SECONDS_AROUND", 0)
    return lambda recipe: pytest.approx([seconds / IMAGES for seconds in dry_run(recipe).estimate.seconds])


@pytest.mark.parametrize(
    ("changes", "least", "most"),
    [
        ({}, 3 * 2 * 2, 3 * 2 * 2),
        ({"seeds": "auto", "stopping": {"max_seeds": 7}}, 3 * 4 * 2, 3 * 7 * 2),
        ({"seeds": "auto", "stopping": {"minutes": 30 * IMAGES / 60}}, 3 * 4 * 2, 30),
        ({"training": {"epochs": 20, "early_stopping": 2}}, 3 * 2 * 3, 3 * 2 * 20),
        ({"tune": {"learning_rate": [0.1, 0.01], "seeds": 1}}, 3 * (2 + 2) * 2, 3 * (2 + 2) * 2),
        ({"training": {"epochs": 1, "batch_size": list(range(2, 14))}}, 12 * 3 * 2, 12 * 3 * 2),
    ],
    ids=["fixed", "automatic seeds", "time limit", "early stopping", "tuning", "more kinds than rehearsals"],
)
def test_the_time_covers_every_round_that_may_come(epochs_of_trials, recipe, changes, least, most):
    assert epochs_of_trials(recipe | changes) == [least, most]


def test_idle_workers_and_stored_trials_count(epochs_of_trials, dry_run, run, recipe, monkeypatch):
    run(recipe)
    assert dry_run(recipe).estimate is None
    monkeypatch.setattr("poolbench.training.devices.choose", lambda wanted: ["cpu"] * 2)
    assert epochs_of_trials(recipe | {"seeds": 6}) == [2 * 3 * 2] * 2


def test_real_steps_give_an_estimate_whose_disk_is_that_of_the_run_and_leave_nothing(cli, recipe, write):
    study = write("study.yaml", json.dumps(recipe | {"execution": {"keep_weights": True}}))
    shown = dict(re.findall(r"(?m)^(time|memory|disk) +([\d.]+) ", cli("run", study, "--dry-run").stdout))
    assert float(shown["time"]) > 0 < float(shown["memory"])
    assert not Path(".poolbench").exists()
    cli("run", study)
    files = [file for folder in (".poolbench", "results") for file in Path(folder).rglob("*.*")]
    assert float(shown["disk"]) * 1e6 == pytest.approx(sum(file.stat().st_size for file in files), rel=0.3)


def test_training_that_fails_is_named_in_place_of_an_estimate(dry_run, recipe, monkeypatch):
    monkeypatch.setattr(rehearsal, "train", lambda *arguments: 1 / 0)
    report = dry_run(recipe)
    assert report.estimate is None
    assert any("no estimate" in note and "ZeroDivisionError" in note for note in report.notes)
