"""`poolbench speed`: operators timed one at a time, in a worker set up as for training."""

import math
import re
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from functools import partial
from typing import Any

from poolbench.errors import InputError
from poolbench.plugin import Geometry, Operator
from poolbench.plugin.registry import Registration, Registry
from poolbench.recipe.plan import label
from poolbench.recipe.sections import Execution
from poolbench.recipe.standalone import configure
from poolbench.study.dispatch import Dispatcher
from poolbench.study.machine import local_machine
from poolbench.study.plugin_files import PluginFiles
from poolbench.study.stopwatch import MOST_SPREAD
from poolbench.study.timing import Speed, measure
from poolbench.training.cohort import WorkerContext
from poolbench.workers.pool import LocalPool
from poolbench.workers.process import JobFailure

_SECONDS = 0.3
"""For each operator."""
_MOST_VALUES = 2**30


def parse_shape(text: str) -> list[int]:
    sides = re.split(r"\s*[,x×]\s*", text.strip())
    if (
        len(sides) != 4
        or not all(side.isdecimal() for side in sides)
        or not 0 < math.prod(map(int, sides)) <= _MOST_VALUES
    ):
        raise InputError(f"--shape {text}: give N,C,H,W, such as 64,64,32,32, with {_MOST_VALUES:,} values at most")
    return [int(side) for side in sides]


def time_operators(
    registry: Registry,
    entries: Sequence[Registration],
    params: Mapping[str, Any],
    geometry: Geometry,
    shape: list[int],
    device: str,
) -> dict[str, Any]:
    geometry.output(min(shape[2:]))
    machine, devices = local_machine(device, workers=1)
    operators = deque(operator for entry in entries for operator in configure(registry, entry, params))
    rows: list[dict[str, Any]] = []
    with closing(LocalPool(devices)) as pool:
        dispatcher = Dispatcher(pool, PluginFiles(None, registry.local), Execution().timeout, say=lambda message: None)
        for operator, found in dispatcher.results(
            operators, lambda each: dispatcher.job(partial(_time, each, geometry, shape))
        ):
            figures: dict[str, Any]
            if isinstance(found, Speed) and found.spread > MOST_SPREAD:
                figures = {"unsteady": f"its times spread over {found.spread:.0%}: try again on a quieter machine"}
            elif isinstance(found, Speed):
                figures = {
                    "time_ratio": found.seconds / found.max_seconds,
                    "memory_ratio": found.bytes / found.max_bytes,
                    **found.model_dump(),
                }
            else:
                figures = {"failed": found.cause} if isinstance(found, JobFailure) else {"refused": found}
            rows.append({"label": label(operator, list(params)), **figures})
    rows.sort(key=lambda row: row.get("seconds", math.inf))
    return {"shape": shape, "geometry": asdict(geometry), "hardware": machine.hardware, "operators": rows}


def _time(operator: Operator, geometry: Geometry, shape: list[int], context: WorkerContext) -> Speed | str:
    try:
        return measure(operator, geometry, shape, context, _SECONDS)
    except InputError as error:
        return str(error)
