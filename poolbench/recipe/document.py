"""A recipe as written: plain values that remember their lines. Limits apply here, before torch is imported."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, SequenceNode

from poolbench.errors import InputError, Problems
from poolbench.recipe.given import Given, is_code, with_data_held

KeyPath = tuple[str | int, ...]

MAX_BYTES = 100_000
MAX_VALUES = 100_000
MAX_DEPTH = 20
MAX_TRIALS = 100_000
DEFAULT_BASELINES = ["max", "avg", "t-max-avg", "avg-topk"]
USUAL_SEEDS = 6
"""What `seeds: auto` counts as toward the limit on trials, and gives a study that has no baselines."""
SHORTHAND = {
    "dataset": "name",
    "architecture": "name",
    "operators": "name",
    "baselines": "name",
    "split": "method",
    "tune": "learning_rate",
}
"""`dataset: mnist` stands for `dataset: {name: mnist}`."""

_ODD_SPACE = "|".join("\u00a0\u2002\u2003\u2007\u2009\u202f\u3000").encode()
_PASTED_SPACES = re.compile(rb"(?m)(?:^|(?<=[-:,\[{ ]))(?:%b)+|(?:%b)+(?=[\]}#\s]|$)" % (_ODD_SPACE, _ODD_SPACE))
"""No-break and other spaces where YAML wants plain ones, as in text copied from a page. Those within a name stay."""


@dataclass
class Document:
    values: dict[str, Any]
    source: str
    folder: Path
    lines: dict[KeyPath, int] = field(default_factory=dict)
    overridden: list[KeyPath] = field(default_factory=list)
    problems: Problems = field(default_factory=Problems)
    file: Path | None = None
    """Where it was read from. A shipped recipe counts as lying in the working folder."""
    overrides: dict[str, Any] = field(default_factory=dict)

    @property
    def holds_objects(self) -> bool:
        return _holds_objects(self.values)

    def where(self, keys: KeyPath) -> str:
        """`study.yaml:7`, for a value or the nearest thing that holds it."""
        if override := self._override(keys):
            return f"--set {'.'.join(map(str, override))}"
        line = next((self.lines[keys[:end]] for end in range(len(keys), 0, -1) if keys[:end] in self.lines), None)
        return f"{self.source}:{line}" if line else self.source

    def locate(self, path: str | Path, keys: KeyPath) -> Path:
        """A path in a recipe starts from the recipe's folder; one on the command line, from the working folder."""
        return ((Path.cwd() if self._override(keys) else self.folder) / Path(path).expanduser()).resolve()

    def _override(self, keys: KeyPath) -> KeyPath | None:
        return next((override for override in self.overridden if keys[: len(override)] == override), None)

    def set(self, key: str, value: Any) -> None:
        """Override the value at a dotted key. In a list, a number picks an item and a name reaches every item."""
        value = _plain(with_data_held(value) if key == "dataset" else value)
        parts, self.overrides[key] = key.split("."), value
        if parts[0] == "baselines":
            self.values.setdefault("baselines", DEFAULT_BASELINES)
        self.values = self._with(self.values, (), parts, value)

    def _with(self, node: Any, keys: KeyPath, rest: list[str], value: Any) -> Any:
        if not rest:
            self.overridden.append(keys)
            return value
        if isinstance(node, list):
            if not rest[0].isdigit():
                return [self._with(item, (*keys, index), rest, value) for index, item in enumerate(node)]
            if (index := int(rest[0])) >= len(node):
                raise InputError(f"--set {'.'.join(map(str, keys))}.{index}: the list has {len(node)} items, from 0")
            return [*node[:index], self._with(node[index], (*keys, index), rest[1:], value), *node[index + 1 :]]
        if not isinstance(node, dict):
            node = {SHORTHAND[keys[0]]: node} if node and keys[0] in SHORTHAND else {}
        return {**node, rest[0]: self._with(node.get(rest[0]), (*keys, rest[0]), rest[1:], value)}


def shipped_recipes() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    folder = package / "recipes" if (package / "recipes").is_dir() else package.parent / "recipes"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def read(recipe: str | Path | Mapping[str, Any], overrides: Mapping[str, Any] | None = None) -> Document:
    """A recipe from a file, from the name of a shipped one, or from a mapping."""
    if isinstance(recipe, Mapping):
        values = {key: with_data_held(value) if key == "dataset" else value for key, value in recipe.items()}
        document = Document({"name": "study", **_plain(values)}, "recipe", Path.cwd())
    elif isinstance(recipe, str | os.PathLike):
        document = _from_file(Path(recipe).expanduser())
    else:
        raise InputError(f"the recipe is a {type(recipe).__name__}: give a file, the name of a shipped one, or a dict")
    if not isinstance(overrides, Mapping | None) or not all(isinstance(key, str) for key in overrides or ()):
        raise InputError('overrides must map dotted keys to values, as in {"training.epochs": 3}')
    for key, value in (overrides or {}).items():
        document.set(key, value)
    check_size(_rough_trials(document.values), document)
    return document


