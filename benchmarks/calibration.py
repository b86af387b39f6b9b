"""How often an operator is called better or worse than itself, on real trainings.

One operator is trained on many seeds. Disjoint groups of seeds then play candidates and baselines, and are judged as
one family: with a fixed number of seeds, with `seeds: auto`, and by someone who looks after every seed.
"""

import tempfile

import numpy as np
from resampling import MARGIN, Family, false_verdicts
from tabulate import tabulate

import poolbench

SEEDS, CAP, BASELINES, FAMILIES = 240, 30, 4, 400
FIXED_SEEDS = (3, 6, CAP)
RECIPE = {
    "dataset": "digits",
    "architecture": "lenet5",
    "operators": ["max"],
    "baselines": [],
    "seeds": SEEDS,
    "training": {"epochs": 3, "batch_size": 32, "learning_rate": 0.003},
}


def main() -> None:
    with tempfile.TemporaryDirectory() as store:
        trials = poolbench.run(RECIPE, store=store).trials
    accuracies = np.array([trial.metrics["accuracy"] for trial in trials])
    samplings = np.empty(SEEDS, object)
    samplings[:] = [trial.sampling for trial in trials]
    print(f"accuracy {accuracies.mean():.2%} ± {accuracies.std(ddof=1):.2%} over {SEEDS} seeds")
    random, rows = np.random.default_rng(0), []
    for candidates in (1, 4):
        wrong, truths = [], np.zeros(candidates * BASELINES)
        for _ in range(FAMILIES):
            groups = random.choice(SEEDS, (candidates + BASELINES, CAP), replace=False)
            family = Family(accuracies[groups], candidates, samplings[groups])
            looks = [*map(family.look, FIXED_SEEDS), family.grow()[0]]
            wrong.append([*(false_verdicts(look, truths, MARGIN) for look in looks), family.ever_wrong(truths)])
        rows.append([f"{candidates} × {BASELINES}", *np.mean(wrong, 0)])
    headers = ["families with a false verdict", *(f"{seeds} seeds" for seeds in FIXED_SEEDS), "auto", "every seed"]
    print(tabulate(rows, headers, "github", floatfmt=".1%"))


if __name__ == "__main__":
    main()
