"""How decisive and how right verdicts are, on resamples of a bank of real trainings.

python benchmarks/seed_bank.py BANK.npz [RESAMPLES]

In the bank, `operators` names the operators, and `numpy.unpackbits(right, axis=-1)` is operators × seeds × test images,
with 1 where the prediction was right. The default baselines are the baselines, and the others are candidates.
"""

import sys

import numpy as np
from resampling import MARGIN, Array, Family, decided, false_verdicts, samplings_of

from poolbench.recipe.document import DEFAULT_BASELINES

FEW_IMAGES = 200
SOME_IMAGES = 2000


def load(path: str) -> tuple[Array, int]:
    """The bank with its candidates first, and their number."""
    with np.load(path) as bank:
        is_baseline = np.isin(bank["operators"], DEFAULT_BASELINES)
        right = np.unpackbits(bank["right"], axis=-1)
    return right[np.argsort(is_baseline, kind="stable")], int((~is_baseline).sum())


def decisiveness(right: Array, candidates: int, resamples: int) -> None:
    """Each resample takes the bank's seeds in another order."""
    random, accuracies, samplings, found = np.random.default_rng(0), right.mean(2), samplings_of(right), []
    for _ in range(resamples):
        order = random.permutation(right.shape[1])
        family = Family(accuracies[:, order], candidates, samplings[:, order])
        comparisons, trials = family.grow("decided")
        fixed = [decided(family.look(seeds)) for seeds in (3, 5)]
        found.append([*fixed, decided(comparisons), trials, family.grow("answered")[1]])
    three, five, grown, trials, answered = np.mean(found, 0)
    print(f"decided of {len(comparisons)}: {three:.2f} with 3 seeds, {five:.2f} with 5")
    print(f"seeds: auto decides {grown:.2f} in {trials:.0f} trials, and is answered in {answered:.0f}")


def validity(right: Array, candidates: int, resamples: int, images: int) -> None:
    """Each resample draws seeds and test images with replacement, so the whole bank's differences are the true ones."""
    random, seeds, found = np.random.default_rng(0), right.shape[1], []
    for _ in range(resamples):
        drawn = right[:, :, random.integers(right.shape[2], size=images)][:, random.integers(seeds, size=seeds)]
        family = Family(drawn.mean(2), candidates, samplings_of(drawn))
        truths, last = family.pairs(right.mean((1, 2))), family.look(seeds)
        low, high = np.transpose([pair.interval for pair in last if pair.interval])
        covered = (low <= truths) & (truths <= high)
        wrong = [false_verdicts(look, truths, MARGIN) for look in (family.look(3), last, family.grow()[0])]
        found.append([np.mean(covered), all(covered), *wrong, family.ever_wrong(truths)])
    each, together, three, every, auto, ever = np.mean(found, 0)
    print(f"with {images:,} test images and {seeds} seeds, intervals cover {each:.1%}, and all at once {together:.1%}")
    print(
        f"  families with a false verdict: {three:.1%} with 3 seeds, {every:.1%} with {seeds},"
        f" {auto:.1%} with auto, {ever:.1%} looking after every seed"
    )


def main() -> None:
    right, candidates = load(sys.argv[1])
    resamples = int(sys.argv[2]) if len(sys.argv) > 2 else 200
    decisiveness(right, candidates, resamples)
    for images in (FEW_IMAGES, SOME_IMAGES):
        validity(right, candidates, resamples, images)


if __name__ == "__main__":
    main()
