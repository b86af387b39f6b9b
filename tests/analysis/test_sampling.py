"""A verdict is about new data, so its interval counts the test images as well as the seeds."""

import numpy as np
import pytest

from poolbench.analysis.leaderboard import analyse
from poolbench.training import influence


@pytest.fixture
def compared(made_up):
    def compared(right, groups=None, counted=True, **changes):
        """`right` is 2 operators × seeds × test images."""
        report = made_up({"s": dict(zip(["new", "max"], right.mean(2), strict=True))})
        units = np.arange(right.shape[2]) if groups is None else groups
        for trial, own in zip(report.trials, right.reshape(-1, right.shape[2]), strict=True):
            trial.sampling = influence.summarise({"accuracy": influence.of_mean(own)}, units) if counted else None
        return analyse(report.model_copy(update=changes)).comparisons[0]

    return compared


def equal_operators(random, seeds, images, photos=1):
    """Each finds different subjects hard, and neither is better over all subjects."""
    chances = random.uniform(0.3, 1, (2, 1, images // photos)).repeat(photos, 2)
    return random.random((2, seeds, images)) < chances


def coverage(pairs):
    return np.mean([pair.interval[0] <= 0 <= pair.interval[1] for pair in pairs])


def test_intervals_cover_the_difference_on_all_images_which_seeds_alone_do_not(compared):
    random = np.random.default_rng(0)
    studies = [equal_operators(random, 20, 200) for _ in range(200)]
    assert 0.93 <= coverage(map(compared, studies)) <= 0.99
    assert coverage(compared(each, counted=False) for each in studies[:50]) < 0.8


def test_photos_of_one_subject_count_as_one(compared):
    random = np.random.default_rng(0)
    studies = [equal_operators(random, 10, 400, photos=10) for _ in range(200)]
    assert coverage(compared(each, np.arange(400) // 10) for each in studies) >= 0.93
    assert coverage(map(compared, studies[:50])) < 0.8


def test_twenty_easy_images_do_not_prove_equivalence_and_more_seeds_would_not(compared):
    pair = compared(np.ones((2, 4, 20), bool), stopped="test-data")
    assert (pair.verdict, pair.needs_test_data) == ("inconclusive", True)
    assert compared(np.ones((2, 4, 20_000), bool)).verdict == "equivalent"
