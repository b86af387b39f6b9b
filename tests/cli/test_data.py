import json
import re
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from poolbench import load_report

STUDY = {"architecture": "lenet5", "operators": ["avg"], "baselines": [], "seeds": 1, "training": {"epochs": 1}}


@pytest.fixture
def lesions(write):
    """Four photos of each of 40 lesions, whose looks say nothing of their class."""
    random, rows = np.random.default_rng(0), ["lesion_id,image_id,dx"]
    Path("images").mkdir()
    for lesion in range(40):
        look = np.kron(random.integers(20, 235, (4, 4, 3)), np.ones((8, 8, 1)))
        for shot in range(4):
            Image.fromarray(np.uint8(look + random.normal(0, 4, look.shape))).save(f"images/{lesion}_{shot}.png")
            rows.append(f"L{lesion},{lesion}_{shot},{['mel', 'nv'][lesion % 2]}")
    write("labels.csv", "\n".join(rows))
    return STUDY | {"dataset": {"name": "image-folder", "path": "images", "labels": "labels.csv", "size": 32}}


@pytest.mark.parametrize("words", [["data"], ["run", "--dry-run"], ["run"]])
def test_what_was_read_is_shown(cli, write, lesions, words):
    shown = " ".join(cli(*words, write("study.yaml", json.dumps(lesions))).output.split())
    rows = {name: re.search(rf"{name} (\d+) (\d+) (\d+)", shown).groups() for name in ("mel", "nv", "groups")}
    assert [sum(map(int, row)) for row in rows.values()] == [80, 80, 40]
    assert [row[2] for row in rows.values()] == ["16", "16", "8"]
    assert re.search(r"32×32 with 3 channels; pixels \d+…\d+ of 0…255, kept in 8 bits; grouped by lesion_id", shown)


def test_photos_of_one_lesion_do_not_inflate_the_score_and_other_groups_are_no_reference(run, cli, lesions):
    lesions["training"] = {"epochs": 10, "learning_rate": 0.003}
    grouped = run(lesions | {"split": {"test": 0.4}}, out="grouped")
    leaky = run(lesions | {"split": {"test": 0.4, "group": "none"}}, out="leaky")
    assert grouped.leaderboard[0].mean < 0.75 < 0.85 < leaky.leaderboard[0].mean
    assert "split.group was none and is 40 groups" in cli("compare", "leaky", "grouped").stderr


def test_leaks_in_a_datasets_own_split_are_counted(run):
    x, y = np.random.default_rng(0).integers(0, 256, (90, 32, 32), dtype=np.uint8), np.arange(90) % 2
    patients = np.append(np.arange(80) // 4, [0, 0, 0, 1, 1, 50, 50, 51, 51, 52])
    np.savez("data.npz", x_train=x[:80], y_train=y[:80], x_test=x[80:], y_test=y[80:], patient_id=patients)
    run(STUDY | {"dataset": {"name": "npz", "path": "data.npz"}}, out="out")
    report = load_report("out")
    groups = report.settings[0].data_summary.groups
    assert (groups.leaked_groups, groups.leaked_images) == ({"test": 2}, {"test": 5})
    assert any("2 of the 5 groups in its test set, with 5 of its 10 images" in note for note in report.notes)


@pytest.mark.parametrize("normalize", ["unit", "channel"])
def test_10_bit_pixels_train_as_8_bit_ones_do(run, stripes, normalize):
    dataset = stripes()
    with np.load(dataset["path"]) as arrays:
        np.savez(
            "deep.npz", **{key: each.astype(np.uint16) * (4 if key[0] == "x" else 1) for key, each in arrays.items()}
        )
    datasets = [dataset, {"name": "npz", "path": "deep.npz", "range": [0, 1020]}]
    shallow, deep = run(STUDY | {"dataset": datasets, "normalize": normalize}).trials
    assert deep.history[0].train_loss == pytest.approx(shallow.history[0].train_loss, rel=1e-4)


def test_the_contact_sheet_has_a_row_of_each_class_as_the_network_sees_it(cli, write):
    for name, channel in (("red", 0), ("$blue^", 2)):
        Path("images", name).mkdir(parents=True)
        for number in range(20):
            Image.fromarray(np.tile(np.eye(3, dtype=np.uint8)[channel] * (200 + number), (20, 40, 1))).save(
                f"images/{name}/{number}.png"
            )
    dataset = {"name": "image-folder", "path": "images", "size": 32, "resize": "pad"}
    assert cli("data", write("study.yaml", json.dumps(STUDY | {"dataset": dataset})), "--sheet", "s.png").exit_code == 0
    with Image.open("s.png") as sheet:
        column = np.asarray(sheet)[:, -20]
    coloured = column[(np.ptp(column, axis=1) >= 200)].argmax(1).tolist()
    assert coloured == [2] * 32 + [0] * 32
    assert (column == 0).all(1).sum() == 64


def test_decoded_data_outlasts_another_run_that_replaces_it(run, recipe, stripes, cli, write, monkeypatch):
    from poolbench.study.runner import TrialRunner

    train = TrialRunner.run

    def after_another_run(runner, trials, **options):
        stripes(test_seed=2)
        assert cli("run", write("other.yaml", json.dumps(recipe)), "--dry-run").exit_code == 0
        return train(runner, trials, **options)

    monkeypatch.setattr(TrialRunner, "run", after_another_run)
    assert run(recipe).ok
