"""Stand-ins for trainings, and the rounds of `seeds: auto` played over them with poolbench's own analysis."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from poolbench.analysis.looks import first_look
from poolbench.analysis.samples import Results
from poolbench.analysis.statistics import FEWEST
from poolbench.analysis.stopping import SeedCounts, When, next_round
from poolbench.analysis.verdicts import judge
from poolbench.results.outcome import Sampling
from poolbench.results.report import Comparison, OperatorRecord, SettingRecord, TrialRecord
from poolbench.training import influence

Array = NDArray[Any]

MARGIN = 0.005
_TRIAL = TrialRecord(status="ok", setting="", operator="", label="", params={}, seed=0)


def samplings_of(right: Array, groups: Array | None = None) -> Array:
    """`right` is operators × seeds × test images, and true where the prediction was right."""
    units, found = np.arange(right.shape[2]) if groups is None else groups, np.empty(right.shape[:2], object)
    for place in np.ndindex(found.shape):
        found[place] = influence.summarise({"accuracy": influence.of_mean(right[place])}, units)
    return found


@dataclass
class Family:
    """The results that a study's operators would get, seed by seed. The candidates come first."""

    accuracies: Array
    """Operators × seeds."""
    candidates: int
    samplings: Array | None = None
    """A `Sampling` for each accuracy. Without them the test set is endless."""
    margin: float = MARGIN

    def __post_init__(self) -> None:
        self._trials: list[list[TrialRecord]] = [[] for _ in self.accuracies]
        self._setting = SettingRecord(name="", config={}, data="", classes=[], sizes={"test": 10**9}, operators=[])

    def pairs(self, values: Array) -> Array:
        """Each candidate's value less each baseline's, in the order of the comparisons."""
        return np.subtract.outer(values[: self.candidates], values[self.candidates :]).ravel()

    def look(self, seeds: int | Sequence[int], sequential: bool = False) -> list[Comparison]:
        counts = [seeds] * len(self.accuracies) if isinstance(seeds, int) else seeds
        results = [self._results(operator, count) for operator, count in enumerate(counts)]
        pairs = [(ours, theirs) for ours in results[: self.candidates] for theirs in results[self.candidates :]]
        return judge(pairs, "accuracy", self.margin, sequential)

    def grow(self, when: When = "decided") -> tuple[list[Comparison], int]:
        """The last comparisons of `seeds: auto`, and the trials that it took. The cap is the seeds that there are."""
        counts: SeedCounts = {("", str(operator)): first_look(False) for operator in range(len(self.accuracies))}
        while True:
            comparisons = self.look(list(counts.values()), sequential=True)
            wanted = next_round(counts, comparisons, when, self.accuracies.shape[1])
            if wanted == counts:
                return comparisons, sum(counts.values())
            counts = wanted

    def ever_wrong(self, truths: Array) -> bool:
        """Whether someone who raised `max_seeds` by one at a time, for every operator, would see a false verdict."""
        looks = (self.look(seeds, sequential=True) for seeds in range(FEWEST, self.accuracies.shape[1] + 1))
        return any(false_verdicts(look, truths, self.margin) for look in looks)

    def _results(self, operator: int, count: int) -> Results:
        trials = self._trials[operator]
        for seed in range(len(trials), count):
            sampling: Sampling | None = None if self.samplings is None else self.samplings[operator, seed]
            metrics = {"accuracy": float(self.accuracies[operator, seed])}
            trials.append(_TRIAL.model_copy(update={"seed": seed, "metrics": metrics, "sampling": sampling}))
        record = OperatorRecord(label=str(operator), operator="", params={}, role="candidate")
        return Results(self._setting, record, trials[:count], count)


def false_verdicts(comparisons: Sequence[Comparison], truths: Array, margin: float) -> bool:
    """Whether any verdict of better, worse or equivalent is false."""
    return any(
        {"better": truth <= 0, "worse": truth >= 0, "equivalent": abs(truth) >= margin}.get(pair.verdict, False)
        for pair, truth in zip(comparisons, truths.round(12).tolist(), strict=True)
    )


def decided(comparisons: Sequence[Comparison]) -> int:
    return sum(pair.verdict != "inconclusive" for pair in comparisons)
