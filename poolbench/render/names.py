"""Display names: what a reader sees in place of the names that a recipe uses."""

from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import Any, TypeVar

from pydantic import BaseModel

from poolbench.errors import suggestion
from poolbench.results.report import Report, SettingRecord

Row = TypeVar("Row", bound=BaseModel)
Names = Mapping[str, str]

_SOURCES = ("path", "model", "source")
"""The parameters that say which data or network a general name such as `npz` or `timm` stands for."""
_OPERATOR_FIELDS = ("label", "sweep", "candidate", "baseline", "entry")


def display_names(report: Report, more: Names | None = None) -> dict[str, str]:
    return {**report.recipe.get("display_names", {}), **(more or {})}


def part_name(setting: SettingRecord, part: str, names: Names) -> str | None:
    """What to call a setting's `dataset` or `architecture`. A file goes by its name, and not by its format."""
    if not (config := setting.config.get(part)):
        return None
    if key := next((key for key in _keys_of(config) if key in names), None):
        return names[key]
    if isinstance(path := config.get("path"), str) and (stem := PurePosixPath(path).stem).strip("."):
        return stem
    return str(config.get("model") or config["name"])


def operator_name(label: str, names: Names) -> str:
    """A name for `alpha` also serves in `alpha(alpha=0.25)`."""
    name, bracket, parameters = label.partition("(")
    return names.get(label) or names.get(name, name) + bracket + parameters


def sweep_names(report: Report) -> dict[str, str]:
    """`alpha(alpha=…)` is just `alpha`, where no other operator starts with that name."""
    operators = [each for setting in report.settings for each in setting.operators]
    starts = Counter(name.partition("(")[0] for name in {each.sweep or each.label for each in operators})
    sweeps = {each.sweep for each in operators if each.sweep}
    return {sweep: start for sweep in sweeps if starts[start := sweep.partition("(")[0]] == 1}


def unused_names(reports: Iterable[Report], names: Names) -> list[str]:
    """A message for each display name that stands for nothing."""
    known = set()
    for setting in (setting for report in reports for setting in report.settings):
        known |= {setting.name, *setting.name.split(" ")}
        known |= {key for part in ("dataset", "architecture") for key in _keys_of(setting.config.get(part, {}))}
        known |= {key for each in setting.operators for key in (each.label, each.operator, each.sweep) if key}
    return [f"nothing is called {key!r}: {suggestion(key, known)}" for key in names if key not in known]


def displayed(report: Report, more: Names | None = None) -> Report:
    """The report with its settings and operators under their display names. Two of them never get the same."""
    names = display_names(report, more)
    settings = _distinct({each.name: _setting_name(each, names) for each in report.settings})
    records = [each for setting in report.settings for each in setting.operators]
    labels = {label for each in records for label in (each.label, each.sweep) if label}
    operators = _distinct({label: operator_name(label, names) for label in labels})
    recipe = report.recipe | {"display_names": names} if more else report.recipe
    if not settings and not operators:
        return report.model_copy(update={"recipe": recipe})

    def renamed(row: Row, **others: Any) -> Row:
        values = vars(row)
        update = {key: operators[values[key]] for key in _OPERATOR_FIELDS if values.get(key) in operators}
        if values.get("setting") in settings:
            update["setting"] = settings[values["setting"]]
        return row.model_copy(update=update | others)

    lists = ("trials", "tuning", "leaderboard", "comparisons")
    return report.model_copy(
        update={
            "recipe": recipe,
            "settings": [
                renamed(each, name=settings.get(each.name, each.name), operators=list(map(renamed, each.operators)))
                for each in report.settings
            ],
            "ranks": [
                renamed(each, against={operators.get(key, key): record for key, record in each.against.items()})
                for each in report.ranks
            ],
            **{name: list(map(renamed, getattr(report, name))) for name in lists},
        }
    )


def _keys_of(config: Mapping[str, Any]) -> list[str]:
    """The ways to refer to a dataset or an architecture, the most exact first."""
    sources = [source for key in _SOURCES if isinstance(source := config.get(key), str)]
    files = [name for source in sources for name in (PurePosixPath(source).name, PurePosixPath(source).stem)]
    return [*sources, *files, *([config["name"]] if "name" in config else [])]


def _setting_name(setting: SettingRecord, names: Names) -> str:
    """A setting's name is its dataset's, its architecture's, and then a `key=value` for all that is swept."""
    parts = {part: setting.config.get(part, {}) for part in ("dataset", "architecture")}
    start = " ".join(str(config.get("name")) for config in parts.values())
    if setting.name in names or not setting.name.startswith(start):
        return names.get(setting.name, setting.name)
    swept = setting.name.removeprefix(start)
    for part, config in parts.items():
        for key in ("path", "model"):  # the part's own name now says it
            swept = swept.replace(f" {part}.{key}={config.get(key)}", "").replace(f" {key}={config.get(key)}", "")
    rest = [names.get(word, word) for word in swept.split(" ") if word]
    return " ".join([*(str(part_name(setting, part, names)) for part in parts), *rest])


def _distinct(names: Mapping[str, str]) -> dict[str, str]:
    """The names that change. One that several would share is followed by the name that it stands for."""
    counts = Counter(names.values())
    return {old: new if counts[new] == 1 else f"{new} ({old})" for old, new in names.items() if new != old}
