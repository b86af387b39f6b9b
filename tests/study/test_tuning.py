"""`tune`, and sweeps under `seeds: auto`."""

import math
from collections import defaultdict

import pytest

from poolbench import InputError
from poolbench.analysis.gates import against_baselines, against_older
from poolbench.render.html import figures_by_setting
from poolbench.results.outcome import Outcome

SWEEP = [{"name": "alpha", "alpha": [0.25, 0.75]}]
RATES = [0.001, 0.003, 0.01]


def peaking_at(rates):
    """Each operator does best at a rate of its own, and with the larger values of its parameters."""

    def accuracy(trial):
        params = trial.variant.operator.params()
        size = sum(params.get(name) or 0 for name in ("alpha", "k", "threshold"))
        return 0.7 + 0.05 * size - 0.05 * abs(math.log10(trial.learning_rate / rates[trial.variant.operator.name]))

    return accuracy


def rates_tried(report):
    rates = defaultdict(set)
    for trial in report.tuning:
        rates[trial.entry].add(trial.learning_rate)
    return {entry: sorted(own) for entry, own in rates.items()}


def test_every_operator_gets_the_same_search_and_only_winners_are_tested(run, recipe, scripted):
    asked = scripted(peaking_at({"alpha": 0.003, "max": 0.001, "avg": 0.01}))
    report = run(recipe | {"operators": SWEEP, "tune": {"learning_rate": RATES}, "seeds": 5})
    chosen = {"alpha(alpha=0.75)": 0.003, "max": 0.001, "avg": 0.01}
    assert {each.label: each.learning_rate for each in report.leaderboard} == chosen
    assert {(trial.label, trial.learning_rate) for trial in report.trials} == set(chosen.items())
    assert rates_tried(report) == dict.fromkeys(chosen, RATES)
    assert (len(report.trials), len(report.tuning), len(asked), len(report.comparisons)) == (15, 24, 39, 2)
    assert not {trial.seed for trial in report.tuning} & set(report.seeds)
    assert not any(trial.metrics for trial in report.tuning)
    assert "untuned" not in report.answer
    assert "the best rate for max and avg lies at an end of those that were tried" in report.notes


def test_the_choice_ignores_the_test_set(run, recipe, scripted):
    scripted(
        lambda trial: Outcome(
            status="ok", metrics={"accuracy": trial.learning_rate}, validation={"accuracy": 1 - trial.learning_rate}
        )
    )
    assert {trial.learning_rate for trial in run(recipe | {"tune": {"learning_rate": RATES}}).trials} == {0.001}


def test_auto_widens_for_everyone_and_tunes_the_default_baselines(run, recipe, scripted):
    scripted(peaking_at(defaultdict(lambda: 0.001, alpha=0.01)))
    del recipe["baselines"]
    report = run(recipe | {"operators": SWEEP, "tune": "auto"})
    assert list(rates_tried(report).values()) == [[0.00032, 0.001, 0.0032, 0.01, 0.032]] * 5
    operators = {each.label: each for each in report.settings[0].operators}
    assert operators["alpha(alpha=0.75)"].learning_rate == 0.01
    assert operators["avg-topk"].params == {"k": 3}
    assert operators["t-max-avg"].params == {"k": 3, "threshold": 0.9, "condition": "max"}
    assert "untuned" not in report.answer
    assert run(report.recipe).trials == report.trials


def test_a_rate_that_diverges_loses_and_fails_nothing_but_a_crash_fails_the_gates(run, recipe, scripted):
    for status, fine in (("diverged", True), ("failed", False)):
        scripted(lambda trial, status=status: Outcome(status=status, error="x") if trial.learning_rate > 0.005 else 0.8)
        report = run(recipe | {"tune": {"learning_rate": RATES}}, fail_fast=fine)
        assert (report.ok, against_baselines(report, None).passed, len(report.trials)) == (fine, fine, 6)
        assert max(trial.learning_rate for trial in report.trials) < 0.005


