import gc
import json
import shutil
from contextlib import closing
from pathlib import Path

import pytest
from typer.testing import CliRunner

from poolbench import leases
from poolbench.cli import app
from poolbench.results.outcome import Outcome
from poolbench.results.store import Store
from poolbench.results.studies import StudyStore

PLUGIN = """
    from pathlib import Path
    from poolbench.plugin import WindowOperator, hookimpl

    class Mine(WindowOperator):
        name = "mine"
        def reduce(self, window):
            return float((Path(__file__).parent / "gain.txt").read_bytes()) * window.mean(-1)

    @hookimpl
    def poolbench_operators():
        return [Mine]
"""
DONE = Outcome(status="ok")


@pytest.fixture
def study(run, recipe, write, trained):
    """Runs a recipe file, and gives the number of trials that had to be trained."""

    def study(store=".poolbench", **changes):
        trained.clear()
        small = {"baselines": ["max"], "seeds": 1, "training": {"epochs": 1}}
        run(write("study.yaml", json.dumps(recipe | small | changes)), store=store)
        gc.collect()  # which ends the run's lease on its data
        return sum(len(cohort.trials) for cohort in trained)

    return study


def key(number):
    return f"{number:032x}"


def stored(name, numbers, folder=".poolbench", finished=True):
    """A study's store after a run that made up its trials."""
    with closing(StudyStore(Path(folder), print, name, None, {})) as store:
        store.put("trials", dict.fromkeys(map(key, numbers), DONE))
        store.record(finished)
    return store


def listing(cli, *words):
    return json.loads(cli("store", "list", "--json", *words).stdout)


def trials(folder=".poolbench"):
    return [int(each, 16) for each in Store(Path(folder)).keys("trials")]


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_prune_frees_what_an_edited_study_left_behind_and_nothing_that_it_uses(cli, study, stripes):
    kept = {"execution": {"keep_weights": True}}
    study(**kept)
    edited = kept | {"dataset": stripes("other.npz", test_seed=5)}
    study(**edited)
    found = listing(cli)
    assert [(each["name"], each["state"], each["trials"]) for each in found["studies"]] == [("small", "finished", 2)]
    assert found["unused"]["trials"] == 2
    assert sorted(each["studies"] for each in found["cache"]) == [[], ["small"]]
    said = cli("store", "prune", "--yes").stdout
    assert all(said.index(word) < said.index("Freed") for word in ("2 trials", "2 weights files", "decoded data"))
    found = listing(cli)
    assert (found["trials"], found["unused"]["size"], len(found["cache"])) == (2, 0, 1)
    assert study(**edited) == 0


def test_a_recipe_with_overrides_is_a_study_of_its_own(cli, study, run):
    study()
    run("study.yaml", overrides={"seeds": [5]})
    assert listing(cli)["unused"]["trials"] == 0
    assert "is study.yaml seeds=[5]" in cli("store", "list").stdout


@pytest.mark.parametrize(
    ("words", "answer", "left"), [([], "", 2), ([], "n\n", 2), (["--dry-run", "-y"], "", 2), ([], "y\n", 1)]
)
def test_prune_frees_nothing_unless_it_is_told_to(words, answer, left):
    stored("a", [1, 2])
    stored("a", [1])
    result = CliRunner().invoke(app, ["store", "prune", *words], input=answer)
    assert (result.exit_code, "1 trial " in result.stdout, len(trials())) == (0, True, left)


def test_forgetting_a_study_keeps_the_trials_that_another_shares(cli, write):
    stored("a", [1, 2])
    stored("b", [2, 3])
    own = write(".poolbench/trials/notes.json", "mine")
    assert cli("store", "prune", "--study", "c").exit_code == 2
    cli("store", "prune", "--study", "a", "--older-than", 1, "--yes")
    own.unlink()
    assert trials() == [2, 3]
    cli("store", "prune", "--older-than", 0, "--yes")
    assert (trials(), listing(cli)["studies"]) == ([], [])


