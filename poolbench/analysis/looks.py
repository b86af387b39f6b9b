"""When a study with `seeds: auto` looks at its results, and how much of the error rate each look may spend.

Neither depends on the study's cap, which is why raising the cap later keeps the guarantee.
"""

LOOKS = (2, 4, 6, 8, 10, 12, 16, 20, 24, 30, 40, 50, 64, 80, 100, 128, 160, 200, 256, 320, 400, 500, 640, 800, 1000)
"""The numbers of seeds at which rounds end."""
MOST_SEEDS = LOOKS[-1]


def first_look(has_folds: bool) -> int:
    """Two seeds are enough for a test only when each brings several folds."""
    return LOOKS[0] if has_folds else LOOKS[1]


def next_look(seeds: int) -> int:
    return next((look for look in LOOKS if look > seeds), MOST_SEEDS)


def share_at(seeds: int) -> float:
    """The share of the error rate that a look at this many seeds may spend.

    The shares of all of `LOOKS` add up to less than 1. What is left over covers the looks in between, which a cap or
    an interruption causes, since those mostly repeat their neighbours.
    """
    return 1 / (12 + seeds / 3)