def test_no_folds_choice_sees_another_folds_validation_images(run, recipe, scripted):
    """They are this fold's test images. Here they speak loudly for the other variant."""

    def accuracy(trial):
        alpha = trial.variant.operator.params().get("alpha", 0)
        return 0.6 - 0.05 * alpha if (trial.seed, trial.fold) == (0, 0) else 0.6 + 0.4 * alpha

    scripted(accuracy)
    report = run(recipe | {"operators": SWEEP, "tune": {"learning_rate": RATES[:2]}, "split": {"folds": 3}})
    chosen = [trial.params["alpha"] for trial in report.trials if trial.label == "alpha(alpha=…)"]
    assert chosen == [0.25] + [0.75] * 5
    assert (len(report.tuning), report.comparisons[0].test) == (6 * (3 + 1 + 1), "nadeau-bengio")


def test_with_auto_seeds_a_sweep_is_chosen_first_and_still_meets_an_older_full_report(run, recipe, scripted):
    scripted(peaking_at(defaultdict(lambda: 0.001)))
    full, chosen = (run(recipe | {"operators": SWEEP, "seeds": seeds}) for seeds in (6, "auto"))
    assert [len({trial.label for trial in report.trials}) for report in (full, chosen)] == [4, 3]
    assert all(report.answer.endswith("while max and avg went untuned.") for report in (full, chosen))
    assert against_older(full, chosen, None, None, None).passed


@pytest.mark.parametrize(
    ("baselines", "label"),
    [
        ({}, "t-max-avg"),
        ({"baselines": ["t-max-avg"]}, "t-max-avg"),
        ({"baselines": [{"name": "t-max-avg", "threshold": 0.3}]}, "baseline t-max-avg(threshold=0.3)"),
    ],
)
def test_sweeping_a_baselines_operator_leaves_the_baseline_in_place(run, recipe, scripted, baselines, label):
    scripted(lambda trial: 0.8)
    del recipe["baselines"]
    report = run(recipe | {"operators": [{"name": "t-max-avg", "threshold": [0.3, 0.7]}], **baselines})
    assert label in [pair.baseline for pair in report.comparisons]


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"tune": "auto", "validation": 0}, "tune chooses on validation data"),
        ({"tune": "auto", "training": {"learning_rate": RATES}}, "cannot be swept"),
        ({"tune": {"learning_rate": []}}, "a list of rates above 0"),
        ({"tune": {"learning_rate": [0.1, 0.1]}}, "a rate is repeated"),
        ({"tune": "yes"}, "give auto, or a list"),
        ({"seeds": "many"}, "give auto, a count"),
        ({"seeds": [-1]}, "greater than or equal to 0"),
        ({"stopping": {"when": "answerd"}}, "did you mean answered"),
        ({"stopping": {"max_seeds": 5000}}, "less than or equal to 1000"),
    ],
)
def test_what_cannot_be_tuned_or_stopped_is_refused_by_cause(run, recipe, changes, problem):
    with pytest.raises(InputError, match=problem):
        run(recipe | changes)


def test_a_tuned_trial_is_the_trial_that_a_recipe_with_its_rate_trains(run, recipe, trained):
    study = recipe | {"baselines": ["max"], "seeds": 1, "tune": {"learning_rate": [1e-7, 0.003], "seeds": 1}}
    tuned = run(study)
    trained.clear()
    plain = run(study | {"tune": None, "training": {"epochs": 2, "learning_rate": 0.003}})
    assert (plain.trials, trained) == (tuned.trials, [])


@pytest.mark.parametrize("split", [{}, {"folds": 2}])
def test_the_page_draws_what_tuning_tried(run, recipe, scripted, split):
    scripted(peaking_at(defaultdict(lambda: 0.003)))
    ((_, figures),) = figures_by_setting(run(recipe | {"operators": SWEEP, "tune": "auto", "split": split}))
    drawn = {each.name: each.content.decode() for each in figures.draw("svg")}
    assert list(drawn) == ["differences", "rates", "sweep-1"]
    assert ("0.0032" in drawn["rates"], "validation accuracy" in drawn["sweep-1"]) == (True, True)
