import errno
import json
import os
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import precision_recall_fscore_support

import poolbench
from poolbench import InputError
from poolbench.errors import StorageError
from poolbench.results.outcome import Outcome
from poolbench.results.store import Store

PLUGIN = """
    from poolbench.plugin import WindowOperator, hookimpl
    from gain import GAIN

    class Mine(WindowOperator):
        name = "mine"
        def reduce(self, window):
            return GAIN * window.mean(-1)

    @hookimpl
    def poolbench_operators():
        return [Mine]
"""


@pytest.fixture
def fresh(run, trained):
    """The operator and seed of each trial that a run had to train."""

    def fresh(recipe, **options):
        trained.clear()
        run(recipe, **options)
        return sorted(
            (trial.variant.operator.name, trial.seed) for cohort in trained for trial in cohort.trials.values()
        )

    return fresh


def test_only_what_is_new_is_trained(fresh, recipe, stripes):
    assert len(fresh(recipe)) == 6
    moved = {
        "name": "other",
        "dataset": stripes("moved.npz"),
        "metric": "f1",
        "baselines": ["avg", "max"],
        "seeds": [1, 0],
    }
    assert fresh(recipe | moved) == []
    assert fresh(recipe | {"operators": ["alpha", "min"]}) == [("min", 0), ("min", 1)]
    assert fresh(recipe | {"seeds": 3}) == [("alpha", 2), ("avg", 2), ("max", 2)]
    assert len(fresh(recipe | {"training": {"epochs": 1}})) == 6
    assert len(fresh(recipe | {"dataset": stripes(test_seed=5)})) == 6


def test_editing_a_plugin_or_what_it_imports_retrains_its_trials_only(fresh, recipe, write):
    write("gain.py", "GAIN = 1")
    recipe |= {"plugins": [write("mine.py", PLUGIN)], "operators": ["mine"], "seeds": 1}
    assert (len(fresh(recipe)), fresh(recipe)) == (3, [])
    write("gain.py", "GAIN = 2")
    assert fresh(recipe) == [("mine", 0)]
    write("mine.py", PLUGIN.replace("mean", "amax"))
    assert fresh(recipe) == [("mine", 0)]


READERS = {
    "while pooling": "def reduce(self, window): return float(FILE.read_bytes()) * window.mean(-1)",
    "in a validator": (
        "_gain: float\n    def model_post_init(self, context): self._gain = float(FILE.read_bytes())\n"
        "    def reduce(self, window): return self._gain * window.mean(-1)"
    ),
}


def reader(body):
    return (
        "from pathlib import Path\nfrom poolbench.plugin import WindowOperator, hookimpl\n"
        f"FILE = Path(__file__).parent / 'gain.txt'\nclass Mine(WindowOperator):\n    name = 'mine'\n    {body}\n"
        "@hookimpl\ndef poolbench_operators(): return [Mine]"
    )


@pytest.mark.parametrize("body", READERS.values(), ids=READERS)
def test_a_file_that_a_plugin_reads_while_it_runs_is_in_its_key(fresh, recipe, write, body):
    write("code/gain.txt", "2")
    recipe |= {"plugins": [write("code/mine.py", reader(body))], "operators": ["mine"], "seeds": 1}
    assert (len(fresh(recipe)), fresh(recipe)) == (3, [])
    write("code/gain.txt", "3")
    assert (fresh(recipe), fresh(recipe)) == ([("mine", 0)], [])
    write("code/gain.txt", "2")
    recipe["plugins"] = [Path("code").rename("moved").absolute() / "mine.py"]
    assert fresh(recipe) == []
    for record in Path(".poolbench/reads").iterdir():
        record.write_bytes(b"")
    assert (fresh(recipe), fresh(recipe)) == ([("mine", 0)], [])


def test_a_real_worker_reports_what_a_plugin_reads(recipe, write):
    recipe |= {"plugins": [write("mine.py", reader(READERS["while pooling"]))], "operators": ["mine"], "seeds": 1}
    losses = []
    for gain in "23":
        write("gain.txt", gain)
        report = poolbench.run(recipe, quiet=True, workers=1)
        losses += [trial.metrics["loss"] for trial in report.trials if trial.label == "mine"]
    assert losses[0] != losses[1]


def test_a_file_named_deep_in_a_parameter_is_in_the_key(fresh, recipe, write):
    body = "files: dict[str, list[Path]]\n    def reduce(self, window): return 2 * window.mean(-1)"
    operator = {"name": "mine", "files": {"tables": [str(write("table.txt", "1"))]}}
    recipe |= {"plugins": [write("mine.py", reader(body))], "operators": [operator], "seeds": 1}
    assert len(fresh(recipe)) == 3
    write("table.txt", "2")
    assert fresh(recipe) == [("mine", 0)]


