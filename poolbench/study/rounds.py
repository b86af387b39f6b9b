"""What a study trains, round by round: first to tune, then seeds until its comparisons are decided.

Each round follows from the results of those before it. A later run therefore goes through the same rounds, taking
their trials from the store, and a higher limit only adds rounds at the end.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress

from poolbench.analysis.stopping import next_round, open_comparisons, stop_reason
from poolbench.recipe.plan import Plan, Trial, Variant
from poolbench.render.blocks import counted, listed
from poolbench.render.progress import round_summary
from poolbench.results.outcome import Outcome
from poolbench.results.report import Comparison, StopReason
from poolbench.study.entries import Entry
from poolbench.study.round_trainer import RoundTrainer
from poolbench.study.tuning import Search, tuning_seeds

Place = tuple[int, int | None]
"""A seed and a fold."""


class _UnfinishedError(Exception):
    """A round was left unfinished, by a dry run or after `fail_fast`."""


class Rounds:
    """Its attributes describe the study at any moment, so that an interrupted one can be reported too."""

    def __init__(self, plan: Plan, entries: list[Entry], trainer: RoundTrainer, say: Callable[[str], None]) -> None:
        self._study, self._trainer, self._say = plan.study, trainer, say
        self.entries = entries
        self.tuning: dict[Trial, Entry] = {}
        """Every trial that a search has asked for."""
        self.next_trials: Sequence[Trial] = []
        """Those of the round that is under way, or that the study ended before."""
        self.stopped: StopReason | None = "unfinished" if plan.study.seeds == "auto" else None
        self.is_finished = False
        self.notes: list[str] = []
        self._outcomes: dict[Trial, Outcome] = {}
        self._chosen: dict[Entry, Variant] = {}

    @property
    def seeds(self) -> Sequence[int]:
        """Those that any entry has been given."""
        given = self._study.seeds
        return range(max(entry.seeds for entry in self.entries)) if given == "auto" else given

    def tested(self) -> list[Trial]:
        """By setting, then by seed and fold."""
        places, by_setting = {seed: place for place, seed in enumerate(self.seeds)}, defaultdict[str, list[Trial]](list)
        for entry in self.entries:
            by_setting[entry.setting_name] += entry.trials.values()
        return [
            trial
            for trials in by_setting.values()
            for trial in sorted(trials, key=lambda trial: (places[trial.seed], trial.fold or 0))
        ]

    def typical(self) -> list[Trial]:
        """The tested trials that have the variant which their entry is shown with."""
        shown = {entry: entry.variant for entry in self.entries}
        return [trial for entry in self.entries for trial in entry.trials.values() if trial.variant == shown[entry]]

    def run(self, look: Callable[[], Sequence[Comparison]]) -> None:
        """`look` judges the trials that there are."""
        with suppress(_UnfinishedError):
            self._tune_without_folds()
            self._catch_up()
            if self._study.seeds == "auto":
                self.stopped = self._add_seeds(look)
            self.is_finished = True

    def _add_seeds(self, look: Callable[[], Sequence[Comparison]]) -> StopReason:
        stopping = self._study.stopping
        while True:
            comparisons = look()
            self._say(round_summary(len(self.seeds), comparisons, open_comparisons(comparisons, stopping.when)))
            entries = {(entry.setting_name, entry.label): entry for entry in self.entries}
            counts = {key: entry.seeds for key, entry in entries.items()}
            wanted = next_round(counts, comparisons, stopping.when, stopping.max_seeds)
            if wanted == counts:
                return stop_reason(comparisons, stopping.when)
            if self._trainer.is_out_of_time:
                return "minutes"
            self._grow({entry: wanted[key] for key, entry in entries.items()})

    def _grow(self, wanted: Mapping[Entry, int]) -> None:
        """Give each entry this many seeds, or as many as there is time for."""
        while not self._trainer.is_out_of_time and any(entry.seeds < count for entry, count in wanted.items()):
            for entry, count in wanted.items():
                entry.seeds = min(count, entry.seeds + (self._trainer.seeds_at_once or count))
            self._catch_up()

    def _tune_without_folds(self) -> None:
        """One search for each setting, whose choice holds for all seeds."""
        settings = _by_setting(entry for entry in self.entries if not entry.has_folds)
        searches = [Search(self._study, entries, tuning_seeds(self._study), None) for entries in settings]
        self._search(searches)
        for search in searches:
            self._chosen |= {entry: search.winner(entry, self._outcomes) for entry in search.entries}
            ends = (search.rates[0], search.rates[-1]) if len(search.rates) > 2 else ()
            winners = (self._chosen[entry] for entry in search.entries)
            if at_an_end := [variant for variant in winners if variant.learning_rate in ends]:
                where = f"in {search.entries[0].setting_name}, " if len(searches) > 1 else ""
                labels = listed([variant.label for variant in at_an_end])
                self.notes.append(f"{where}the best rate for {labels} lies at an end of those that were tried")

    def _catch_up(self) -> None:
        """Train each entry on those of its seeds that it lacks."""
        lacking: dict[Place, list[Entry]] = defaultdict(list)
        for entry in self.entries:
            for seed in self.seeds[: entry.seeds]:
                for fold in entry.setting.split.fold_numbers():
                    if (seed, fold) not in entry.trials:
                        lacking[seed, fold].append(entry)
        # One fold's validation images are other folds' test images, so each fold of each seed has a search of its own.
        searches = [
            (Search(self._study, entries, [seed], fold), seed)
            for (seed, fold), all_entries in lacking.items()
            for entries in _by_setting(entry for entry in all_entries if entry.has_folds)
        ]
        self._search([search for search, _ in searches])
        chosen = {
            (entry, seed, search.fold): search.winner(entry, self._outcomes)
            for search, seed in searches
            for entry in search.entries
        }
        for (seed, fold), entries in lacking.items():
            for entry in entries:
                variant = chosen[entry, seed, fold] if entry.has_folds else self._chosen[entry]
                entry.trials[seed, fold] = entry.trial(variant, seed, fold)
        self._train([trial for trial in self.tested() if trial not in self._outcomes], tuning=False)

    def _search(self, searches: Sequence[Search]) -> None:
        while searches:
            trials = {
                trial: entry
                for search in searches
                for entry in search.entries
                for own in search.trials(entry).values()
                for trial in own
                if trial not in self._outcomes
            }
            self.tuning |= trials
            if trials:
                variants = counted(len({(trial.setting_name, trial.variant) for trial in trials}), "variant")
                rates = listed([f"{rate:g}" for rate in sorted({trial.learning_rate for trial in trials})])
                self._say(f"Tuning: {variants}, with learning rate {rates}")
            self._train(list(trials), tuning=True)
            searches = [search for search in searches if search.widen(self._outcomes)]

    def _train(self, trials: Sequence[Trial], tuning: bool) -> None:
        self.next_trials = trials
        outcomes = self._trainer.train(trials, tuning) if trials else {}
        if outcomes is None:
            raise _UnfinishedError
        self._outcomes |= outcomes
        self.next_trials = []


def _by_setting(entries: Iterable[Entry]) -> list[list[Entry]]:
    grouped = defaultdict(list)
    for entry in entries:
        grouped[entry.setting_name].append(entry)
    return list(grouped.values())
