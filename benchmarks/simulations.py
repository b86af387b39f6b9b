"""How often a family has a false verdict, in simulations that are chosen to be awkward.

python benchmarks/simulations.py [NUMBER...]

The numbers, from 0, pick scenarios. By default all are run.
"""

import sys
from dataclasses import dataclass, field

import numpy as np
from resampling import MARGIN, Array, Family, false_verdicts
from scipy.special import stdtrit

from poolbench.analysis.looks import MOST_SEEDS, share_at
from poolbench.analysis.statistics import ALPHA, FEWEST

CAP = 30
CHANCE = 0.1
FIXED_SEEDS = (3, 5, 6, 12)
FAMILIES, GROWN_FAMILIES = 2000, 400
"""With a fixed number of seeds, and with the many looks of a growing number."""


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
    "equal operators, 1 × 1": Scenario(candidates=1, baselines=1),
    "equal operators, 1 × 4": Scenario(candidates=1),
    "equal operators, 4 × 4": Scenario(),
    "one candidate with 3 times the deviation": Scenario(spreads=[0.024] + [0.008] * 7),
    "one candidate with 7 times the deviation": Scenario(spreads=[0.056] + [0.008] * 7),
    "one candidate with 20 times the deviation": Scenario(spreads=[0.16] + [0.008] * 7),
    "a candidate and a baseline with 3 times the deviation": Scenario(spreads=[0.024] + [0.008] * 6 + [0.024]),
    "spreads that vary by a factor of 2": Scenario(spread_variation=0.7),
    "three clear winners, and a tie with 5 times the deviation": Scenario(
        leads=[0, 0.3, 0.3, 0.3, 0, 0, 0, 0], spreads=[0.04] + [0.008] * 7
    ),
    "every operator collapses in 5% of trials": Scenario(collapses=0.05),
    "one candidate collapses in 10% of trials": Scenario(collapses=[0.1] + [0] * 7),
    "differences of exactly the margin": Scenario(leads=[MARGIN] * 4 + [0] * 4, spreads=0.001),
    "the same, and one candidate with 3 times the deviation": Scenario(
        leads=[MARGIN] * 4 + [0] * 4, spreads=[0.003] + [0.001] * 7
    ),
}


def false_rates(scenario: Scenario) -> list[float]:
    """With each fixed number of seeds, with `seeds: auto`, and for someone who looks after every seed."""
    random, fixed, grown = np.random.default_rng(0), [], []
    for number in range(FAMILIES):
        family, truths = scenario.draw(random)
        fixed.append([false_verdicts(family.look(seeds), truths, MARGIN) for seeds in FIXED_SEEDS])
        if number < GROWN_FAMILIES:
            grown.append([false_verdicts(family.grow()[0], truths, MARGIN), family.ever_wrong(truths)])
    return [*np.mean(fixed, 0), *np.mean(grown, 0)]


def endless_looking(studies: int = 20_000) -> float:
    """How often one comparison of equal operators ever gets a verdict, if it is looked at after every possible seed."""
    random, sums, squares, wrong = (
        np.random.default_rng(0),
        np.zeros(studies),
        np.zeros(studies),
        np.zeros(studies, bool),
    )
    for seeds in range(1, MOST_SEEDS + 1):
        differences = random.normal(size=studies)
        sums, squares = sums + differences, squares + differences**2
        if seeds >= FEWEST:
            t = sums / np.sqrt(seeds * (squares - sums**2 / seeds) / (seeds - 1))
            wrong |= np.abs(t) > -stdtrit(seeds - 1, ALPHA * share_at(seeds) / 2)
    return float(wrong.mean())


def main() -> None:
    names = [list(SCENARIOS)[int(number)] for number in sys.argv[1:]] or list(SCENARIOS)
    print("| Scenario |", *(f"{seeds} seeds |" for seeds in FIXED_SEEDS), "auto | every seed |")
    for name in names:
        print(f"| {name} |", *(f"{rate:.1%} |" for rate in false_rates(SCENARIOS[name])), flush=True)
    if not sys.argv[1:]:
        print(f"One comparison, looked at after every seed to {MOST_SEEDS:,}: {endless_looking():.1%}")


if __name__ == "__main__":
    main()
