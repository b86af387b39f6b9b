"""A paragraph of methods for a paper. Every statement in it is read from the report."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from poolbench.analysis.shrinkage import can_borrow
from poolbench.render.blocks import counted, listed
from poolbench.render.names import display_names, part_name, sweep_names
from poolbench.render.references import entries_for
from poolbench.render.summary import TESTS, allowances, by_setting
from poolbench.results.metrics import METRICS
from poolbench.results.report import Comparison, OperatorRecord, Report, SettingRecord

_OPTIMIZERS = {"adam": "Adam", "adamw": "AdamW", "sgd": "SGD", "rmsprop": "RMSprop"}
_SCHEDULES = {"plateau": "cut on plateaus", "cosine": "on a cosine schedule", "one-cycle": "on a one-cycle schedule"}
_NORMALISED = {"symmetric": "scaled to −1…1", "channel": "standardised by channel"}


@dataclass(frozen=True)
class Cited:
    keys: tuple[str, ...]


Paragraph = list[str | Cited]


def methods(reports: Sequence[Report]) -> list[Paragraph]:
    """One for each report, which carries its display names. Each report's verdicts are a family of their own."""
    return [[*_operators(report), " " + " ".join(_rest(report))] for report in reports]


def _operators(report: Report) -> Iterator[str | Cited]:
    entries: dict[str, dict[str, OperatorRecord]] = defaultdict(dict)
    for operator in (each for setting in report.settings for each in setting.operators):
        entries[operator.role].setdefault(operator.sweep or operator.label, operator)
    short = sweep_names(report)
    yield "We compared "
    for role in (role for role in ("candidate", "baseline") if entries[role]):
        yield " with " * (role == "baseline" and bool(entries["candidate"]))
        for place, (name, operator) in enumerate(entries[role].items()):
            yield ("" if not place else " and " if place == len(entries[role]) - 1 else ", ")
            yield (shown := short.get(name, name)) + _parameters(report, name, shown)
            if keys := tuple(entries_for(report, operator)):
                yield Cited(keys)
    yield "."


def _parameters(report: Report, name: str, shown: str) -> str:
    """What `shown` leaves unsaid: numbers such as K, T-Max-Avg's condition, and all the values that a sweep tried."""
    values: dict[str, dict[str, None]] = defaultdict(dict)
    operators = [each for setting in report.settings for each in setting.operators]
    for each in (each for each in operators if name == (each.sweep or each.label)):
        tried = [trial.params for trial in report.tuning if trial.entry == each.label]
        for key, value in (item for params in (*tried, each.params) for item in params.items()):
            if isinstance(value, int | float | str) and key != "source":
                values[key][str(value)] = None
    unsaid = [
        f"{key} = {_choices(own)}"
        for key, own in values.items()
        if f"{key}={_choices(own)}" not in shown
        if len(own) > 1 or f"{key}=" in name or key == "condition" or re.fullmatch(r"[-\d.e]+", _choices(own))
    ]
    return f" ({'; '.join(unsaid)})" if unsaid else ""


def _rest(report: Report) -> Iterator[str]:
    settings, names = report.settings, display_names(report)

    def each(describe: Callable[[SettingRecord], str | None]) -> list[str]:
        return list(dict.fromkeys(filter(None, map(describe, settings))))

    if data := each(lambda setting: _data(setting, part_name(setting, "dataset", names))):
        yield f"We used {listed(data)}."
    if networks := each(lambda setting: _network(setting, part_name(setting, "architecture", names))):
        yield f"The operator replaced the pooling of {listed(networks)}."
    yield from _inputs(settings)
    yield from _training(report)
    yield from _choosing(report)
    yield from _seeds(report)
    yield from _statistics(report)
    found = report.environment
    yield f"Experiments ran with poolbench {found.poolbench} and PyTorch {found.torch} on {found.hardware}."


def _data(setting: SettingRecord, name: str | None) -> str | None:
    sizes = listed([f"{count:,} {part}" for part, count in setting.sizes.items() if count]).replace("train", "training")
    facts = [f"{len(setting.classes):,} classes", f"{sizes} images"]
    if setting.folds:
        facts[-1] = f"{setting.folds}-fold cross-validation, with {facts[-1]} in the first fold"
    if setting.data_summary and (groups := setting.data_summary.groups) and not any(groups.leaked_groups.values()):
        facts.append(f"none of its {groups.total:,} groups of related images is in two parts")
    return name and f"{name} ({'; '.join(facts)})"


def _network(setting: SettingRecord, name: str | None) -> str | None:
    architecture, pool = setting.config.get("architecture", {}), setting.config.get("pool", {})
    facts = ["pretrained"] * bool(architecture.get("pretrained"))
    if frozen := architecture.get("freeze"):
        facts.append("with a frozen backbone" if frozen is True else "partly frozen")
    windows = [f"{pool['size']}×{pool['size']} windows"] if pool.get("size") else []
    windows += [f"{key.replace('_', ' ')} {pool[key]}" for key in ("stride", "padding", "output_size") if pool.get(key)]
    sites = f" at {listed(setting.sites)}" if setting.sites else ""
    return name and name + f" ({', '.join(facts)})" * bool(facts) + sites + f" ({', '.join(windows)})" * bool(windows)


def _inputs(settings: Sequence[SettingRecord]) -> Iterator[str]:
    for scaling, where in _cases(settings, lambda config: _NORMALISED.get(config.get("normalize", ""))):
        yield f"Pixels were {scaling}{where}."
    for changes, where in _cases(settings, lambda config: _augmentation(config.get("augment", {}))):
        yield f"Training images were augmented with {changes}{where}."


