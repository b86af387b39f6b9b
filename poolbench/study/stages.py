"""A study from its document to its report."""

from collections.abc import Callable
from contextlib import ExitStack, closing

from poolbench.errors import InputError
from poolbench.plugin.loading.reads import Read, listening
from poolbench.recipe.document import Document
from poolbench.recipe.plan import draft_plan
from poolbench.render.blocks import counted
from poolbench.render.data import data_tables
from poolbench.render.progress import Progress
from poolbench.results.report import Report
from poolbench.results.store import Store
from poolbench.study.costs import Costs, measure_costs
from poolbench.study.data import described
from poolbench.study.dispatch import Dispatcher
from poolbench.study.entries import entries_of
from poolbench.study.forecast import estimate
from poolbench.study.keys import StoreKeys
from poolbench.study.machine import Machine, cluster_requirements, environment, local_machine, machine_notes
from poolbench.study.options import Interrupted, Options
from poolbench.study.origins import remember
from poolbench.study.preflight import FINDINGS, run_preflight
from poolbench.study.reporting import Reporter
from poolbench.study.round_trainer import RoundTrainer
from poolbench.study.rounds import Rounds
from poolbench.study.rounds_ahead import rounds_ahead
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

        runner = TrialRunner(plan, preflight, keys, store, workers, options, progress)
        trainer = RoundTrainer(plan.study, runner, store, options, workers.machine.slots, meanwhile)
        say = Progress(quiet=True).say if options.dry_run else progress.say
        rounds, costs = Rounds(plan, entries_of(plan, preflight), trainer, say), Costs()
        reporter = Reporter(plan, preflight, rounds, runner, environment(plan, workers.machine))
        if options.dry_run:
            rounds.run(reporter.comparisons)
            runner.say_feature_sizes(rounds.next_trials)
            if untried := len(rounds.tuning) - len(runner.known(rounds.tuning)):
                rounds.notes.append(f"tuning comes first, and starts with {counted(untried, 'trial')} to train")
            found = estimate(plan.study, rounds_ahead(plan.study, rounds, runner), preflight, workers)
            if isinstance(found, str):
                rounds.notes.append(found)
            return reporter.report(costs).model_copy(update={"estimate": None if isinstance(found, str) else found})
        try:
            store.put(FINDINGS, preflight.new_findings)
            rounds.run(reporter.comparisons)
            if rounds.is_finished:
                if not trainer.has_trained:
                    say(f"Nothing to train: {counted(len({*rounds.tested(), *rounds.tuning}), 'trial')} in the store")
                trained = [trial for trial, outcome in runner.known(rounds.typical()).items() if outcome.status == "ok"]
                costs = measure_costs(trained, preflight, keys, store, dispatcher, workers.machine)
        except KeyboardInterrupt:
            stack.close()
            raise Interrupted(reporter.report(costs)) from None
    report = reporter.report(costs)
    remember(report, plan, store)
    return report
