"""Verdicts on a family of comparisons."""

from collections.abc import Sequence
from dataclasses import dataclass

from poolbench.analysis.samples import Results
from poolbench.analysis.statistics import ALPHA, FEWEST, Estimate, estimate, holm
from poolbench.results.metrics import METRICS, MetricName
from poolbench.results.report import Comparison


@dataclass(frozen=True)
class Judged:
    comparison: Comparison
    drops: bool = False
    """Significantly worse by more than the margin."""


def judge(pairs: Sequence[tuple[Results, Results]], metric: MetricName, margin: float) -> list[Judged]:
    """Compare each pair's first with its second. Holm's adjustment runs over all pairs that can be tested."""
    sign = METRICS[metric].sign
    judged = [Judged(_untested(ours, theirs, metric)) for ours, theirs in pairs]
    tested = {index: found for index, pair in enumerate(pairs) if (found := _estimate(*pair, metric))}
    differs = holm([each.p for each in tested.values()])
    matches = holm([each.p_within(margin) for each in tested.values()])
    drops = holm([each.p_below(-margin) if sign > 0 else each.p_above(margin) for each in tested.values()])
    for (index, found), p_differs, p_matches, p_drops in zip(tested.items(), differs, matches, drops, strict=True):
        verdict, needed = "equivalent", None
        if p_differs < ALPHA:
            verdict = "better" if sign * found.difference > 0 else "worse"
        elif p_matches >= ALPHA:
            verdict, needed = (
                "inconclusive",
                found.seeds_needed(margin, len(tested), pairs[index][0].setting.folds or 1),
            )
        figures = {name: getattr(found, name) for name in ("difference", "interval", "p", "test", "effect_size")}
        figures |= {"p_adjusted": p_differs, "verdict": verdict, "seeds_needed": needed, "note": None}
        judged[index] = Judged(judged[index].comparison.model_copy(update=figures), p_drops < ALPHA)
    return judged


def _estimate(ours: Results, theirs: Results, metric: MetricName) -> Estimate | None:
    if ours.shortfall or theirs.shortfall:
        return None
    resolution = 1 / max(ours.setting.sizes.get("test", 0), 1) if METRICS[metric].fraction else 0
    return estimate(ours.sample(metric), theirs.sample(metric), ours.setting.folds, resolution)


def _untested(ours: Results, theirs: Results, metric: MetricName) -> Comparison:
    a, b, shortfall = ours.mean(metric), theirs.mean(metric), ours.shortfall or theirs.shortfall
    return Comparison(
        setting=ours.setting.name,
        candidate=ours.operator.label,
        baseline=theirs.operator.label,
        metric=metric,
        difference=None if a is None or b is None else a - b,
        interval=None,
        p=None,
        p_adjusted=None,
        verdict="inconclusive",
        test="none",
        note=shortfall or f"a test needs at least {FEWEST} seeds",
    )
