"""The source that a built-in class really uses, so that an edit to its neighbour in a file leaves its key alone."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from poolbench.files import digest
from poolbench.plugin.loading.source_scan import BUILT_INS, POOLBENCH


@dataclass(frozen=True)
class Source:
    digest: str
    libraries: frozenset[str]
    """The top-level modules that it imports."""


@dataclass(frozen=True)
class _Definition:
    text: str
    uses: frozenset[str]
    """Dotted names."""


def source_of(names: Iterable[str], package: Path = POOLBENCH) -> Source:
    """The definitions with these dotted names, and those of other built-ins that they refer to, at any depth."""
    waiting, seen, texts, libraries = list(names), set(), set(), set()
    while waiting:
        if (name := waiting.pop()) in seen:
            continue
        seen.add(name)
        if not name.startswith(BUILT_INS):
            libraries.add(name.partition(".")[0])
            continue
        for definition in _definitions_behind(name, package):
            texts.add(definition.text)
            waiting += definition.uses
    return Source(digest(sorted(texts)), frozenset(libraries))


def _definitions_behind(name: str, package: Path) -> list[_Definition]:
    """All of a module's definitions, or those of one name in it."""
    module, _, attribute = name.rpartition(".")
    if file := _file_of(name, package):
        return [each for group in _definitions(name, file).values() for each in group]
    if file := _file_of(module, package):
        by_name = _definitions(module, file)
        return by_name.get(attribute, []) + by_name.get("", [])
    return []


def _file_of(module: str, package: Path) -> Path | None:
    path = package.parent.joinpath(*module.split("."))
    # The name must match in case too: on Windows and macOS the class `Gated` would find the file gated.py.
    if module.islower():
        return next((file for file in (path.with_suffix(".py"), path / "__init__.py") if file.is_file()), None)
    return None


@cache
def _definitions(module: str, file: Path) -> dict[str, list[_Definition]]:
    """A file's statements by the name that each binds. Those that may affect any name are under the empty one."""
    text = file.read_text(encoding="utf-8")
    lines, by_name = text.split("\n"), defaultdict(list)
    for statement in ast.parse(text).body:
        if isinstance(statement, ast.Import | ast.ImportFrom):
            for bound, target in _imported(statement):
                by_name[bound].append(_Definition(f"{bound} = {target}", frozenset([target])))
        elif not (isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)):  # not a docstring
            nodes = list(ast.walk(statement))
            uses = {f"{module}.{node.id}" for node in nodes if isinstance(node, ast.Name)}
            uses |= {target for node in nodes for _, target in _imported(node)}
            first = min(each.lineno for each in [statement, *getattr(statement, "decorator_list", [])])
            written = "\n".join(lines[first - 1 : statement.end_lineno])
            by_name[_name_bound_by(statement)].append(_Definition(written, frozenset(uses)))
    return dict(by_name)


def _imported(node: ast.AST) -> Iterator[tuple[str, str]]:
    """Each name that an import binds, with the dotted name that it stands for. Built-ins import absolutely."""
    if isinstance(node, ast.Import):
        yield from ((alias.asname or alias.name.partition(".")[0], alias.name) for alias in node.names)
    elif isinstance(node, ast.ImportFrom):
        yield from ((alias.asname or alias.name, f"{node.module}.{alias.name}") for alias in node.names)


def _name_bound_by(statement: ast.stmt) -> str:
    match statement:
        case ast.ClassDef(name=name) | ast.FunctionDef(name=name):
            return name
        case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
            return name
    return ""
