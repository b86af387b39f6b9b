import errno
import json
import os
from pathlib import Path

import pytest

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
        return sorted((entrant.operator.name, cohort.seed) for cohort in trained for entrant in cohort.entrants)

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
    record.write_text(damage(record.read_text()))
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
