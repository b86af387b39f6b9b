"""Small runs of the simulations in benchmarks/, which docs/statistics.md reports at full size."""

from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from poolbench.analysis.looks import LOOKS, share_at
from poolbench.recipe.sections import Stopping


@pytest.fixture
def simulations(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return import_module("simulations")


def at_most_one_in_twenty(wrong):
    return stats.binomtest(sum(wrong), len(wrong), 0.05, alternative="greater").pvalue > 0.05


def test_all_the_looks_that_a_study_can_take_spend_less_than_the_error_rate():
    assert sum(map(share_at, LOOKS)) < 1
    assert Stopping.model_json_schema()["properties"]["max_seeds"]["maximum"] == LOOKS[-1]


def test_looking_after_every_seed_to_the_highest_cap_keeps_the_guarantee(simulations):
    assert 0.02 < simulations.endless_looking(studies=5000) < 0.05


@pytest.mark.parametrize(
    "name", ["one candidate with 7 times the deviation", "three clear winners, and a tie with 5 times the deviation"]
)
def test_borrowed_variance_makes_no_false_verdicts_of_an_unsteady_operator(simulations, name):
    random = np.random.default_rng(0)
    draws = (simulations.SCENARIOS[name].draw(random) for _ in range(600))
    wrong = [simulations.false_verdicts(family.look(3), truths, family.margin) for family, truths in draws]
    assert any(wrong)
    assert at_most_one_in_twenty(wrong)


@pytest.mark.parametrize("changes", [{}, {"collapses": 0.05}, {"leads": [0.005, 0, 0], "spreads": 0.001}])
def test_a_study_that_grows_until_it_decides_is_seldom_wrong(simulations, changes):
    random, scenario = np.random.default_rng(0), simulations.Scenario(candidates=1, baselines=2, **changes)
    draws = (scenario.draw(random) for _ in range(200))
    assert at_most_one_in_twenty([simulations.false_verdicts(f.grow()[0], truths, f.margin) for f, truths in draws])


def test_borrowed_variance_decides_clear_differences_with_three_seeds(simulations):
    random, scenario = np.random.default_rng(0), simulations.Scenario(leads=[0.05] * 4 + [0] * 4)
    verdicts = [pair.verdict for _ in range(50) for pair in scenario.draw(random)[0].look(3)]
    assert verdicts.count("better") > 0.7 * len(verdicts)
