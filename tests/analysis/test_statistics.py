import numpy as np
import pytest
from scipy import stats

from poolbench.analysis.statistics import estimate

A, B = np.random.default_rng(0).normal([[0.91], [0.9]], [[0.01], [0.02]], (2, 10))


def sample(values, first=0):
    return dict(enumerate(values, first))


def interval(found):
    return found.difference - found.half_width(0.05), found.difference + found.half_width(0.05)


def test_matching_seeds_get_scipys_paired_test():
    found, expected = estimate(sample(A), dict(reversed(sample(B).items()))), stats.ttest_rel(A, B)
    assert (found.p, *interval(found)) == pytest.approx((expected.pvalue, *expected.confidence_interval()))
    assert (found.test, found.effect_size) == ("paired", pytest.approx(expected.statistic / np.sqrt(10)))


def test_other_seeds_get_scipys_welch_test():
    found, expected = estimate(sample(A), sample(B[:6], 100)), stats.ttest_ind(A, B[:6], equal_var=False)
    assert (found.test, found.p, *interval(found)) == pytest.approx(
        ("welch", expected.pvalue, *expected.confidence_interval())
    )


def test_folds_get_the_nadeau_bengio_correction():
    t = (A - B).mean() / np.sqrt((1 / 10 + 1 / 4) * (A - B).var(ddof=1))
    found = estimate(sample(A), sample(B), folds=5)
    assert (found.test, found.p) == ("nadeau-bengio", pytest.approx(2 * stats.t.sf(abs(t), 9)))
