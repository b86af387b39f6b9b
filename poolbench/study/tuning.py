"""Chooses each entry's variant and learning rate on validation data, by the same search for every operator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from poolbench.analysis.choice import choose, has_learned
from poolbench.recipe.plan import Trial, Variant
from poolbench.recipe.sections import DEFAULT_TUNING_SEEDS, Study
from poolbench.results.metrics import MetricName
from poolbench.results.outcome import Outcome
from poolbench.study.entries import Entry

_FIRST_TUNING_SEED = 1_000_000
_RATE_STEP = 10**0.5
_MOST_STEPS = 6
"""How far `tune: auto` goes from the recipe's rate: a factor of 1,000 either way."""


def tuning_seeds(study: Study) -> list[int]:
    """Seeds that no tested trial has. A variant that won by luck would otherwise take that luck into its verdict."""
    count, taken = (
        study.tune.seeds if study.tune else DEFAULT_TUNING_SEEDS,
        set(() if study.seeds == "auto" else study.seeds),
    )
    spare = range(_FIRST_TUNING_SEED, _FIRST_TUNING_SEED + count + len(taken))
    return [seed for seed in spare if seed not in taken][:count]


@dataclass
class Search:
    """One setting's search, on some seeds. All its entries try the same learning rates."""

    study: Study
    entries: Sequence[Entry]
    seeds: Sequence[int]
    fold: int | None
    _steps: list[int] = field(default_factory=lambda: [-1, 0, 1])
    """With `tune: auto`: the rates that are tried, in steps from the recipe's."""

    @property
    def rates(self) -> Sequence[float | None]:
        """From low to high. None stands for the setting's own rate."""
        if not self.study.tune:
            return [None]
        if self.study.tune.learning_rate != "auto":
            return sorted(self.study.tune.learning_rate)
        centre = self.entries[0].setting.training.learning_rate
        return [float(f"{centre * _RATE_STEP**step:.2g}") if step else centre for step in self._steps]

    def trials(self, entry: Entry) -> dict[Variant, list[Trial]]:
        """Nothing is trained for an entry that has only one variant to choose from."""
        variants = [replace(variant, learning_rate=rate) for rate in self.rates for variant in entry.variants]
        seeds = self.seeds if len(variants) > 1 else []
        return {variant: [entry.trial(variant, seed, self.fold) for seed in seeds] for variant in variants}

    def winner(self, entry: Entry, outcomes: Mapping[Trial, Outcome], metric: MetricName | None = None) -> Variant:
        results = {variant: [outcomes[trial] for trial in own] for variant, own in self.trials(entry).items()}
        return choose(results, metric or self.study.metric)

    def widen(self, outcomes: Mapping[Trial, Outcome]) -> bool:
        """Add a rate beyond each end at which some entry's winner lies. Returns whether any was added."""
        if not self.study.tune or self.study.tune.learning_rate != "auto":
            return False
        best, rates, steps = {self._promising_rate(entry, outcomes) for entry in self.entries}, self.rates, self._steps
        lower = [steps[0] - 1] if rates[0] in best and steps[0] > -_MOST_STEPS else []
        higher = [steps[-1] + 1] if rates[-1] in best and steps[-1] < _MOST_STEPS else []
        self._steps = [*lower, *steps, *higher]
        return bool(lower or higher)

    def _promising_rate(self, entry: Entry, outcomes: Mapping[Trial, Outcome]) -> float | None:
        """While every rate leaves the network at chance, only the loss shows which way is better."""
        winner = self.winner(entry, outcomes)
        results = [outcomes[trial] for trial in self.trials(entry)[winner]]
        if any(each.status == "failed" for each in results):  # the operator is broken, at whatever rate
            return None
        return (winner if has_learned(results) else self.winner(entry, outcomes, "loss")).learning_rate
