"""A study from its document to its report."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, closing

from poolbench.errors import InputError
from poolbench.plugin.loading.reads import Read, listening
from poolbench.recipe.document import Document
from poolbench.recipe.plan import draft_plan
from poolbench.render.data import data_tables
from poolbench.render.progress import Progress
from poolbench.results.report import Report
from poolbench.results.store import Store
from poolbench.study.costs import Costs, measure_costs
from poolbench.study.data import described
from poolbench.study.dispatch import Dispatcher
from poolbench.study.keys import StoreKeys
from poolbench.study.machine import Machine, cluster_requirements, environment, local_machine, machine_notes
from poolbench.study.options import Interrupted, Options
from poolbench.study.preflight import FINDINGS, run_preflight
from poolbench.study.reporting import build_report
from poolbench.study.runner import TrialRunner, Workers
from poolbench.workers.cluster import ClusterPool
from poolbench.workers.pool import LocalPool
from poolbench.workers.process import Worker

_MOST_CLASSES = 20
"""The most that are listed before training. A dry run lists all."""


def run_study(
    document: Document, store: Store, options: Options, progress: Progress, first: Worker, meanwhile: Callable[[], None]
) -> Report:
    """Check everything, train what the store lacks, and report. A dry run reports what is stored.

    `first` is a worker that is already starting. `meanwhile` runs on a thread while this process waits for training.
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
        preflight = run_preflight(plan, keys, store, dispatcher, progress.say, for_gpu)
        if not options.dry_run:  # a dry run's report shows all this
            progress.show(data_tables(described(plan, preflight.data, preflight.summaries), _MOST_CLASSES))
            for note in preflight.notes:
                progress.say(f"Note: {note}")
        workers = Workers(dispatcher, machine, lambda: len(devices))
        if options.scheduler:
            pool.close()
            cluster = stack.enter_context(closing(ClusterPool(options.scheduler, progress.say)))
            dispatcher = Dispatcher(cluster, keys.plugins, execution.timeout, progress.say)
            device, hardware = cluster.admit(cluster_requirements(dispatcher, plan, preflight, options.device))
            workers = Workers(dispatcher, Machine(device, hardware, machine.slots), lambda: cluster.width)

        runner, trials = TrialRunner(plan, preflight, keys, store, workers, options, progress), list(plan.trials())

        def report(costs: Costs) -> Report:
            trial_keys = {trial: runner.key(trial) for trial in trials}
            outcomes = runner.known(trials)
            return build_report(plan, preflight, trial_keys, outcomes, costs, environment(plan, workers.machine))

        if options.dry_run:
            runner.say_feature_sizes(trials)
            return report({})
        try:
            store.put(FINDINGS, preflight.new_findings)
            if len(runner.known(trials)) < len(trials):
                threading.Thread(target=meanwhile).start()
            outcomes, costs = runner.run(trials), Costs()
            if len(outcomes) == len(trials):
                trained = [trial for trial, outcome in outcomes.items() if outcome.status == "ok"]
                costs = measure_costs(trained, preflight, keys, store, dispatcher, workers.machine.device)
        except KeyboardInterrupt:
            stack.close()
            raise Interrupted(report({})) from None
    return report(costs)
