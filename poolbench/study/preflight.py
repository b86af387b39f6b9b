"""Everything that can be known before training: the data, the splits and each network's shapes."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from pydantic import BaseModel

from poolbench.datasets import cache
from poolbench.datasets.cache import Decoded
from poolbench.datasets.splits import draw
from poolbench.errors import InputError, Problems
from poolbench.files import digest
from poolbench.network.assembly import NetworkSpec
from poolbench.recipe.plan import Plan, Trial
from poolbench.recipe.sections import Setting
from poolbench.results.store import Store
from poolbench.study.dispatch import START_SECONDS, Dispatcher
from poolbench.study.inspection import NetworkInfo, inspect_network
from poolbench.study.keys import StoreKeys, engine_version
from poolbench.study.setting_checks import SettingChecks
from poolbench.workers.process import JobFailure

FINDINGS = "surveys"
"""The store's name for what a preflight finds."""

_MANY_IMAGES = 50_000
"""Over all trials and epochs."""


class Sizes(BaseModel):
    train: int
    validation: int
    test: int


@dataclass(frozen=True)
class Preflight:
    """`data`, `sizes` and `networks` are by the name of a setting."""

    data: Mapping[str, Decoded]
    sizes: Mapping[str, Sizes]
    networks: Mapping[str, Mapping[str, NetworkInfo]]
    """Within a setting, by the label of a variant."""
    notes: Sequence[str]
    new_findings: Mapping[str, BaseModel]
    """Those that are not in the store yet, by key."""

    def network(self, trial: Trial) -> NetworkInfo:
        return self.networks[trial.setting_name][trial.variant.label]


def run_preflight(
    plan: Plan, keys: StoreKeys, store: Store, dispatcher: Dispatcher, say: Callable[[str], None], for_gpu: bool
) -> Preflight:
    """Raises one `InputError` with every problem that it finds, and with those that reading the recipe found."""
    finder = _Finder(plan, keys, store, dispatcher)
    data = finder.load_data(say)
    sizes = finder.split(data)
    networks = finder.inspect_networks(data, for_gpu)  # last, since its worker is starting meanwhile
    notes = [f"{plan.settings[name].dataset.name}: {note}" for name, each in data.items() for note in each.notes]
    for name in data:
        notes += SettingChecks(plan, name, data[name], networks[name], finder.problems).run()
    if problems := plan.document.problems.found | finder.problems.found:
        raise InputError(*problems)
    return Preflight(data, sizes, networks, list(dict.fromkeys(notes)), finder.new_findings)


class _Finder:
    """Takes each finding from the store, or else works it out."""

    def __init__(self, plan: Plan, keys: StoreKeys, store: Store, dispatcher: Dispatcher) -> None:
        self._plan, self._keys, self._store, self._dispatcher = plan, keys, store, dispatcher
        self._trials = len(plan.settings) * len(plan.study.seeds) * len(plan.variants)
        self.problems, self.new_findings = Problems(), dict[str, BaseModel]()

    def load_data(self, say: Callable[[str], None]) -> dict[str, Decoded]:
        """A setting whose data is unusable is left out."""
        plan, loaded, data = self._plan, dict[str, Decoded | None](), {}
        for name, setting in plan.settings.items():
            dataset = setting.dataset
            if (key := digest(dataset.entry())) not in loaded:
                loaded[key] = None
                with self.problems.at(f"{plan.document.where(('dataset',))}: {dataset.name}"):
                    loaded[key] = cache.prepare(dataset, plan.registry.registration_of(dataset).origin.source, say)
            if decoded := loaded[key]:
                data[name] = decoded
        return data

    def split(self, data: Mapping[str, Decoded]) -> dict[str, Sizes]:
        document, known, sizes = self._plan.document, dict[str, Sizes](), {}
        for name in data:
            with self.problems.at(document.where(("split" if "split" in document.values else "dataset",))):
                sizes[name] = self._sizes(self._plan.settings[name], data[name], known)
        return sizes

    def _sizes(self, setting: Setting, data: Decoded, known: dict[str, Sizes]) -> Sizes:
        split, seed = setting.split, self._plan.study.seeds[0]
        key = digest([engine_version(), data.digest, split.model_dump(), setting.validation, seed])
        if not (sizes := known.get(key) or self._store.get(FINDINGS, key, Sizes)):
            # This study is new. If it is also long, its workers can start while the preflight goes on.
            if sum(data.counts) * setting.training.epochs * self._trials > _MANY_IMAGES:
                self._dispatcher.pool.widen(self._trials)
            parts = [draw(data, split, setting.validation, seed, fold) for fold in split.fold_numbers()]
            sizes = self.new_findings[key] = Sizes(**{part: len(own) for part, own in parts[0]._asdict().items()})
        known[key] = sizes
        return sizes

    def inspect_networks(self, data: Mapping[str, Decoded], for_gpu: bool) -> dict[str, dict[str, NetworkInfo]]:
        specs: dict[str, NetworkSpec] = {}
        wanted: dict[str, dict[str, str]] = defaultdict(dict)
        for name in data:
            setting = self._plan.settings[name]
            for variant in self._plan.variants:
                spec = NetworkSpec.of(setting, variant.operator, data[name])
                parts = map(self._keys.component, (setting.architecture, variant.operator))
                key = digest([*parts, setting.pool, spec.shape, spec.classes, for_gpu])
                wanted[name][variant.label], specs[key] = key, spec
        found = {key: info for key in specs if (info := self._store.get(FINDINGS, key, NetworkInfo))}
        results = self._dispatcher.results(
            deque(key for key in specs if key not in found),
            lambda key: self._dispatcher.job(partial(inspect_network, specs[key], for_gpu=for_gpu)),
            width=self._trials,
            delay=START_SECONDS,
        )
        for key, result in results:
            found[key] = NetworkInfo(fault=result.cause) if isinstance(result, JobFailure) else result
            if not (found[key].fault or found[key].problem):
                self.new_findings[key] = found[key]
        return {name: {label: found[key] for label, key in wanted[name].items()} for name in data}
