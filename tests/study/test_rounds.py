"""`seeds: auto`."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from poolbench.results.outcome import Outcome
from poolbench.study.options import Interrupted

ACCURACIES = {"alpha": 0.8, "max": 0.8, "avg": 0.6}


def by_operator(trial):
    return ACCURACIES[trial.variant.operator.name]


@pytest.fixture
def auto(recipe):
    """With no margin, alpha's tie with max can never be decided."""
    del recipe["seeds"]
    return recipe | {"margin": 0, "stopping": {"max_seeds": 10}}


def seeds_of(report):
    return {each.label: each.n for each in report.leaderboard}


def test_seeds_go_only_to_operators_with_an_open_comparison(run, auto, scripted, capsys):
    scripted(by_operator)
    report = run(auto, quiet=False)
    assert (seeds_of(report), report.stopped, report.ok) == ({"alpha": 10, "max": 10, "avg": 4}, "max_seeds", True)
    assert [(pair.verdict, pair.seeds) for pair in report.comparisons] == [("inconclusive", 10), ("better", 4)]
    assert "max_seeds: 10" in report.answer
    assert "1 of 2 comparisons decided (alpha vs avg: better); 1 open: alpha vs max" in capsys.readouterr().err


def test_a_study_ends_once_all_is_decided(run, auto, scripted):
    scripted(by_operator)
    report = run(auto | {"margin": 0.05})
    assert (report.stopped, len(report.trials)) == ("decided", 12)
    assert report.answer == "On accuracy, alpha is better than avg; equivalent to max, to within 5 points."


def test_answered_drops_a_candidate_that_cannot_beat_every_baseline(run, auto, scripted):
    scripted(lambda trial: 0.8 if trial.variant.label == "max" else 0.7)
    assert seeds_of(run(auto)) == {"max": 4, "alpha": 10, "avg": 10}
    report = run(auto, overrides={"stopping.when": "answered"})
    assert (report.stopped, len(report.trials)) == ("answered", 12)


def test_a_raised_cap_or_a_kill_ends_where_an_unbroken_run_does(run, auto, scripted):
    asked = scripted(by_operator)
    unbroken = run(auto, store="unbroken")
    asked.clear()
    assert max(seeds_of(run(auto, overrides={"stopping.max_seeds": 5})).values()) == 5

    def killed_at_seed_7(trial):
        if trial.seed == 7:
            raise KeyboardInterrupt
        return by_operator(trial)

    scripted(killed_at_seed_7)
    with pytest.raises(Interrupted) as stop:
        run(auto)
    assert (stop.value.report.partial, stop.value.report.stopped) == (True, "unfinished")
    scripted(by_operator)
    assert run(auto) == unbroken
    assert len(asked) == len(unbroken.trials)


def test_minutes_count_over_all_runs_of_a_study(run, auto, scripted, monkeypatch):
    asked = scripted(by_operator)
    clock = SimpleNamespace(monotonic=lambda: 60.0 * len(asked))
    monkeypatch.setattr("poolbench.study.round_trainer.time", clock)
    first, again = (run(auto, overrides={"stopping.minutes": 13}) for _ in range(2))
    assert (first.stopped, first.ok, again) == ("minutes", True, first)
    assert 4 < seeds_of(first)["alpha"] <= 6
    assert "minutes: 13" in first.answer
    assert run(auto, overrides={"stopping.minutes": 100}).stopped == "max_seeds"
    assert len(asked) == 24


def test_folds_that_disagree_end_the_study_early_and_ask_for_data(run, auto, scripted):
    scripted(lambda trial: 0.8 + 0.03 * (trial.fold - 1) * (trial.variant.label == "alpha"))
    report = run(auto | {"split": {"folds": 3}, "baselines": ["max"]})
    assert (report.stopped, report.seeds) == ("test-data", [0, 1])
    assert "more test data" in report.answer


def test_a_failed_operator_gets_no_more_seeds_and_is_reported_as_failed(run, auto, scripted):
    scripted(lambda trial: Outcome(status="failed", error="broke") if trial.variant.label == "alpha" else 0.8)
    report = run(auto)
    assert ({pair.verdict for pair in report.comparisons}, len(report.trials), report.ok) == ({"failed"}, 12, False)


def test_a_count_is_one_planned_look_and_nothing_advises_another(cli, write, auto, scripted):
    scripted(by_operator)
    done = cli("run", write("study.yaml", json.dumps(auto | {"seeds": 5})))
    report = json.loads(Path("results/small/report.json").read_bytes())
    assert (len(report["trials"]), report["stopped"]) == (15, None)
    assert "inconclusive" in done.stdout
    assert "would decide" not in done.stdout


def test_a_dry_run_shows_the_next_round_and_the_most_that_may_follow(cli, write, auto, scripted, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    asked = scripted(by_operator)
    shown = cli("run", write("study.yaml", json.dumps(auto)), "--dry-run").stdout
    assert ("12 trials over 4 seeds; 12 to train" in shown, "up to 30 trials" in shown, asked) == (True, True, [])


def test_without_baselines_there_is_nothing_to_decide_and_six_seeds_are_trained(run, auto, scripted):
    scripted(by_operator)
    assert seeds_of(run(auto | {"baselines": []})) == {"alpha": 6}