def test_another_version_of_a_library_retrains_the_plugin_that_imports_it(fresh, recipe, write, monkeypatch):
    write("site-packages/gain/__init__.py", "GAIN = 2")
    details = write("site-packages/gain-1.dist-info/METADATA", "Name: gain\nVersion: 1")
    monkeypatch.syspath_prepend(details.parents[1])
    recipe |= {"plugins": [write("code/mine.py", PLUGIN)], "operators": ["mine"], "seeds": 1}
    assert (len(fresh(recipe)), fresh(recipe)) == (3, [])
    write(details, "Name: gain\nVersion: 2")
    assert fresh(recipe) == [("mine", 0)]


@pytest.fixture
def make_read_only(monkeypatch, tmp_path):
    """Permissions would not stop root, so the calls that write are made to fail."""

    def refusing(original, writes):
        def call(path, *arguments, **options):
            if path.is_relative_to(tmp_path / ".poolbench") and writes(*arguments):
                raise OSError(errno.EROFS, os.strerror(errno.EROFS))
            return original(path, *arguments, **options)

        return call

    def make_read_only():
        monkeypatch.setattr(Path, "open", refusing(Path.open, lambda mode="r", *rest: "r" not in mode))
        monkeypatch.setattr(Path, "unlink", refusing(Path.unlink, lambda *rest: True))

    return make_read_only


def test_a_complete_store_that_is_read_only_gives_a_page(fresh, recipe, make_read_only, trained):
    fresh(recipe)
    record = next(Path(".poolbench/trials").iterdir())  # as a run that was killed while storing it leaves it
    batch = {"trials": {record.stem: json.loads(record.read_bytes())["value"]}}
    record.rename(".poolbench/arriving/left.json").write_bytes(json.dumps(batch).encode())
    make_read_only()
    assert fresh(recipe, out="out") == []
    assert "alpha" in Path("out/report.html").read_text(encoding="utf-8")
    with pytest.raises(StorageError, match="Read-only file system"):
        fresh(recipe | {"seeds": 3})
    assert trained == []


def test_another_positive_class_is_scored_without_training(fresh, run, recipe):
    recipe |= {"seeds": 1, "training": {"epochs": 1}}
    assert len(fresh(recipe)) == 3
    swept = recipe | {"evaluation": {"positive_class": ["0", "1", "2"]}, "metric": "positive_f1"}
    assert fresh(swept) == []
    report = run(swept)
    for place, own in report.predictions().items():
        trial = report.trials[place]
        scores = precision_recall_fscore_support(
            own.label, own.predicted, labels=[int(trial.setting[-1])], zero_division=0
        )
        assert [trial.metrics[f"positive_{name}"] for name in ("precision", "recall", "f1")] == pytest.approx(
            np.ravel(scores[:3])
        )
    trials = [trial for trial in report.trials if trial.label == "max"]  # the classes' mean is the macro average
    assert np.mean([trial.validation["positive_f1"] for trial in trials]) == pytest.approx(trials[0].validation["f1"])
    blocks = np.mean([trial.sampling.sums("positive_f1") for trial in trials], 0)
    assert blocks == pytest.approx(trials[0].sampling.sums("f1"), abs=1e-4)


def test_failures_are_tried_again(fresh, recipe, write):
    write("gain.py", "GAIN = float('nan')")
    recipe |= {"plugins": [write("mine.py", PLUGIN)], "operators": ["mine"], "seeds": 1}
    assert (len(fresh(recipe)), fresh(recipe)) == (3, [("mine", 0)])


@pytest.mark.parametrize(
    "damage", [lambda text: text[:200], lambda text: text.replace('"top5": 1.0', '"top5": 0.0'), lambda text: "[]"]
)
def test_a_damaged_record_is_named_and_retrained(fresh, recipe, capsys, damage):
    fresh(recipe)
    record = next(Path(".poolbench/trials").iterdir())
    record.write_text(damage(record.read_text(encoding="utf-8")))
    assert len(fresh(recipe, quiet=False)) == 1
    assert capsys.readouterr().err.count(f"{record.name} is damaged") == 1
    assert fresh(recipe) == []


def test_a_newer_format_is_refused_by_name(run, recipe, write):
    write(".poolbench/store.json", json.dumps({"format": 2}))
    with pytest.raises(InputError, match="has format 2, and this poolbench reads format 1"):
        run(recipe)


@pytest.mark.parametrize("writes", range(4))
def test_a_full_disk_gives_a_message_and_stores_all_of_a_cohort_or_none(monkeypatch, writes):
    store, outcome, room = Store(Path("store")), Outcome(status="ok"), iter(range(writes))
    store.put("trials", {"old": outcome})

    def fsync(file):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        with pytest.raises(StorageError, match="No space left on device"):
            store.put("trials", dict.fromkeys("abc", outcome))
    again = Store(Path("store"))
    assert [again.get("trials", key, Outcome) for key in ("old", *"abc")] == [outcome] + [
        outcome if writes else None
    ] * 3
    assert list(Path("store").rglob("*.tmp")) == []
