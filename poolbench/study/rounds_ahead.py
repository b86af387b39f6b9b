"""The rounds that a study has still to train when a dry run stops, as far as they can be foreseen."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from poolbench.analysis.looks import next_look
from poolbench.recipe.plan import Trial
from poolbench.recipe.sections import Study
from poolbench.study.entries import Entry
from poolbench.study.rounds import Rounds
from poolbench.study.runner import TrialRunner
from poolbench.study.tuning import Search
from poolbench.training.cohort import Cohort

Round = list[Cohort]


class RoundsAhead(NamedTuple):
    certain: list[Round]
    more_tuning: list[Round]
    """If `tune: auto` tries as many rates again."""
    more_seeds: list[Round]
    """If `seeds: auto` takes every entry to its limit."""

    @property
    def all(self) -> list[Round]:
        return [*self.certain, *self.more_tuning, *self.more_seeds]


def rounds_ahead(study: Study, rounds: Rounds, runner: TrialRunner) -> RoundsAhead:
    """An entry's first variant stands in for one that tuning has still to choose."""
    asked: set[str] = set()

    def pending(trials: Iterable[Trial]) -> list[Round]:
        fresh = [trial for trial in trials if runner.key(trial) not in asked]
        asked.update(map(runner.key, fresh))
        return [cohorts] if (cohorts := runner.pending(fresh)) else []

    if rounds.is_finished:
        return RoundsAhead([], [], [])
    first = pending(rounds.next_trials)
    widens = study.tune and study.tune.learning_rate == "auto" and any(map(rounds.tuning.get, rounds.next_trials))
    tested = pending(trial for entry in rounds.entries for trial in _trials(study, entry, range(entry.seeds)))
    more_seeds, look = list[Round](), max(entry.seeds for entry in rounds.entries)
    while study.seeds == "auto" and look < study.stopping.max_seeds:
        places = range(look, look := min(next_look(look), study.stopping.max_seeds))
        more_seeds += pending(trial for entry in rounds.entries for trial in _trials(study, entry, places))
    return RoundsAhead(first + tested, first if widens else [], more_seeds)


def _trials(study: Study, entry: Entry, places: range) -> Iterator[Trial]:
    """On the seeds at these places. With k folds, each fold has its own search, whose winner is the one tested."""
    for seed in places if study.seeds == "auto" else (study.seeds[place] for place in places):
        for fold in entry.setting.split.fold_numbers():
            searched = Search(study, [entry], [seed], fold).trials(entry) if entry.has_folds else {}
            trials = [trial for own in searched.values() for trial in own]
            yield from trials or [entry.trials.get((seed, fold)) or entry.trial(entry.variant, seed, fold)]
