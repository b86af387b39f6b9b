"""Decides which entries get more seeds, from the comparisons so far and nothing else."""

from collections.abc import Mapping, Sequence
from typing import Literal

from poolbench.analysis.looks import next_look
from poolbench.results.report import Comparison, StopReason

When = Literal["decided", "answered"]
SeedCounts = Mapping[tuple[str, str], int]
"""By the name of a setting and the label of an entry."""


def next_round(counts: SeedCounts, comparisons: Sequence[Comparison], when: When, max_seeds: int) -> SeedCounts:
    """How many seeds each entry should have after the next round. The study is over when that changes nothing."""
    wanted = dict(counts)
    for pair in open_comparisons(comparisons, when):
        entries = (pair.setting, pair.candidate), (pair.setting, pair.baseline)
        look = min(next_look(min(counts[entry] for entry in entries)), max_seeds)
        for entry in entries:
            wanted[entry] = max(wanted[entry], look)
    return wanted


def open_comparisons(comparisons: Sequence[Comparison], when: When) -> list[Comparison]:
    """Those that are worth more seeds."""
    return [pair for pair in _undecided(comparisons, when) if not pair.needs_test_data]


def stop_reason(comparisons: Sequence[Comparison], when: When) -> StopReason:
    """Why `next_round` asks for nothing more."""
    if open_comparisons(comparisons, when):
        return "max_seeds"
    if _undecided(comparisons, when):
        return "test-data"
    if any(pair.verdict == "inconclusive" for pair in comparisons):
        return "answered"
    return "no-verdict" if any(pair.interval is None for pair in comparisons) else "decided"


def _undecided(comparisons: Sequence[Comparison], when: When) -> list[Comparison]:
    """With `answered`, a candidate that cannot beat one baseline needs no verdict against the others."""
    beaten = {
        (pair.setting, pair.candidate)
        for pair in comparisons
        if when == "answered" and (pair.outmatched or pair.verdict in ("worse", "equivalent"))
    }
    return [
        pair for pair in comparisons if pair.verdict == "inconclusive" and (pair.setting, pair.candidate) not in beaten
    ]