def _augmentation(augment: dict[str, Any]) -> str:
    changes = {
        "flip": "horizontal flips",
        "crop": f"random crops after {augment.get('crop')} pixels of padding",
        "rotate": f"rotations of up to {augment.get('rotate', 0):g}°",
        "shift": f"shifts of up to {augment.get('shift', 0):.0%}",
    }
    return listed([text for key, text in changes.items() if augment.get(key)])


def _training(report: Report) -> Iterator[str]:
    """Where settings differ, each value is given as a list of choices."""
    trainings = [setting.config.get("training", {}) for setting in report.settings]
    if not all("optimizer" in each for each in trainings):
        return

    def values(key: str) -> str:
        return _choices(f"{each[key]:g}" for each in trainings)

    optimizers = _choices(_OPTIMIZERS[each["optimizer"]] for each in trainings)
    rate = "" if report.recipe.get("tune") else f" at a learning rate of {values('learning_rate')}"
    most = "up to " * any(each["early_stopping"] for each in trainings)
    yield (
        f"Networks were trained with {optimizers}{rate}, in batches of {values('batch_size')}, for"
        f" {most}{values('epochs')} epoch{'s' * (values('epochs') != '1')}."
    )
    for details, where in _cases(report.settings, lambda config: listed(_training_details(config["training"]))):
        yield f"Training used {details}{where}."


def _training_details(training: dict[str, Any]) -> list[str]:
    get, l2 = training.get, training.get("l2") or {}
    details = {
        f"{'Nesterov ' * bool(get('nesterov'))}momentum {get('momentum')}": get("optimizer") == "sgd"
        and get("momentum"),
        f"a learning rate {_SCHEDULES.get(get('schedule', ''))}": get("schedule") in _SCHEDULES,
        f"a learning rate of {get('backbone_learning_rate')} in the backbone": get("backbone_learning_rate"),
        f"weight decay {get('weight_decay')}": get("weight_decay"),
        f"an L2 penalty of {l2.get('weight')} on {l2.get('layer')}": l2,
        f"label smoothing {get('label_smoothing')}": get("label_smoothing"),
        "class weights": get("class_weights", "none") != "none",
        f"early stopping with a patience of {get('early_stopping')} epochs": get("early_stopping"),
        "bfloat16 mixed precision" if get("precision") == "mixed" else "float64": get("precision") != "float32",
    }
    return [text for text, applies in details.items() if applies]


def _choosing(report: Report) -> Iterator[str]:
    def tested(setting: SettingRecord) -> str | None:
        if "restore_best" not in (training := setting.config.get("training", {})):
            return None
        best = training["restore_best"] and setting.sizes.get("validation")
        return f"the epoch with the best validation {training['monitor']}" if best else "the last epoch"

    if epochs := _choices(filter(None, map(tested, report.settings))):
        yield f"We tested the weights of {epochs}."
    if report.recipe.get("tune"):
        rates = sorted({trial.learning_rate for trial in [*report.trials, *report.tuning] if trial.learning_rate})
        tried = f" from {listed([f'{rate:g}' for rate in rates])}" if rates else ""
        yield f"Each operator's learning rate was chosen{tried} on validation data, with the same search for all."
    if any(each.sweep and setting.sizes.get("validation") for setting in report.settings for each in setting.operators):
        yield "Of an operator's parameter values, we report those that did best on validation data."


def _seeds(report: Report) -> Iterator[str]:
    counts = sorted({each.seeds or len(report.seeds) for setting in report.settings for each in setting.operators})
    seeds = f"{counts[0]} to {counts[-1]} seeds" if len(counts) > 1 else counted(counts[0], "seed")
    rounds = ", added in rounds under a sequential stopping rule" * bool(report.stopped)
    yield f"Each operator was trained with {seeds}{rounds}."
    yield "A seed gave all operators the same split, batch order and initial weights in their shared layers."
    lost = [trial for trial in report.trials if trial.status != "ok"]
    if lost:
        labels = listed(list(dict.fromkeys(trial.label for trial in lost)))
        yield f"{counted(len(lost), 'trial')} of {labels} failed or diverged."
    if report.partial:
        yield "The study was stopped before all its trials had run."


def _statistics(report: Report) -> Iterator[str]:
    if not (tested := [pair for pair in report.comparisons if pair.interval]):
        return
    metric, tests = METRICS[report.metric], listed(sorted({TESTS[pair.test] for pair in tested}))
    also = f", allowing also for {listed(more)}" if (more := allowances(report)) else ""
    yield (
        f"Differences in test {metric.title} were judged by the two-sided {tests} test at a family-wise level of 5%,"
        f" with Holm's method over {counted(len(tested), 'comparison')}{also}."
    )
    if any(map(_borrows_variance, by_setting(tested).values())):
        yield "With few seeds, each comparison's variance was shrunk toward those of its operators' other comparisons."
    yield f"Operators count as equivalent if the adjusted interval lies within ±{metric.show_margin(report.margin)}."


def _borrows_variance(pairs: Sequence[Comparison]) -> bool:
    candidates, baselines = {pair.candidate for pair in pairs}, {pair.baseline for pair in pairs}
    return any(can_borrow(pair.seeds or 0, len(candidates), len(baselines)) for pair in pairs if pair.test == "paired")


def _cases(
    settings: Sequence[SettingRecord], describe: Callable[[dict[str, Any]], str | None]
) -> Iterator[tuple[str, str]]:
    """Each description that applies, with the words that say where, unless that is everywhere."""
    cases = defaultdict(list)
    for setting in settings:
        if text := describe(setting.config):
            cases[text].append(setting.name)
    for text, names in cases.items():
        where = listed(names) if len(names) <= 3 else f"{len(names)} of the {len(settings)} settings"
        yield text, f" in {where}" * (len(names) < len(settings))


def _choices(values: Iterable[str]) -> str:
    return listed(list(dict.fromkeys(values)), "or")