def parse_override(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not (equals and key.strip()):
        raise InputError(f"--set {text}: write KEY=VALUE, as in training.epochs=3")
    return key.strip(), _parse(value.encode(), Document({}, f"--set {key}", Path.cwd()))


def check_size(trials: int, document: Document) -> None:
    """Refuse too many trials, and name the key that multiplies them most."""
    if trials > MAX_TRIALS:
        keys, count = max(_factors(document.values, ()), key=lambda factor: factor[1])
        key = ".".join(part for part in keys if isinstance(part, str))
        raise InputError(
            f"{document.where(keys)}: {key} multiplies the trials by {count:,}, and over {MAX_TRIALS:,} trials is past"
            " the limit: use fewer, or split the study"
        )


def _factors(node: Any, keys: KeyPath) -> Iterator[tuple[KeyPath, int]]:
    if isinstance(node, list):
        yield keys, len(node)
    elif isinstance(node, int) and keys[-1] in ("seeds", "max_seeds", "folds"):
        yield keys, node
    for key, item in node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ():
        yield from _factors(item, (*keys, key))


def _from_file(path: Path) -> Document:
    folder = path.resolve().parent
    if not path.exists() or path.is_dir():
        shipped = shipped_recipes()
        if path.stem not in shipped or str(path.parent) not in (".", "recipes"):
            raise InputError(f"no recipe at {path}; `poolbench list recipes` shows the shipped ones")
        path, folder = shipped[path.stem], Path.cwd()
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    document = Document({}, path.name, folder, file=folder / path.name)
    values = _parse(text, document)
    if not isinstance(values, dict):
        raise InputError(f"{path.name}: a recipe is a list of `key: value` lines, such as `dataset: mnist`")
    document.values = {"name": path.stem, **values}
    return document


def _parse(text: bytes, document: Document) -> Any:
    if len(text) > MAX_BYTES:
        raise InputError(f"{document.source}: a recipe may have {MAX_BYTES:,} bytes at most")
    yaml = YAML(typ="safe", pure=True)
    yaml.allow_duplicate_keys = True  # `_index` reports them, along with every other problem
    try:
        root = yaml.compose(_PASTED_SPACES.sub(lambda run: b" " * len(run[0].decode()), text))
        if root is None:
            return None
        if _size(root, {}, 0) > MAX_VALUES:
            raise InputError(f"its aliases expand to over {MAX_VALUES:,} values, which is the limit")
        _index(root, (), document)
        return _plain(yaml.constructor.construct_document(root))
    except (YAMLError, ValueError, TypeError, RecursionError) as error:
        mark = getattr(error, "problem_mark", None)
        cause = re.sub(r"\s+", " ", getattr(error, "problem", None) or str(error))
        hint = ": indent with spaces, not tabs" if "'\\t'" in cause else ""
        hint = ": save the file as UTF-8" if "unacceptable character" in cause else hint
        raise InputError(f"{document.source}{f':{mark.line + 1}' if mark else ''}: {cause}{hint}") from error


def _size(node: Node, sizes: dict[int, int], depth: int) -> int:
    """The number of values once aliases are expanded, found without expanding them."""
    if depth > MAX_DEPTH:
        raise InputError(f"it nests over {MAX_DEPTH} deep, which is the limit")
    if id(node) not in sizes:
        children = node.value if isinstance(node, SequenceNode) else []
        if isinstance(node, MappingNode):
            children = [part for pair in node.value for part in pair]
        sizes[id(node)] = 1 + sum(_size(child, sizes, depth + 1) for child in children)
    return sizes[id(node)]


def _index(node: Node, keys: KeyPath, document: Document) -> None:
    if isinstance(node, SequenceNode):
        for index, item in enumerate(node.value):
            document.lines[*keys, index] = item.start_mark.line + 1
            _index(item, (*keys, index), document)
    elif isinstance(node, MappingNode):
        seen: dict[str, int] = {}
        for key, value in node.value:
            name, line = str(key.value), key.start_mark.line + 1
            if name in seen:
                problem = f"duplicate key {name}, already given on line {seen[name]}: keep one, or sweep with a list"
                document.problems.add(f"{document.source}:{line}", problem)
                continue
            seen[name] = document.lines[*keys, name] = line
            _index(value, (*keys, name), document)


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    if isinstance(value, Given) or is_code(value):
        return value if isinstance(value, Given) else Given(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    return value if value is None or isinstance(value, int | float | str) else str(value)


def _holds_objects(node: Any) -> bool:
    inner = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
    return isinstance(node, Given) or any(map(_holds_objects, inner))


def _rough_trials(values: dict[str, Any]) -> int:
    """The number of trials if every list is a sweep."""

    def variants(node: Any) -> int:
        if isinstance(node, dict):
            return math.prod(max(variants(item), 1) for item in node.values())
        return sum(map(variants, node)) if isinstance(node, list) else 1

    seeds = USUAL_SEEDS if values.get("seeds", "auto") == "auto" else values["seeds"]
    operators = variants(values.get("operators", [])) + variants(values.get("baselines", DEFAULT_BASELINES))
    rest = {key: value for key, value in values.items() if key not in ("seeds", "operators", "baselines", "plugins")}
    return variants(rest) * operators * (seeds if isinstance(seeds, int) else variants(seeds))
