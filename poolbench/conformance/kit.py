"""Runs the checks that suit a component."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from poolbench.conformance import architecture_checks, dataset_checks, kernel_checks, module_checks, value_checks
from poolbench.conformance.findings import Finding, run_checks
from poolbench.conformance.operator_under_test import OperatorUnderTest
from poolbench.plugin import Architecture, Dataset, Operator
from poolbench.plugin.component import Component, canonical
from poolbench.plugin.registry import Registry
from poolbench.recipe.standalone import configure, missing_parameters, select

Subject = str | Component | type[Component]


def check(subject: Subject, **params: Any) -> list[Finding]:
    """Check an operator, architecture or dataset, given as an instance, a class or an installed name."""
    if isinstance(subject, str):
        return [finding for _, findings in check_named([subject], [], params) for finding in findings]
    component = subject(**params) if isinstance(subject, type) else subject
    if isinstance(component, Operator):
        return run_checks(
            [*value_checks.CHECKS, *module_checks.CHECKS, *kernel_checks.CHECKS], OperatorUnderTest(component)
        )
    if isinstance(component, Architecture):
        return run_checks(architecture_checks.CHECKS, component)
    if isinstance(component, Dataset):
        return run_checks(dataset_checks.CHECKS, dataset_checks.DatasetUnderTest(component))
    raise TypeError(f"{subject!r} is not an operator, an architecture or a dataset")


def assert_conforms(subject: Subject, **params: Any) -> None:
    """For a plugin's own tests: fails with every fault found."""
    __tracebackhide__ = True
    if faults := [f"{each.check}: {each.message}" for each in check(subject, **params) if each.status == "fail"]:
        raise AssertionError("\n".join(faults))


def check_named(
    names: Sequence[str], files: Sequence[Path], params: Mapping[str, Any]
) -> Iterator[tuple[str, list[Finding]]]:
    """By default, everything that needs neither a download nor a parameter."""
    sources = [name for name in names if ":" in name and not name.endswith(".py")]
    for source in sources:
        registry = Registry(files)
        for operator in configure(registry, registry.find("operator", "module"), {"source": source, **params}):
            yield f"operator {operator.source}", check(operator)
    names = [name for name in names if name not in sources]
    if sources and not names:
        return
    registry, entries = select(names, files)
    if not names and not files:
        problems = [f"{package}: {cause}" for package, cause in registry.broken.items()] + registry.clashes()
        yield from (("plugins", [Finding("loads", "fail", problem)]) for problem in problems)
    components, skipped = [], []
    for entry in entries:
        needs = missing_parameters(entry, params)
        downloads = getattr(entry.model, "downloads", False)
        if entry.name not in map(canonical, names) and (needs or downloads):
            reason = f"name it and --set {', '.join(needs)}" if needs else "name it, since it may download"
            skipped.append((f"{entry.kind} {entry.name}", [Finding("skipped", "note", f"To check it, {reason}.")]))
        else:
            components += [(entry.kind, each) for each in configure(registry, entry, params)]
    for kind, component in components:
        given = ", ".join(f"{key}={getattr(component, key)}" for key in params)
        yield f"{kind} {component.name}{f'({given})' * bool(given)}", check(component)
    yield from skipped
