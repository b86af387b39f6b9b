"""The operators of a study as they are tested: one entry for each, however many variants it was chosen from."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from poolbench.analysis.looks import first_look
from poolbench.operators.rank_pool import default_k
from poolbench.operators.standard import AvgTopK, TMaxAvg
from poolbench.recipe.plan import Plan, Trial, Variant
from poolbench.recipe.sections import Setting
from poolbench.study.inspection import NetworkInfo
from poolbench.study.preflight import Preflight

_THRESHOLDS = (0.5, 0.7, 0.9)


@dataclass(eq=False)
class Entry:
    """One operator in one setting, with the trials that the study has asked of it so far."""

    setting_name: str
    setting: Setting
    variants: list[Variant]
    """What tuning chooses from, before learning rates are added."""
    seeds: int
    """How many of the study's seeds it has been given."""
    trials: dict[tuple[int, int | None], Trial] = field(default_factory=dict)
    """Those that are tested, by seed and fold."""

    def trial(self, variant: Variant, seed: int, fold: int | None) -> Trial:
        return Trial(self.setting_name, self.setting, variant, seed, fold)

    @property
    def has_folds(self) -> bool:
        return self.setting.split.method == "k-fold"

    @property
    def variant(self) -> Variant:
        """The one that was chosen; with k folds, the commonest choice."""
        counts = Counter(trial.variant for trial in self.trials.values())
        return counts.most_common(1)[0][0] if counts else self.variants[0]

    @property
    def sweep(self) -> str | None:
        """The name that its variants share, if it has several or is itself one of a sweep."""
        first = self.variants[0]
        return first.sweep or (first.label if len(self.variants) > 1 else None)

    @property
    def label(self) -> str:
        """The chosen variant's, unless there is no one choice."""
        is_settled = len(self.variants) == 1 or (self.trials and not self.has_folds)
        return self.variant.label if is_settled else str(self.sweep)


def entries_of(plan: Plan, preflight: Preflight) -> list[Entry]:
    """Where there is nothing to choose on, or the recipe plans every trial, each variant of a sweep is an entry."""
    study, entries = plan.study, list[Entry]()
    for name, setting in plan.settings.items():
        chooses = bool(preflight.summaries[name].sizes["validation"]) and (
            study.tune is not None or study.seeds == "auto"
        )
        first_round = min(first_look(setting.split.method == "k-fold"), study.stopping.max_seeds)
        seeds, sweeps = first_round if study.seeds == "auto" else len(study.seeds), defaultdict(list)
        for variant in plan.variants:
            sweeps[variant.role, (chooses and variant.sweep) or variant.label].append(variant)
        for first, *others in sweeps.values():
            is_tuned = study.tune and study.tune.covers_baselines and first.role == "baseline" and not others
            variants = _baseline_variants(first, preflight.networks[name][first.label]) if is_tuned else [first]
            entries.append(Entry(name, setting, [*variants, *others], seeds))
    return entries


def _baseline_variants(baseline: Variant, network: NetworkInfo) -> list[Variant]:
    """Avg-TopK and T-Max-Avg at each K and T that is tried. Only a value that is at its default is varied."""
    operator = baseline.operator
    if not isinstance(operator, AvgTopK) or type(operator) not in (AvgTopK, TMaxAvg):
        return [baseline]
    changes: list[dict[str, float]] = [{}]
    if operator.k is None and network.windows:
        values = min(network.windows)
        # K = 1 is max and the whole window is avg, which are baselines already.
        other_ks = {k for k in (-(-values // 4), -(-3 * values // 4)) if 1 < k < values} - {default_k(values)}
        changes += [{"k": k} for k in sorted(other_ks)]
    if isinstance(operator, TMaxAvg) and operator.threshold == TMaxAvg().threshold:
        changes = [change | {"threshold": threshold} for change in changes for threshold in _THRESHOLDS]
    return [
        replace(baseline, operator=operator.model_copy(update=change), tuned=tuple(change.items()))
        for change in changes
    ]
