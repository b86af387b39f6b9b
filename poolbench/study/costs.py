"""What each operator costs, alone and in its network. The operators of a setting are timed together, after training."""

from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import BaseModel

from poolbench.files import digest
from poolbench.network.assembly import NetworkSpec
from poolbench.recipe.plan import Trial
from poolbench.results.store import Store
from poolbench.study.dispatch import Call, Dispatcher
from poolbench.study.keys import StoreKeys
from poolbench.study.latency import Inference, time_networks
from poolbench.study.machine import Machine
from poolbench.study.preflight import Preflight
from poolbench.study.stopwatch import Figure
from poolbench.study.timing import Placed, relative_costs
from poolbench.training.cohort import WorkerContext

Costs = dict[tuple[str, str], dict[str, Any]]
"""Fields of an `OperatorRecord`, by the name of a setting and the label of a variant."""

_WEIGHTS_AT_ONCE = 3e8
"""Networks are timed together only as far as their weights fit in about a gigabyte."""


class _Timings(BaseModel):
    """Of operators that were timed together, by each one's key. An unsteady figure is None."""

    ratios: dict[str, Figure | None] = {}
    networks: dict[str, Inference] = {}

    @property
    def is_steady(self) -> bool:
        return all(self.ratios.values()) and all(each.seconds for each in self.networks.values())


@dataclass(frozen=True)
class _Timer:
    preflight: Preflight
    keys: StoreKeys
    machine: Machine

    def jobs(self, trials: list[Trial]) -> dict[str, tuple[Call, dict[str, str]]]:
        """For one setting's variants, by store key: a job, and the key that each variant's label has in its result."""
        setting, data = trials[0].setting, self.preflight.data[trials[0].setting_name]
        names = {trial.variant.label: self.keys.component(trial.variant.operator) for trial in trials}
        networks = {names[trial.variant.label]: self.preflight.network(trial) for trial in trials}
        unordered = {names[trial.variant.label]: trial.variant.operator for trial in trials}
        operators = {key: unordered[key] for key in sorted(unordered)}
        placed = {key: Placed(operator, networks[key].swaps) for key, operator in operators.items()}
        swaps, batch_size = {key: each.swaps for key, each in placed.items()}, setting.training.batch_size
        jobs: dict[str, Call] = {self._key(swaps, batch_size): partial(_time_operators, placed, batch_size)}
        specs = [(key, NetworkSpec.of(setting, operator, data)) for key, operator in operators.items()]
        size = max(int(_WEIGHTS_AT_ONCE // max(1, *(each.weights for each in networks.values()))), 1)
        network = self.keys.component(setting.architecture), setting.pool, specs[0][1].shape, len(data.classes)
        for group in (dict(specs[start : start + size]) for start in range(0, len(specs), size)):
            jobs[self._key(list(group), network)] = partial(_time_networks, group)
        return {key: (job, names) for key, job in jobs.items()}

    def _key(self, *parts: object) -> str:
        return digest([*parts, self.machine.device, self.machine.hardware])


def measure_costs(
    trials: Iterable[Trial],
    preflight: Preflight,
    keys: StoreKeys,
    store: Store,
    dispatcher: Dispatcher,
    machine: Machine,
) -> Costs:
    """An unsteady figure is left out, and the next run tries again."""
    by_setting: dict[str, dict[str, Trial]] = defaultdict(dict)
    for trial in trials:
        by_setting[trial.setting_name][trial.variant.label] = trial
    timer = _Timer(preflight, keys, machine)
    jobs = {name: timer.jobs(list(own.values())) for name, own in by_setting.items()}
    calls = {key: call for own in jobs.values() for key, (call, _) in own.items()}
    timings = {key: found for key in calls if (found := store.get("costs", key, _Timings))}
    waiting = deque(key for key in calls if key not in timings or not timings[key].is_steady)
    results = dispatcher.results(waiting, lambda key: dispatcher.job(calls[key]), width=1)
    fresh = {key: found for key, found in results if isinstance(found, _Timings)}
    store.put("costs", fresh)
    timings |= fresh
    costs: Costs = defaultdict(dict)
    for name, own in jobs.items():
        for key, (_, names) in own.items():
            for label, operator in names.items():
                costs[name, label] |= _fields(timings.get(key, _Timings()), operator)
    return dict(costs)


def _fields(timings: _Timings, operator: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    if ratio := timings.ratios.get(operator):
        fields |= {"cost": ratio.value, "cost_spread": ratio.spread}
    if network := timings.networks.get(operator):
        fields["multiply_adds"] = network.multiply_adds
        if network.seconds:
            fields |= {"latency": network.seconds.value, "latency_spread": network.seconds.spread}
    return fields


def _time_operators(placed: Mapping[str, Placed], batch_size: int, context: WorkerContext) -> _Timings:
    figures = relative_costs(placed, batch_size, context)
    return _Timings(ratios={key: each if each.is_steady else None for key, each in figures.items()})


def _time_networks(specs: Mapping[str, NetworkSpec], context: WorkerContext) -> _Timings:
    return _Timings(networks=time_networks(specs, context))
