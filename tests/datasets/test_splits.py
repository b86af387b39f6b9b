import itertools

import numpy as np
import pytest

from poolbench import InputError
from poolbench.datasets.cache import decode
from poolbench.datasets.splits import Split, draw
from poolbench.plugin import Data, Part


def data(copies=1, test=False):
    """150 images of one class and 50 of another, in order of class."""
    images = np.random.default_rng(0).integers(0, 256, (240, 4, 4), dtype=np.uint8)
    train = Part(images[:200].repeat(copies, 0), np.repeat([0, 1], [150 * copies, 50 * copies]))
    return decode(Data(["many", "few"], train, Part(images[200:], np.arange(40) % 2) if test else None))


def counts(decoded, part):
    return np.bincount(decoded.labels()[0][part]).tolist()


def test_the_official_test_set_is_kept_and_validation_is_stratified():
    decoded = data(test=True)
    parts = draw(decoded, Split(), 0.2, seed=0, fold=None)
    assert parts.test.tolist() == list(range(200, 240))
    assert (counts(decoded, parts.train), counts(decoded, parts.validation)) == ([120, 40], [30, 10])


def test_a_drawn_test_set_is_the_same_for_every_seed_so_that_no_seed_validates_on_it():
    decoded = data()
    first, second = (draw(decoded, Split(method="random"), 0.1, seed, None) for seed in (0, 1))
    assert counts(decoded, first.test) == [30, 10]
    assert first.test.tolist() == second.test.tolist()
    assert first.validation.tolist() != second.validation.tolist()


def test_folds_are_stratified_and_test_every_image_once():
    decoded = data()
    tests = [draw(decoded, Split(folds=5), 0.1, 0, fold).test for fold in range(5)]
    assert sorted(np.concatenate(tests)) == list(range(200))
    assert all(counts(decoded, test) == [30, 10] for test in tests)


@pytest.mark.parametrize("subset", [40, 0.2])
def test_a_subset_is_stratified(subset):
    decoded = data(test=True)
    parts = draw(decoded, Split(subset=subset, test_subset=10), 0, 0, None)
    assert (counts(decoded, parts.train), len(parts.validation), counts(decoded, parts.test)) == ([30, 10], 0, [5, 5])


@pytest.mark.parametrize(("split", "fold"), [(Split(), None), (Split(folds=3), 1)])
def test_duplicates_never_straddle_a_drawn_split(split, fold):
    decoded = data(copies=3)
    parts = draw(decoded, split, 0.1, 0, fold)
    pictures = [{image.tobytes() for image in decoded.images()[part]} for part in parts]
    assert sum(map(len, parts)) == 600
    assert all(not a & b for a, b in itertools.combinations(pictures, 2))


def test_a_class_too_small_for_the_folds_is_named():
    with pytest.raises(InputError, match="'few' is too small for 60 folds: it has 50"):
        draw(data(), Split(folds=60), 0.1, 0, 0)
