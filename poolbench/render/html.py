"""A report as one page that needs nothing else."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined, Template
from ruamel.yaml import YAML

from poolbench.analysis.entries import gather, gather_tuning
from poolbench.analysis.samples import Results
from poolbench.render import summary
from poolbench.render.answer import answer
from poolbench.render.blocks import Table
from poolbench.render.fast_paths import fast_path_tables
from poolbench.render.figures import Figures
from poolbench.results.metrics import METRICS
from poolbench.results.report import Report, flatten

MOST_DRAWN = 6
"""Settings past these get tables only, which keeps the page small and quick to write."""
_MOST_CLASSES = 100


def figures_by_setting(report: Report) -> Iterator[tuple[str, Figures]]:
    standings, comparisons = summary.by_setting(report.leaderboard), summary.by_setting(report.comparisons)
    tuning = gather_tuning(report)
    for name, results in gather(report).items():
        yield name, Figures(results, standings[name], comparisons[name], report.metric, tuning[name])


def template(name: str) -> Template:
    templates = Environment(loader=PackageLoader("poolbench.render", ""), autoescape=True, undefined=StrictUndefined)
    templates.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return templates.get_template(name)


def html_page(report: Report) -> str:
    tables, sections = summary.setting_tables(report), []
    for number, (name, figures) in enumerate(figures_by_setting(report)):
        drawn = number < MOST_DRAWN
        sections.append(
            {
                "name": name,
                "tables": tables[name],
                "figures": figures.draw("svg") if drawn else [],
                "previews": _previews(figures) if drawn else [],
                "details": [
                    *_every_metric(figures),
                    *_learned(figures),
                    *(_per_class(figures) if drawn else []),
                    *fast_path_tables(figures.results[0].setting),
                ],
            }
        )
    facts = [[key, str(value)] for key, value in flatten(report.environment.model_dump()).items()]
    many = len(report.settings) > summary.MOST_IN_FULL
    return template("page.html").render(
        report=report,
        answer=answer(report),
        faults=summary.faults(report),
        footnotes=summary.footnotes(report),
        overall=[*summary.ranks(report), *(summary.overview(report) if many else [])],
        sections=sections,
        folded=many,
        most_drawn=MOST_DRAWN,
        recipe=_yaml(report.recipe),
        environment=Table("", ["part", "version"], facts, "ll"),
    )


def _yaml(recipe: dict[str, Any]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.dump(recipe, text)
    return text.getvalue()


def _previews(figures: Figures) -> list[tuple[str, Any]]:
    found = (
        (each.operator.label, next((t.preview for t in each.sound if t.preview), None)) for each in figures.featured
    )
    return [(label, preview) for label, preview in found if preview]


def _every_metric(figures: Figures) -> list[Table]:
    sound = [each for each in figures.results if each.sound]
    names = [name for name in METRICS if all(name in trial.metrics for each in sound for trial in each.sound)]
    rows = [[each.operator.label, *(METRICS[name].show(each.mean(name)) for name in names)] for each in sound]
    headers = ["operator", *(METRICS[name].heading for name in names)]
    notes = ["Training seconds are a trial's share of its cohort's time; the cost column times the operator alone."]
    return [Table("Every metric", headers, rows, "l" + "r" * len(names), notes=notes)] if sound else []


def _per_class(figures: Figures) -> list[Table]:
    featured: list[Results] = [each for each in figures.featured if each.sound[0].classes]
    if not featured:
        return []
    rows = [
        [name, *(METRICS["f1"].show(float(np.mean([t.classes[index].f1 for t in each.sound]))) for each in featured)]
        for index, name in enumerate(featured[0].setting.classes[:_MOST_CLASSES])
    ]
    return [
        Table("F1 % by class", ["class", *(each.operator.label for each in featured)], rows, "l" + "r" * len(featured))
    ]


def _learned(figures: Figures) -> list[Table]:
    values: dict[tuple[str, str], list[float]] = defaultdict(list)
    for trial in (trial for each in figures.results for trial in each.sound):
        for name, own in trial.learned.items():
            values[trial.label, name] += own
    rows = [[*key, *(f"{each(own):.3f}" for each in (np.mean, np.min, np.max))] for key, own in values.items() if own]
    return [Table("Learned values", ["operator", "weight", "mean", "least", "greatest"], rows, "llrrr")] if rows else []
