"""How often a family has a false verdict, in simulations that are chosen to be awkward.

python benchmarks/simulations.py [FAMILIES]
"""

import sys
from dataclasses import dataclass, field

import numpy as np
from resampling import MARGIN, Array, Family, false_verdicts
from tabulate import tabulate

CAP = 30
CHANCE = 0.1
FIXED_SEEDS = (3, 5, 6, 12)


@dataclass
class Scenario:
    """Values are shares of accuracy. Where there is one for each operator, the candidates come first."""

    candidates: int = 4
    baselines: int = 4
    leads: float | list[float] = 0
    spreads: float | list[float] = 0.008
    spread_variation: float = 0
    """The deviation of the spreads' logarithms, drawn anew for each family."""
    collapses: float | list[float] = 0
    """The probability that a trial ends at chance."""
    operators: int = field(init=False)

    def __post_init__(self) -> None:
        self.operators = self.candidates + self.baselines

    def draw(self, random: np.random.Generator) -> tuple[Family, Array]:
        """A family, and the true difference in each of its comparisons."""
        shape, ones = (self.operators, CAP), np.ones(self.operators)
        means, collapses = 0.45 + ones * self.leads, ones * self.collapses
        spreads = random.lognormal(0, self.spread_variation, self.operators) * self.spreads
        accuracies = random.normal(means[:, None], spreads[:, None], shape) + random.normal(0, 0.01, CAP)
        accuracies[random.random(shape) < collapses[:, None]] = CHANCE
        family = Family(accuracies, self.candidates)
        return family, family.pairs(means + collapses * (CHANCE - means))


SCENARIOS = {
    "equal operators, 1 × 4": Scenario(candidates=1),
    "equal operators, 4 × 4": Scenario(),
    "one candidate 3 times as unsteady": Scenario(spreads=[0.024] + [0.008] * 7),
    "one candidate 10 times as unsteady": Scenario(spreads=[0.08] + [0.008] * 7),
    "a candidate and a baseline 3 times as unsteady": Scenario(spreads=[0.024] + [0.008] * 6 + [0.024]),
    "spreads that vary by a factor of 2": Scenario(spread_variation=0.7),
    "an unsteady tie among clear differences": Scenario(
        leads=[0, 0.1, 0.1, 0.1, 0, -0.1, -0.1, -0.1], spreads=[0.024] + [0.008] * 7
    ),
    "every operator collapses in 5% of trials": Scenario(collapses=0.05),
    "one candidate collapses in 10% of trials": Scenario(collapses=[0.1] + [0] * 7),
    "differences of exactly the margin": Scenario(leads=[MARGIN] * 4 + [0] * 4, spreads=0.001),
    "the same, with one candidate 3 times as unsteady": Scenario(
        leads=[MARGIN] * 4 + [0] * 4, spreads=[0.003] + [0.001] * 7
    ),
}


def false_rates(scenario: Scenario, families: int) -> list[float]:
    """With each fixed number of seeds, with `seeds: auto`, and for someone who looks after every seed."""
    random, wrong = np.random.default_rng(0), []
    for _ in range(families):
        family, truths = scenario.draw(random)
        looks = [*map(family.look, FIXED_SEEDS), family.grow()[0]]
        wrong.append([*(false_verdicts(look, truths, MARGIN) for look in looks), family.ever_wrong(truths)])
    return list(np.mean(wrong, 0))


def main() -> None:
    families = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
    rows = [[name, *false_rates(scenario, families)] for name, scenario in SCENARIOS.items()]
    headers = ["families with a false verdict", *(f"{seeds} seeds" for seeds in FIXED_SEEDS), "auto", "every seed"]
    print(tabulate(rows, headers, "github", floatfmt=".1%"))


if __name__ == "__main__":
    main()
