"""Trains one of a report's trials again, for its weights."""

import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from poolbench.errors import InputError
from poolbench.recipe.plan import Plan, Trial
from poolbench.render.progress import Progress
from poolbench.results.outcome import Outcome
from poolbench.results.store import Store
from poolbench.study.dispatch import Dispatcher
from poolbench.study.keys import StoreKeys
from poolbench.study.machine import local_machine
from poolbench.study.options import Options
from poolbench.study.preflight import run_preflight
from poolbench.study.runner import TrialRunner, Workers
from poolbench.workers.pool import LocalPool


def train_again(plan: Plan, trial: Trial, device: str, progress: Progress) -> tuple[Outcome, bytes]:
    """Alone, a trial may round differently than in its cohort, so the study's stored result is left as it is."""
    execution = plan.study.execution.model_copy(update={"keep_weights": True})
    study = plan.study.model_copy(update={"seeds": (trial.seed,), "tune": None, "execution": execution})
    plan = replace(plan, study=study, settings={trial.setting_name: trial.setting}, variants=[trial.variant])
    machine, devices = local_machine(device, 1)
    with tempfile.TemporaryDirectory(prefix="poolbench-") as scratch, closing(LocalPool(devices)) as pool:
        store = Store(Path(scratch))
        keys = StoreKeys(plan.registry, store)
        dispatcher = Dispatcher(pool, keys.plugins, execution.timeout, progress.say)
        for_gpu = execution.capture and machine.device == "cuda"
        preflight = run_preflight(plan, keys, store, dispatcher, Progress(quiet=True).say, for_gpu)
        workers = Workers(dispatcher, machine, lambda: 1)
        runner = TrialRunner(plan, preflight, keys, store, workers, Options(device, 1), progress)
        outcome = runner.run([trial])[trial]
        if outcome.status != "ok":
            raise InputError(f"trained again, {trial.variant.label} {outcome.status}: {outcome.error}")
        return outcome, store.weights(runner.key(trial)).read_bytes()
