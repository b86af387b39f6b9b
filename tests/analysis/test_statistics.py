import numpy as np
import pytest
from scipy import stats

from poolbench.analysis.statistics import estimate, holm

A, B = np.random.default_rng(0).normal([[0.91], [0.9]], [[0.01], [0.02]], (2, 10))


def sample(values, first=0):
    return dict(enumerate(values, first))


def test_matching_seeds_get_scipys_paired_test():
    found, expected = estimate(sample(A), dict(reversed(sample(B).items()))), stats.ttest_rel(A, B)
    assert (found.p, *found.interval) == pytest.approx((expected.pvalue, *expected.confidence_interval()))
    assert (found.test, found.effect_size) == ("paired", pytest.approx(expected.statistic / np.sqrt(10)))
    one_sided = [
        stats.ttest_1samp(A - B, bound, alternative=side).pvalue for bound, side in ((-0.03, "greater"), (0.03, "less"))
    ]
    assert found.p_within(0.03) == pytest.approx(max(one_sided))


def test_other_seeds_get_scipys_welch_test():
    found, expected = estimate(sample(A), sample(B[:6], 100)), stats.ttest_ind(A, B[:6], equal_var=False)
    assert (found.test, found.p, *found.interval) == pytest.approx(
        ("welch", expected.pvalue, *expected.confidence_interval())
    )


def test_folds_get_the_nadeau_bengio_correction():
    t = (A - B).mean() / np.sqrt((1 / 10 + 1 / 4) * (A - B).var(ddof=1))
    found = estimate(sample(A), sample(B), folds=5)
    assert (found.test, found.p) == ("nadeau-bengio", pytest.approx(2 * stats.t.sf(abs(t), 9)))


def test_holm_steps_down_and_never_reorders():
    assert holm([0.01, 0.04, 0.03, 0.005, 0.9]) == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.9])


def verdict(made_up, ours, theirs, **options):
    return made_up({"s": {"new": list(ours), "max": list(theirs)}}, **options).comparisons[0]


@pytest.mark.parametrize(
    ("shift", "noise", "metric", "expected"),
    [
        (0.05, 1, "accuracy", "better"),
        (-0.05, 1, "accuracy", "worse"),
        (-0.05, 1, "loss", "better"),
        (0, 0.05, "accuracy", "equivalent"),
        (0, 1, "accuracy", "inconclusive"),
        (0, 0, "accuracy", "equivalent"),
        (0.05, 0, "accuracy", "better"),
    ],
)
def test_the_four_verdicts(made_up, shift, noise, metric, expected):
    found = verdict(made_up, A + shift + noise * (B - B.mean()), A, metric=metric)
    assert (found.verdict, found.seeds_needed is not None) == (expected, expected == "inconclusive")
    assert found.interval[0] <= shift + 1e-9
    assert found.interval[1] >= shift - 1e-9


def test_one_image_more_in_each_of_three_seeds_proves_nothing(made_up):
    assert verdict(made_up, [0.9001, 0.8001, 0.7001], [0.9, 0.8, 0.7]).verdict != "better"


@pytest.mark.parametrize(
    ("ours", "note"), [([0.99, 0.98], "at least 3 seeds"), ([0.99, 0.98, 0.99, None], "1 failed of 4")]
)
def test_too_few_seeds_or_a_failed_trial_get_no_test(made_up, ours, note):
    found = verdict(made_up, ours, [0.5, 0.51, 0.5, 0.52][: len(ours)])
    assert (found.verdict, found.p, found.interval) == ("inconclusive", None, None)
    assert note in found.note


def test_the_seeds_needed_give_about_four_chances_in_five(made_up):
    noise = (B - B.mean()) / B.std(ddof=1)
    needed = verdict(made_up, A + 0.004 + 0.01 * noise, A, margin=0).seeds_needed
    draws = np.random.default_rng(1).normal(0.004, 0.01, (4000, needed))
    assert (stats.ttest_1samp(draws, 0, axis=1).pvalue < 0.05).mean() == pytest.approx(0.8, abs=0.03)


def test_equal_operators_are_told_apart_at_most_one_time_in_twenty_and_intervals_cover(made_up):
    random, families, alarms, covered = np.random.default_rng(0), 1000, 0, []
    labels = ["new", "newer", "max", "avg", "third"]
    for _ in range(families):
        values = 0.9 + random.normal(0, 0.01, (2, 1, 5)) + random.normal(0, 0.005, (2, 5, 5))
        results = {name: dict(zip(labels, own.tolist(), strict=True)) for name, own in zip("ab", values, strict=True)}
        pairs = made_up(results, baselines=labels[2:]).comparisons
        alarms += any(pair.verdict in ("better", "worse") for pair in pairs)
        covered += [pair.interval[0] <= 0 <= pair.interval[1] for pair in pairs]
    assert stats.binomtest(alarms, families, 0.05, alternative="greater").pvalue > 0.05
    assert alarms > 10
    assert np.mean(covered) == pytest.approx(0.95, abs=0.007)
