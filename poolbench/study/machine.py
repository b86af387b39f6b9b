"""Where a study runs: on this machine's cores or GPUs, or on a cluster that holds the same code and data."""

import itertools
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from importlib import metadata

import torch

from poolbench.datasets import cache
from poolbench.plugin import Dataset
from poolbench.plugin.component import Component
from poolbench.plugin.loading.reads import listening
from poolbench.plugin.local import InstalledPlugin
from poolbench.plugin.registry import Origin, Registry
from poolbench.recipe.plan import Plan
from poolbench.results.report import Environment
from poolbench.study.dispatch import Dispatcher
from poolbench.study.keys import engine_version
from poolbench.study.options import Options
from poolbench.study.preflight import Preflight
from poolbench.training import devices
from poolbench.training.cohort import WorkerContext
from poolbench.workers.cluster import Requirements

_READING_SECONDS = 24 * 3600


@dataclass(frozen=True)
class Machine:
    device: str
    """`cpu` or `cuda`."""
    hardware: str
    slots: int
    """The cores or GPUs that cohorts are laid out for."""


def local_machine(device: str, workers: int | None) -> tuple[Machine, list[str]]:
    """This machine, and a device for each of its workers."""
    slots = devices.choose(device)
    machine = Machine(slots[0].partition(":")[0], devices.hardware(slots[0]), len(slots))
    return machine, list(itertools.islice(itertools.cycle(slots), workers or len(slots)))


def machine_notes(options: Options, plan: Plan, chosen: Sequence[str]) -> list[str]:
    """What will make the study slower on this machine's `chosen` devices than its user expects."""
    if options.scheduler or options.device == "cpu":
        return []
    notes = [f"A GPU is left out, since {obstacle}" for obstacle in devices.unusable_gpus()]
    if any(setting.training.precision == "mixed" for setting in plan.settings.values()):
        notes += [
            f"{name} has no bfloat16 arithmetic, so torch emulates it: `training.precision: float32` will be faster"
            for name in dict.fromkeys(chosen)
            if devices.emulates_bfloat16(name)
        ]
    return notes


def cluster_requirements(dispatcher: Dispatcher, plan: Plan, preflight: Preflight, device: str) -> Requirements:
    packages = {origin.name: origin.version for origin in _origins(plan) if not origin.local}
    datasets, digests = {}, _code(plan.registry, list(packages))
    for name in {data.digest: name for name, data in preflight.data.items()}.values():
        dataset, title = plan.settings[name].dataset, f"the data for {name}"
        datasets[title] = dataset, plan.registry.registration_of(dataset).origin.source
        digests[title] = preflight.data[name].digest
    inventory = dispatcher.job(partial(_inventory, list(packages), datasets), _READING_SECONDS)
    return Requirements(packages | {"torch": metadata.version("torch")}, inventory, digests, device)


def environment(plan: Plan, machine: Machine) -> Environment:
    return Environment(
        poolbench=metadata.version("poolbench"),
        torch=torch.__version__,
        python=platform.python_version(),
        plugins=code_versions(plan),
        device=machine.device,
        hardware=machine.hardware,
    )


def code_versions(plan: Plan, components: Sequence[Component] | None = None) -> dict[str, str]:
    """The version of each package, and a digest of each file or object, that the plan or these components use."""
    registry, components = plan.registry, components or _components(plan)
    origins = (registry.registration_of(each).origin for each in components)
    codes = (code for each in components for code in registry.code_of(each) if not isinstance(code, InstalledPlugin))
    versions = {code.title: code.digest[:8] for code in codes}
    return versions | {origin.name: origin.version for origin in origins if origin.name != "poolbench"}


def _components(plan: Plan) -> list[Component]:
    shared = [part for setting in plan.settings.values() for part in (setting.dataset, setting.architecture)]
    return list({id(each): each for each in [*shared, *(variant.operator for variant in plan.variants)]}.values())


def _origins(plan: Plan) -> list[Origin]:
    """The plugins that the plan uses."""
    origins = (plan.registry.registration_of(each).origin for each in _components(plan))
    return list({origin.name: origin for origin in origins}.values())


def _code(registry: Registry, packages: Sequence[str]) -> dict[str, str]:
    entries = [entry for entry in registry.registrations() if entry.origin.name in packages]
    return {"the engine": engine_version()} | {f"{e.origin.name}'s {e.kind}s": e.origin.source for e in entries}


def _inventory(
    packages: Sequence[str], datasets: dict[str, tuple[Dataset, str]], context: WorkerContext
) -> dict[str, str]:
    """On a worker: a digest of its code and of each dataset, which it decodes now."""
    code = _code(Registry(), packages)
    with listening(None):  # the data's own digest covers the files that a dataset reads
        return code | {title: cache.prepare(*both).digest for title, both in datasets.items()}
