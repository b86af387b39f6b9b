"""Each operator's cost, timed alone once training is over."""

from collections import deque
from collections.abc import Iterable
from functools import partial

from poolbench.files import digest
from poolbench.recipe.plan import Trial
from poolbench.results.store import Store
from poolbench.study.dispatch import Call, Dispatcher
from poolbench.study.keys import StoreKeys
from poolbench.study.preflight import Preflight
from poolbench.study.timing import Speed, cost

Costs = dict[tuple[str, str], float]
"""By the name of a setting and the label of a variant."""


def measure_costs(
    trials: Iterable[Trial],
    preflight: Preflight,
    keys: StoreKeys,
    store: Store,
    dispatcher: Dispatcher,
    device: str,
) -> Costs:
    calls: dict[str, Call] = {}
    key_of = {}
    for pair, trial in {(trial.setting_name, trial.variant.label): trial for trial in trials}.items():
        operator, network, batch_size = trial.variant.operator, preflight.network(trial), trial.training.batch_size
        key_of[pair] = key = digest([keys.component(operator), network.swaps, batch_size, device])
        calls[key] = partial(cost, operator, network.swaps, batch_size)
    speeds = {key: speed for key in calls if (speed := store.get("costs", key, Speed))}
    waiting = deque(key for key in calls if key not in speeds)
    results = dispatcher.results(waiting, lambda key: dispatcher.job(calls[key]), width=1)
    if fresh := {key: speed for key, speed in results if isinstance(speed, Speed)}:
        store.put("costs", fresh)
    speeds |= fresh
    return {pair: speeds[key].ratio for pair, key in key_of.items() if key in speeds}
