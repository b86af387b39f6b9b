"""Verdicts on a family of comparisons."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from poolbench.analysis import outlook, sampling
from poolbench.analysis.family import Adjusted, Evidence, adjust
from poolbench.analysis.looks import share_at
from poolbench.analysis.samples import Results
from poolbench.analysis.shrinkage import moderate
from poolbench.analysis.statistics import ALPHA, FEWEST, Estimate, estimate
from poolbench.results.metrics import METRICS, MetricName
from poolbench.results.outcome import BLOCKS
from poolbench.results.report import Comparison, Verdict

Pair = tuple[Results, Results]


def judge(pairs: Sequence[Pair], metric: MetricName, margin: float, sequential: bool = False) -> list[Comparison]:
    """Compare each pair's first with its second. The family is all the pairs that can be tested.

    `sequential` says that the results had a say in how many seeds there are, as they do with `seeds: auto`.
    """
    obstacles = [_obstacle(pair, metric) for pair in pairs]
    compared = [_on_common_seeds(pair) if sequential else pair for pair in pairs]
    comparisons = [_untested(pair, metric, *obstacle) for pair, obstacle in zip(compared, obstacles, strict=True)]
    plain = {
        index: found
        for index, (pair, (_, note)) in enumerate(zip(compared, obstacles, strict=True))
        if not note and (found := _estimate(*pair, metric))
    }
    family = _evidence({index: (compared[index], found) for index, found in plain.items()}, metric, sequential)
    adjusted = dict(zip(family, adjust(list(family.values())), strict=True))
    sign, undecided = METRICS[metric].sign, sum(each.p >= ALPHA for each in adjusted.values())
    for index, evidence in family.items():
        found, own = evidence.own, adjusted[index]
        verdict = _verdict(found.difference, own, metric, margin)
        figures = {
            "difference": found.difference,
            "interval": (found.difference - own.half_width, found.difference + own.half_width),
            "p": plain[index].p,
            "p_adjusted": own.p,
            "verdict": verdict,
            "test": found.test,
            "effect_size": found.effect_size,
            "note": None,
            "outmatched": verdict != "better" and outlook.is_outmatched(found, sign, margin),
        }
        if verdict == "inconclusive":
            level, no_loss = ALPHA * evidence.share / undecided, sign * found.difference - own.half_width >= -margin
            figures["needs_test_data"] = outlook.needs_test_data(found, sign, margin, level, no_loss)
            if sequential:
                folds = compared[index][0].setting.folds or 1
                figures["seeds_needed"] = outlook.seeds_needed(found, margin, undecided, folds)
        comparisons[index] = comparisons[index].model_copy(update=figures)
    return comparisons


def _verdict(difference: float, adjusted: Adjusted, metric: MetricName, margin: float) -> Verdict:
    if adjusted.p < ALPHA:
        return "better" if METRICS[metric].sign * difference > 0 else "worse"
    return "equivalent" if abs(difference) + adjusted.half_width < margin else "inconclusive"


def _obstacle(pair: Pair, metric: MetricName) -> tuple[Verdict, str | None]:
    """The verdict that the pair has without a test, and the reason if none may be made."""
    for each in pair:
        if each.failed:
            return "failed", each.shortfall
    for each in pair:
        if each.learning.bars_verdict(metric):
            return "nothing-learned", each.learning.cause
    return "inconclusive", pair[0].shortfall or pair[1].shortfall


def _on_common_seeds(pair: Pair) -> Pair:
    """One of the two may have gone on for the sake of its other comparisons."""
    common = pair[0].seeds & pair[1].seeds
    if common and common in (pair[0].seeds, pair[1].seeds):
        return pair[0].on_seeds(common), pair[1].on_seeds(common)
    return pair


def _estimate(ours: Results, theirs: Results, metric: MetricName) -> Estimate | None:
    resolution = 1 / max(ours.setting.sizes.get("test", 0), 1) if METRICS[metric].fraction else 0
    return estimate(ours.sample(metric), theirs.sample(metric), ours.setting.folds, resolution)


def _evidence(tested: dict[int, tuple[Pair, Estimate]], metric: MetricName, sequential: bool) -> dict[int, Evidence]:
    settings: dict[str, dict[tuple[str, str], Estimate]] = defaultdict(dict)
    for (ours, theirs), plain in tested.values():
        own = _with_test_images(ours, theirs, plain, metric)
        settings[ours.setting.name][ours.operator.label, theirs.operator.label] = own
    moderated = {name: moderate(estimates) for name, estimates in settings.items()}
    family = {}
    for index, ((ours, theirs), _) in tested.items():
        name, labels = ours.setting.name, (ours.operator.label, theirs.operator.label)
        looks = share_at(min(len(ours.seeds), len(theirs.seeds))) if sequential else 1
        share = looks / (ours.contenders * theirs.contenders)
        family[index] = Evidence(settings[name][labels], moderated[name].get(labels), share)
    return family


def _with_test_images(ours: Results, theirs: Results, plain: Estimate, metric: MetricName) -> Estimate:
    """The degrees of freedom are the fewer of the seeds' and the blocks', which errs on the safe side."""
    units = min(sampling.count_units(ours), sampling.count_units(theirs))
    if not units or _are_the_same_networks(ours, theirs, plain):
        return plain
    paired = plain.test != "welch"
    a, b = (sorted(each.sound, key=lambda trial: (trial.seed, trial.fold or 0)) for each in (ours, theirs))
    variance = sampling.image_variance(a, b, metric, paired) + sampling.unseen_variance(ours, metric)
    freedom = min(plain.freedom, max(min(units, BLOCKS) - 1, 1))
    return replace(plain, image_variance=variance, freedom=freedom)


def _are_the_same_networks(ours: Results, theirs: Results, plain: Estimate) -> bool:
    """Losses that agree to the last digit come from the same function, and no other test set would tell them apart."""
    if plain.error or not all("loss" in trial.metrics for trial in (*ours.sound, *theirs.sound)):
        return False
    return ours.sample("loss") == theirs.sample("loss")


def _untested(pair: Pair, metric: MetricName, verdict: Verdict, note: str | None) -> Comparison:
    ours, theirs = pair
    a, b = ours.mean(metric), theirs.mean(metric)
    return Comparison(
        setting=ours.setting.name,
        candidate=ours.operator.label,
        baseline=theirs.operator.label,
        metric=metric,
        difference=None if a is None or b is None else a - b,
        interval=None,
        p=None,
        p_adjusted=None,
        verdict=verdict,
        test="none",
        note=note or f"a test needs at least {FEWEST} seeds",
        seeds=min(len(ours.seeds), len(theirs.seeds)),
    )
