"""The trials that a recipe stands for."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from poolbench.errors import InputError
from poolbench.operators.per_site import PerSite
from poolbench.plugin import Operator
from poolbench.plugin.component import Component
from poolbench.plugin.registry import Registry
from poolbench.recipe.adoption import GivenSource
from poolbench.recipe.document import DEFAULT_BASELINES, Document, KeyPath, check_size
from poolbench.recipe.sections import Setting, Study, Training
from poolbench.recipe.sweeps import Expander
from poolbench.results.metrics import METRICS
from poolbench.results.report import Role, flatten

_ROLES: dict[str, Role] = {"operators": "candidate", "baselines": "baseline"}


@dataclass(frozen=True)
class Variant:
    """What is compared within a setting. Two variants of a plan are the same if their labels and tuned values are."""

    operator: Operator = field(compare=False)
    """With its parameters. `Operator.at_site` gives the one for each site."""
    label: str
    role: Role
    sweep: str | None
    """Shared by the variants that come from one swept item of the recipe."""
    where: str
    """Its place in the recipe, for messages."""
    learning_rate: float | None = None
    """If None, the variant trains at the setting's rate."""
    tuned: tuple[tuple[str, float], ...] = ()
    """The parameters of a baseline that `tune` has set in `operator`. They leave its label as it was."""


@dataclass(frozen=True)
class Trial:
    setting_name: str
    setting: Setting = field(compare=False)
    variant: Variant
    seed: int
    fold: int | None

    @property
    def learning_rate(self) -> float:
        return self.variant.learning_rate or self.setting.training.learning_rate

    @property
    def training(self) -> Training:
        """The setting's training, at this trial's learning rate."""
        return self.setting.training.model_copy(update={"learning_rate": self.learning_rate})


@dataclass(frozen=True)
class Plan:
    study: Study
    settings: dict[str, Setting]
    variants: list[Variant]
    registry: Registry
    document: Document

    def written(self, value: Any) -> Any:
        """A value as a recipe would hold it. Paths are relative, so that a report does not show the user's folders."""
        if isinstance(value, BaseModel):
            name = {"name": value.name} if isinstance(value, Component) else {}
            plain = value.model_dump(mode="json")
            return name | {key: self.written(item) if _holds_more(item) else plain[key] for key, item in value}
        if isinstance(value, tuple):
            return [self.written(item) for item in value]
        if isinstance(value, dict):
            return {key: self.written(item) for key, item in value.items()}
        return Path(os.path.relpath(value, self.document.folder)).as_posix() if isinstance(value, Path) else value

    def resolved(self) -> dict[str, Any]:
        """The recipe with every default filled in. A swept section is the list of its choices."""
        recipe: dict[str, Any] = self.written(self.study)
        for key in Setting.model_fields:
            values = {id(value): value for value in (getattr(setting, key) for setting in self.settings.values())}
            choices = list({json.dumps(shown): shown for shown in map(self.written, values.values())}.values())
            recipe[key] = choices if len(choices) > 1 else choices[0]
        for key, role in _ROLES.items():
            entries = defaultdict(list)
            for variant in self.variants:
                if variant.role == role:
                    entries[variant.sweep or variant.label].append(self.written(variant.operator))
            recipe[key] = [_merge(choices) for choices in entries.values()]
        return recipe


def _holds_more(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, tuple) else ()
    return isinstance(value, BaseModel | Path) or any(map(_holds_more, items))


def _merge(choices: list[dict[str, Any]]) -> dict[str, Any]:
    """The swept entry that has these choices."""
    columns = {key: list({json.dumps(each[key]): each[key] for each in choices}.values()) for key in choices[0]}
    return {key: values if len(values) > 1 else values[0] for key, values in columns.items()}


def draft_plan(document: Document) -> Plan | None:
    """The part of the plan that is valid, if any is. Every problem found is left in the document."""
    values, registry = dict(document.values), Registry()
    files = values.get("plugins") or []
    files = [document.locate(str(file), ("plugins",)) for file in (files if isinstance(files, list) else [files])]
    for index, file in enumerate(files):
        with document.problems.at(document.where(("plugins", index))):
            registry.add_file(file)
    values["plugins"] = tuple(files)

    expander = Expander(document, registry)
    studies = expander.section(Study, values, (), also=[*Setting.model_fields, *_ROLES])
    if len(studies) > 1:
        document.problems.add(document.source, f"{', '.join(Study.model_fields)} hold for a whole study: sweep none")
    settings = expander.section(Setting, {key: values[key] for key in Setting.model_fields if key in values}, ())
    variants = _variants(expander)
    if not settings:
        return None
    study = studies[0] if studies else Study(name="")
    if study.seeds == "auto" and not any(variant.role == "baseline" for variant in variants):  # nothing to decide
        study = study.model_copy(update={"seeds": study.expected_seeds})
    folds = sum(len(setting.split.fold_numbers()) for setting in settings)
    check_size(folds * len(variants) * len(study.expected_seeds), document)
    if (needs := METRICS[study.metric].needs) and any(getattr(each.evaluation, needs) is None for each in settings):
        document.problems.add(
            document.where(("metric",)), f"the metric {study.metric} needs evaluation.{needs}: set it"
        )
    plan = Plan(study, {}, variants, registry, document)
    for name, setting in zip(_names([flatten(plan.written(setting)) for setting in settings]), settings, strict=True):
        if plan.settings.setdefault(name, setting) is not setting:
            document.problems.add(document.source, f"the sweeps give the setting {name!r} twice: list each value once")
    if study.tune:
        _check_tuning(plan)
    return plan


