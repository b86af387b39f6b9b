"""How often an operator is called better or worse than itself, on real trainings.

One operator is trained on many seeds. Disjoint groups of seeds then play a candidate and four baselines, and are
judged as one family.
"""

import tempfile
from dataclasses import replace

import numpy as np

import poolbench
from poolbench.analysis.samples import gather
from poolbench.analysis.verdicts import judge

SEEDS, GROUP, BASELINES, FAMILIES = 200, 6, 4, 2000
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
        ((results,),) = gather(poolbench.run(RECIPE, store=store)).values()
    random, alarms, covered = np.random.default_rng(0), 0, []
    for _ in range(FAMILIES):
        groups = random.choice(SEEDS, (1 + BASELINES, GROUP), replace=False)
        candidate, *baselines = (
            replace(results, trials=[results.trials[i] for i in each], planned=GROUP) for each in groups
        )
        pairs = [each.comparison for each in judge([(candidate, other) for other in baselines], "accuracy", 0.005)]
        alarms += any(pair.verdict in ("better", "worse") for pair in pairs)
        covered += [pair.interval[0] <= 0 <= pair.interval[1] for pair in pairs if pair.interval]
    print(f"mean accuracy {results.mean('accuracy'):.2%} over {SEEDS} seeds")
    print(f"a false verdict in {alarms / FAMILIES:.1%} of {FAMILIES} families; intervals cover {np.mean(covered):.1%}")


if __name__ == "__main__":
    main()
