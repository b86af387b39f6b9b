"""A study from its document to its report."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, closing

from poolbench.errors import InputError
from poolbench.files import digest
from poolbench.plugin.loading.reads import Read, listening
from poolbench.recipe.document import Document
from poolbench.recipe.plan import Plan, Trial, draft_plan
from poolbench.render.progress import Progress
from poolbench.results.outcome import Outcome
from poolbench.results.report import Report
from poolbench.results.store import Store
from poolbench.study.cohorts import group
from poolbench.study.costs import Costs, measure_costs
from poolbench.study.dispatch import Dispatcher
from poolbench.study.keys import StoreKeys
from poolbench.study.machine import Machine, cluster_requirements, environment, local_machine, machine_notes
from poolbench.study.options import Interrupted, Options
from poolbench.study.preflight import Survey, Surveyor
from poolbench.study.reporting import build_report
from poolbench.study.runner import Trainer
from poolbench.workers.cluster import ClusterPool
from poolbench.workers.pool import LocalPool
from poolbench.workers.process import Worker


def conduct(
    document: Document, store: Store, options: Options, progress: Progress, first: Worker, meanwhile: Callable[[], None]
) -> Report:
    """Check everything, train what the store lacks, and report. A dry run reports what is stored.

    `meanwhile` runs on a thread while this process waits for training.
    """
    machine, devices = local_machine("cpu" if options.scheduler else options.device, options.workers)
    read_by_validators: list[Read] = []
    with listening(read_by_validators.append):
        plan = draft_plan(document)
    if plan is None:
        raise InputError(*document.problems.found)
    keys, execution = StoreKeys(plan.registry, store), plan.study.execution
    for read in read_by_validators:
        keys.plugins.notice(read)
    for note in machine_notes(options, plan, devices):
        progress.say(note)
    with ExitStack() as stack:
        pool = stack.enter_context(closing(LocalPool(devices, first)))
        dispatcher = Dispatcher(pool, keys.plugins, execution.timeout, progress.say)
        for_gpu = execution.capture and (machine.device == "cuda" or options.device.startswith("cuda"))
        survey = Surveyor(plan, keys, store, dispatcher, progress.say, for_gpu).survey()
        document.problems.stop_if_any()
        if options.scheduler:
            pool.close()
            cluster = stack.enter_context(closing(ClusterPool(options.scheduler, progress.say)))
            dispatcher = Dispatcher(cluster, keys.plugins, execution.timeout, progress.say)
            machine = Machine(
                *cluster.admit(cluster_requirements(dispatcher, plan, survey, options.device)), machine.slots
            )

        trials, trainer = _keyed_trials(plan, survey, keys, machine.device), Trainer(store, execution, machine.device)
        trainer.recall(trials.values())
        costs: Costs = {}

        def report() -> Report:
            return build_report(plan, survey, trials, trainer.outcomes, costs, environment(plan, machine))

        for trial, key in trials.items():
            if fault := survey.outline(trial).fault:
                trainer.outcomes[key] = Outcome(status="failed", error=fault)
        if options.dry_run or (options.fail_fast and any(each.status != "ok" for each in trainer.outcomes.values())):
            return report()
        try:
            store.put("surveys", survey.fresh)
            pending = trainer.pending(group(plan, survey, keys, trials, machine.device, machine.slots))
            count = sum(len(each.cohort.entrants) for each in pending)
            stored = sum(each.status == "ok" for each in trainer.outcomes.values())
            if pending:
                store.require_writable()
                threading.Thread(target=meanwhile).start()
            with progress.showing(count, stored, sum(each.work for each in pending), machine.device):
                timed = plan.study.metric == "seconds"
                workers = dispatcher.pool.width if options.scheduler else len(devices)
                trainer.train(pending, None if timed else workers, dispatcher, progress, options.fail_fast)
            if all(key in trainer.outcomes for key in trials.values()):
                sound = {
                    (t.setting_name, t.variant) for t, key in trials.items() if trainer.outcomes[key].status == "ok"
                }
                costs = measure_costs(plan, survey, keys, sound, store, dispatcher, machine.device)
        except KeyboardInterrupt:
            stack.close()
            raise Interrupted(report()) from None
    return report()


def _keyed_trials(plan: Plan, survey: Survey, keys: StoreKeys, device: str) -> dict[Trial, str]:
    alone = plan.study.metric == "seconds"
    settings = {name: keys.setting(setting, survey.data[name]) for name, setting in plan.settings.items()}
    return {
        trial: digest(
            [
                settings[trial.setting_name],
                keys.component(trial.variant.operator),
                trial.seed,
                trial.fold,
                device,
                alone,
            ]
        )
        for trial in plan.trials()
    }