def checked_plan(document: Document) -> Plan:
    plan = draft_plan(document)
    if plan is None or document.problems.found:
        raise InputError(*document.problems.found)
    return plan


def _check_tuning(plan: Plan) -> None:
    problems, where, settings = plan.document.problems, plan.document.where(("tune",)), plan.settings.values()
    if any(not setting.validation for setting in settings):
        problems.add(where, "tune chooses on validation data: set validation above 0, or leave out tune")
    but_for_rates = {json.dumps(flatten(plan.written(each)) | {"training.learning_rate": None}) for each in settings}
    if len(but_for_rates) < len(settings):
        problems.add(where, "tune chooses the learning rate, so it cannot be swept: list the rates under tune")


def _variants(expander: Expander) -> list[Variant]:
    document = expander.document
    variants: dict[str, Variant] = {}
    if not document.values.get("operators"):
        document.problems.add(document.where(("operators",)), "operators is missing: list at least one, such as alpha")
    for key, role in _ROLES.items():
        given = document.values.get(key, DEFAULT_BASELINES if key == "baselines" else None) or []
        places: list[tuple[Any, KeyPath]] = [(given, (key,))]
        if isinstance(given, list):
            places = [(entry, (key, index)) for index, entry in enumerate(given)]
        for entry, keys in places:
            by_name = defaultdict(list)
            for operator in expander.components("operator", entry, keys):
                by_name[_shown_name(operator)].append(operator)
            for choices in by_name.values():
                swept = _varying([operator.params() for operator in choices])
                sweep = _sweep_label(choices, swept) if swept else None
                for operator in choices:
                    variant = Variant(operator, label(operator, swept), role, sweep, document.where(keys))
                    first = variants.setdefault(written := json.dumps(operator.entry()), variant)
                    if first.sweep and first.role != role:  # a sweep that passes through a baseline leaves it in place
                        first = variants.setdefault(f"{role} {written}", variant)
                    # A default baseline gives way to a candidate that is the same.
                    if first is not variant and key in document.values:
                        problem = f"{variant.label} is already listed at {first.where}, and cannot differ from itself"
                        document.problems.add(variant.where, problem)
    return _named_apart(list(variants.values()))


def _named_apart(variants: list[Variant]) -> list[Variant]:
    """Mark the baselines whose label, or whose sweep's, a candidate has too."""
    taken = {name for each in variants if each.role == "candidate" for name in (each.label, each.sweep) if name}
    return [
        replace(each, label=f"baseline {each.label}", sweep=each.sweep and f"baseline {each.sweep}")
        if each.role == "baseline" and taken & {each.label, each.sweep}
        else each
        for each in variants
    ]


def _varying(choices: Sequence[dict[str, Any]]) -> list[str]:
    """The keys whose value differs between choices. A plugin's parameters count only among choices of that plugin."""
    keys = dict.fromkeys(key for choice in choices for key in choice)
    values = defaultdict(set)
    for choice in choices:
        for key in keys:
            values[key, choice.get(f"{key.partition('.')[0]}.name")].add(repr(choice.get(key)))
    return list(dict.fromkeys(key for (key, _), seen in values.items() if len(seen) > 1))


def _text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def label(operator: Operator, swept: list[str], placeholder: str = "") -> str:
    """The name, with the parameters that are swept or not at their default."""
    if isinstance(operator, PerSite):
        return f"{operator.name}({', '.join(f'{site}={label(each, [])}' for site, each in operator.sites.items())})"
    params, unusual = operator.params(), operator.model_dump(exclude_defaults=True)
    name = _shown_name(operator)
    if name != operator.name:
        del params["source"]
    shown = [
        f"{key}={placeholder if placeholder and key in swept else _text(value)}"
        for key, value in params.items()
        if key in swept or key in unusual
    ]
    return f"{name}({', '.join(shown)})" if shown else name


def _shown_name(component: Component) -> str:
    """A plain module that was given as an object goes by its own name."""
    source = getattr(component, "source", None)
    return str(source) if isinstance(source, GivenSource) and component.name == "module" else component.name


def _sweep_label(choices: Sequence[Operator], swept: list[str]) -> str:
    by_site = [each.sites for each in choices if isinstance(each, PerSite)]
    if not by_site:
        return label(choices[0], swept, "…")
    shown = []
    for site in dict.fromkeys(site for each in by_site for site in each):
        is_fixed = all(each.get(site) == by_site[0].get(site) for each in by_site)
        shown.append(f"{site}={label(by_site[0][site], []) if is_fixed else '…'}")
    return f"{choices[0].name}({', '.join(shown)})"


def _names(settings: list[dict[str, Any]]) -> list[str]:
    """`mnist lenet5 pool.size=3`: the dataset, the architecture, and whatever is swept."""
    always, swept = ["dataset.name", "architecture.name"], _varying(settings)
    ends = Counter(key.rpartition(".")[2] for key in swept)
    short = {key: end if ends[end := key.rpartition(".")[2]] == 1 and "pool" not in key else key for key in swept}
    return [
        " ".join(
            [*(flat[key] for key in always), *(f"{short[key]}={_text(flat[key])}" for key in swept if key in flat)]
        )
        for flat in settings
    ]