def test_a_killed_run_keeps_its_trials_and_checkpoints_and_those_of_its_last_run(cli, write):
    stored("a", [1])
    with closing(StudyStore(Path(".poolbench"), print, "a", None, {})) as store:
        assert [store.get("trials", key(number), Outcome) for number in (2, 3)] == [None, None]
        store.require_writable()
        store.put("trials", {key(2): DONE})
        checkpoint = write(store.checkpoint(key(9)), "state")
    cli("store", "prune", "--yes")
    assert (trials(), checkpoint.exists()) == ([1, 2], True)
    assert "unfinished  2 of 3" in cli("store", "list").stdout
    stored("a", [2, 3])
    cli("store", "prune", "--yes")
    assert (trials(), checkpoint.exists()) == ([2, 3], False)


def test_nothing_that_a_live_run_may_use_is_freed(cli, write):
    stored("a", [1])
    features = write(f"cache/features/{key(7)}/values", "0")
    with closing(StudyStore(Path(".poolbench"), print, "a", None, {})) as live:
        release = leases.lease(features.parent, live)
        assert listing(cli)["studies"][0]["state"] == "running"
        assert "A run is using the store" in cli("store", "prune", "--study", "a", "--cache", "--yes").stdout
        assert (trials(), features.exists()) == ([1], True)
        release()
    cli("store", "prune", "--study", "a", "--yes")
    assert (trials(), features.exists()) == ([], False)


def test_a_run_that_starts_while_prune_asks_is_not_harmed(cli, monkeypatch):
    stored("a", [1, 2])
    stored("a", [1])
    monkeypatch.setattr("typer.confirm", lambda question: stored("b", [2]))
    assert "Freed 0 bytes" in cli("store", "prune").stdout
    assert trials() == [1, 2]


def test_a_damaged_study_record_does_not_give_up_its_trials(cli):
    stored("a", [1])
    (record,) = Path(".poolbench/studies").iterdir()
    record.write_bytes(b"{")
    cli("store", "prune", "--yes")
    assert trials() == [1]
    cli("store", "prune", "--study", record.stem[:8], "--yes")
    assert trials() == []


def test_data_that_another_store_uses_stays_until_that_store_is_gone(cli, study):
    study(store="elsewhere")
    stored("a", [1])
    cli("store", "prune", "--yes")
    assert [each["studies"] for each in listing(cli)["cache"]] == [["small"]]
    shutil.rmtree("elsewhere")
    cli("store", "prune", "--yes")
    assert listing(cli)["cache"] == []


def test_a_colleagues_seeds_are_not_trained_again_and_outlast_a_prune(cli, study):
    kept = {"execution": {"keep_weights": True}}
    study(seeds=[0], **kept)
    study(store="theirs", seeds=[1], **kept)
    before = files("theirs")
    assert "added 2 trials (2 with weights)." in cli("store", "merge", "theirs").stdout
    assert "added 0 trials; 2 already here." in cli("store", "merge", "theirs").stdout
    assert files("theirs") == before
    study(seeds=[0], **kept)
    cli("store", "prune", "--yes")
    assert study(seeds=[0, 1], **kept) == 0


def test_merge_leaves_out_damaged_trials_and_replaces_damaged_ones(cli):
    stored("a", [1])
    stored("b", [1, 2, 3], "theirs")
    for damaged in (f".poolbench/trials/{key(1)}.json", f"theirs/trials/{key(2)}.json"):
        Path(damaged).write_bytes(b"{")
    assert "added 2 trials; 1 damaged" in cli("store", "merge", "theirs").stdout
    assert [Store(Path(".poolbench")).get("trials", key(n), Outcome) for n in (1, 2, 3)] == [DONE, None, DONE]


def test_trials_of_a_plugin_that_read_another_file_are_not_merged(cli, study, write):
    own = {"plugins": [str(write("mine.py", PLUGIN))], "operators": ["mine"]}
    write("gain.txt", "3")
    study(store="theirs", seeds=[1], **own)
    write("gain.txt", "2")
    study(**own)
    assert "small is left out" in cli("store", "merge", "theirs").stdout
    assert study(seeds=[0, 1], **own) == 2


def test_a_store_of_format_1_is_listed_and_merged(cli):
    cli("store", "merge", Path(__file__).parents[1] / "fixtures/format-1/store")
    assert listing(cli)["unused"]["trials"] == 6


@pytest.mark.parametrize("words", [["list"], ["prune", "--store", "."], ["merge", "missing"]])
def test_a_folder_that_is_no_store_is_refused_and_none_is_made(cli, words):
    result = cli("store", *words)
    assert (result.exit_code, "no store at" in result.stderr, Path(".poolbench").exists()) == (2, True, False)
