import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from poolbench.analysis.leaderboard import analyse

A, B = np.random.default_rng(0).normal([[0.91], [0.9]], [[0.01], [0.02]], (2, 10))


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
    assert found.verdict == expected
    assert found.interval[0] - 1e-9 <= shift <= found.interval[1] + 1e-9


def test_a_small_family_gets_holms_adjustment_of_scipys_p(made_up):
    others = {name: B + shift for name, shift in (("max", -0.02), ("avg", -0.005), ("min", 0.002))}
    pairs = made_up({"s": {"new": A, **others}}, baselines=others).comparisons
    plain = [stats.ttest_rel(A, values).pvalue for values in others.values()]
    assert plain == sorted(plain)
    assert [pair.p for pair in pairs] == pytest.approx(plain)
    assert [pair.p_adjusted for pair in pairs] == pytest.approx(np.maximum.accumulate(np.multiply(plain, [3, 2, 1])))


def test_one_image_more_in_each_of_three_seeds_proves_nothing(made_up):
    assert verdict(made_up, [0.9001, 0.8001, 0.7001], [0.9, 0.8, 0.7]).verdict != "better"


@pytest.mark.parametrize(
    ("ours", "expected", "note"),
    [([0.99, 0.98], "inconclusive", "at least 3 seeds"), ([0.99, 0.98, 0.99, None], "failed", "1 failed of 4")],
)
def test_too_few_seeds_or_a_failed_trial_get_no_test(made_up, ours, expected, note):
    found = verdict(made_up, ours, [0.5, 0.51, 0.5, 0.52][: len(ours)])
    assert (found.verdict, found.p, found.interval) == (expected, None, None)
    assert note in found.note


def test_only_a_study_that_may_go_on_says_how_many_seeds_would_decide(made_up):
    noise = (B - B.mean()) / B.std(ddof=1)
    planned = made_up({"s": {"new": A + 0.004 + 0.01 * noise, "max": A}}, margin=0)
    assert planned.comparisons[0].seeds_needed is None
    needed = analyse(planned.model_copy(update={"stopped": "max_seeds"})).comparisons[0].seeds_needed
    decided = []
    for values in np.random.default_rng(1).normal(0.9, 0.01, (150, needed)):
        report = made_up({"s": {"new": values + 0.004, "max": [0.9] * needed}}, margin=0)
        decided.append(analyse(report.model_copy(update={"stopped": "max_seeds"})).comparisons[0].verdict == "better")
    assert 0.72 < np.mean(decided) < 0.95


def test_the_interval_never_contradicts_the_verdict(made_up):
    @given(st.integers(0, 2**32), st.integers(3, 8), st.sampled_from([1, 4, 5]), st.sampled_from([None, "decided"]))
    def check(seed, seeds, candidates, stopped):
        random, labels = np.random.default_rng(seed), list("abcdefghi")[: candidates + 4]
        values = random.normal(0.8, 0.01, (9, 1)) + random.lognormal(-6, 1, (9, 1)) * random.normal(size=(9, seeds))
        report = made_up({"s": dict(zip(labels, values, strict=False))}, baselines=labels[:4], margin=0.01)
        for pair in analyse(report.model_copy(update={"stopped": stopped})).comparisons:
            low, high = pair.interval
            read = "equivalent" if max(-low, high) < 0.01 else "inconclusive"
            assert pair.verdict == ("better" if low > 0 else "worse" if high < 0 else read)
            assert (pair.p_adjusted < 0.05) == (pair.verdict in ("better", "worse"))

    check()


def test_one_erratic_candidate_does_not_hide_clear_differences_between_the_others(made_up):
    noise = np.random.default_rng(0).normal(0, 0.003, (8, 6))
    values = dict(zip("abcdefgh", noise + np.repeat([0.85, 0.8], 4)[:, None], strict=True))
    values["a"][0] = 0.1
    pairs = made_up({"s": values}, baselines="efgh").comparisons
    assert [pair.verdict for pair in pairs] == ["inconclusive"] * 4 + ["better"] * 12


def test_rejected_variants_are_not_in_the_family(made_up):
    variants = {f"a({number})": B + 0.01 * number for number in range(5)}
    validation = {label: values.mean() for label, values in variants.items()}
    (swept,) = made_up({"s": {**variants, "max": A}}, validation=validation).comparisons
    assert (swept.candidate, swept.p_adjusted) == ("a(4)", verdict(made_up, variants["a(4)"], A).p_adjusted)


def test_each_fold_chooses_its_variant_on_its_own_validation_images(made_up):
    report = made_up(
        {"s": {"a(1)": [0.7] * 6, "a(2)": [0.9] * 6, "max": [0.5] * 6}}, folds=3, validation={"a(1)": 0.6, "a(2)": 0.8}
    )
    for trial in report.trials:
        if (trial.label, trial.fold) == ("a(1)", 0):
            trial.validation["accuracy"] = 0.81
    (pair,) = analyse(report).comparisons
    assert (pair.candidate, pair.difference) == ("a(…)", pytest.approx((0.7 + 0.9 + 0.9) / 3 - 0.5))
