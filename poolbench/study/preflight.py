"""Everything that can be known before training: the data, the splits and each network's shapes."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module

from pydantic import BaseModel

from poolbench.datasets.cache import Decoded
from poolbench.datasets.summary import summarize
from poolbench.errors import InputError, Problems
from poolbench.files import digest
from poolbench.network.assembly import NetworkSpec
from poolbench.recipe.plan import Plan, Trial
from poolbench.recipe.sections import Setting
from poolbench.results.data_summary import DataSummary
from poolbench.results.store import Store
from poolbench.study.data import read_data, split_data
from poolbench.study.dispatch import START_SECONDS, Dispatcher
from poolbench.study.inspection import NetworkInfo, inspect_network
from poolbench.study.keys import StoreKeys, engine_version
from poolbench.study.setting_checks import SettingChecks
from poolbench.workers.process import JobFailure

FINDINGS = "surveys"
"""The store's name for what a preflight finds."""

_MANY_IMAGES = 50_000
"""Over all trials and epochs."""


@dataclass(frozen=True)
class Preflight:
    """`data`, `summaries` and `networks` are by the name of a setting."""

    data: Mapping[str, Decoded]
    summaries: Mapping[str, DataSummary]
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
    data = read_data(plan, finder.problems, say)
    networks = finder.inspect_networks(data, for_gpu)
    found = split_data(plan, data, finder.summary, finder.problems)
    notes = list(found.notes)
    for name in data:
        notes += SettingChecks(plan, name, data[name], networks[name], finder.problems).run()
    if problems := plan.document.problems.found | finder.problems.found:
        raise InputError(*problems)
    return Preflight(data, found.summaries, networks, list(dict.fromkeys(notes)), finder.new_findings)


class _Finder:
    """Takes each finding from the store, or else works it out."""

    def __init__(self, plan: Plan, keys: StoreKeys, store: Store, dispatcher: Dispatcher) -> None:
        self._plan, self._keys, self._store, self._dispatcher = plan, keys, store, dispatcher
        self._trials = len(plan.settings) * len(plan.study.expected_seeds) * len(plan.variants)
        self.problems, self.new_findings = Problems(), dict[str, BaseModel]()
        self._summaries: dict[str, DataSummary] = {}

    def summary(self, setting: Setting, data: Decoded) -> DataSummary:
        split, seed = setting.split, self._plan.study.expected_seeds[0]
        key = digest([engine_version(), data.model_dump(), split.model_dump(), setting.validation, seed])
        if not (summary := self._summaries.get(key) or self._store.get(FINDINGS, key, DataSummary)):
            summary = self.new_findings[key] = summarize(data, split, setting.validation, seed)
        self._summaries[key] = summary
        return summary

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
        if len(found) < len(specs):
            # This study is new. The splits need scikit-learn, which can be imported while the workers are busy.
            threading.Thread(target=import_module, args=["sklearn.model_selection"]).start()
            epochs = {name: self._plan.settings[name].training.epochs for name in data}
            if any(sum(data[name].counts) * epochs[name] * self._trials > _MANY_IMAGES for name in data):
                self._dispatcher.pool.widen(self._trials)  # it is also long, so all its workers can start now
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
