"""Each operator's cost, timed alone once training is over."""

from collections import deque
from functools import partial

from poolbench.files import digest
from poolbench.recipe.plan import Plan, Variant
from poolbench.results.store import Store
from poolbench.study.dispatch import Call, Dispatcher
from poolbench.study.keys import StoreKeys
from poolbench.study.preflight import Survey
from poolbench.study.timing import Speed, cost

Costs = dict[tuple[str, Variant], float]


def measure_costs(
    plan: Plan,
    survey: Survey,
    keys: StoreKeys,
    wanted: set[tuple[str, Variant]],
    store: Store,
    dispatcher: Dispatcher,
    device: str,
) -> Costs:
    calls: dict[str, Call] = {}
    key_of = {}
    for name, variant in wanted:
        swaps, batch_size = survey.outlines[name][variant].swaps, plan.settings[name].training.batch_size
        key_of[name, variant] = key = digest([keys.component(variant.operator), swaps, batch_size, device])
        calls[key] = partial(cost, variant.operator, swaps, batch_size)
    speeds = {key: speed for key in calls if (speed := store.get("costs", key, Speed))}
    waiting = deque(key for key in calls if key not in speeds)
    results = dispatcher.results(waiting, lambda key: dispatcher.job(calls[key]), width=1)
    if fresh := {key: speed for key, speed in results if isinstance(speed, Speed)}:
        store.put("costs", fresh)
    speeds |= fresh
    return {pair: speeds[key].ratio for pair, key in key_of.items() if key in speeds}
