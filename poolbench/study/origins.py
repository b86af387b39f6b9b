"""Leads from a report back to its plan. A report holds neither the user's folders nor the objects of a notebook."""

import os
import weakref
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel

from poolbench.errors import InputError
from poolbench.files import digest
from poolbench.recipe.document import Document
from poolbench.recipe.plan import Plan, draft_plan
from poolbench.results.report import Report
from poolbench.results.store import Store

_KIND = "folders"

_plans = weakref.WeakValueDictionary[str, Plan]()
"""Those that hold objects, for as long as their report exists or they are the latest."""
_latest = deque[Plan](maxlen=1)


class _Folder(BaseModel):
    path: str
    """Where a recipe's paths start, from the folder that holds the store."""


def remember(report: Report, plan: Plan, store: Store) -> None:
    if plan.document.holds_objects:
        _plans[_key(report)] = plan
        _latest.append(plan)
        weakref.finalize(report, id, plan)  # which holds the plan until then
    if plan.document.folder != store.folder.parent:
        with suppress(ValueError):  # it is on another drive
            folder = _Folder(path=os.path.relpath(plan.document.folder, store.folder.parent))
            if store.get(_KIND, _key(report), _Folder) != folder:
                store.put(_KIND, {_key(report): folder})


def plan_of(report: Report, store: Store, near: Path | None) -> Plan:
    """`near` is the report's own folder. If no folder has all of the recipe's files, the code alone is enough."""
    if plan := _plans.get(_key(report)):
        return plan
    documents = [Document(report.recipe, "the report's recipe", folder) for folder in _folders(report, store, near)]
    usable = []
    for document in documents:
        if (plan := draft_plan(document)) and not document.problems.found:
            if all(path.exists() for each in plan.settings.values() for path in each.dataset.sources() or ()):
                return plan
            usable.append(plan)
    if usable:
        return usable[0]
    advice = "if the recipe has moved, or held objects of a Python session that has ended, give it again as the recipe"
    raise InputError(*documents[0].problems.found, advice)


def _key(report: Report) -> str:
    return digest([report.recipe, report.environment.plugins, [setting.data for setting in report.settings]])


def _folders(report: Report, store: Store, near: Path | None) -> Iterator[Path]:
    known = store.get(_KIND, _key(report), _Folder)
    folders = [store.folder.parent / (known.path if known else ""), Path.cwd()]
    # By default a report is written to results/NAME.
    return iter(dict.fromkeys(folder.resolve() for folder in [*folders, *([near / "../.."] if near else [])]))
