"""Validates a recipe's sections, turning each list where one value is expected into variants."""

import inspect
import itertools
import math
import types
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from poolbench.errors import suggestion
from poolbench.plugin import Source
from poolbench.plugin.component import canonical
from poolbench.plugin.registry import KINDS, Registry
from poolbench.recipe.adoption import Adopter
from poolbench.recipe.document import SHORTHAND, Document, KeyPath, check_size
from poolbench.recipe.given import Given

Model = TypeVar("Model", bound=BaseModel)
_KIND_OF: dict[Any, str] = {base: kind for kind, base in KINDS.items()}


def alternatives(annotation: Any) -> Iterator[Any]:
    """The members of a union, unwrapped."""
    if get_origin(annotation) is Annotated:
        yield from alternatives(get_args(annotation)[0])
    elif get_origin(annotation) in (Union, types.UnionType):
        for member in get_args(annotation):
            yield from alternatives(member)
    else:
        yield annotation


def takes_list(annotation: Any) -> bool:
    return any(
        (get_origin(kind) or kind) in (list, tuple, set, frozenset, Sequence) for kind in alternatives(annotation)
    )


def nested_model(annotation: Any) -> type[BaseModel] | None:
    plain = (kind for kind in alternatives(annotation) if inspect.isclass(kind) and not get_origin(kind))
    return next((kind for kind in plain if issubclass(kind, BaseModel)), None)


def kind_of_values(annotation: Any) -> str | None:
    """`operator`, for a mapping of names to operators."""
    return _KIND_OF.get(nested_model(get_args(annotation)[1])) if get_origin(annotation) is dict else None


@dataclass
class Expander:
    """Problems go to the document, and a variant that has one is left out."""

    document: Document
    registry: Registry
    for_workers: bool = True
    """Whether objects in the document must be copied, so that they can be sent to other processes."""

    @cached_property
    def _adopter(self) -> Adopter:
        return Adopter(self.registry, self.for_workers)

    def section(
        self, model: type[Model], given: Any, keys: KeyPath, title: str = "", also: Collection[str] = ()
    ) -> list[Model]:
        """Every variant of a mapping. `also` names keys that are known here but belong to another model."""
        if not isinstance(given, dict):
            self._add(keys, title, f"expected keys such as {next(iter(model.model_fields))}: …, not {given!r}")
            return []
        options: dict[str, list[tuple[Any, KeyPath]]] = {}
        for key, value in given.items():
            if key in model.model_fields:
                options[key] = self._options(model.model_fields[key].annotation, value, (*keys, key))
            elif key not in also:
                known = [*model.model_fields, *also]
                hint = suggestion(key, known) if known else "it has no parameters"
                self._add((*keys, key), title, f"unknown key {key!r}: {hint}")
        # Go on without the fields that failed, to find what else is wrong.
        failed = {key for key, choices in options.items() if not choices}
        sound = {key: choices for key, choices in options.items() if choices}
        check_size(math.prod(map(len, sound.values())), self.document)
        variants = []
        for combination in itertools.product(*sound.values()):
            chosen = dict(zip(sound, combination, strict=True))
            if variant := self._validate(model, chosen, failed, keys, title):
                variants.append(variant)
        return [] if failed else variants

    def components(self, kind: str, given: Any, keys: KeyPath) -> list[Any]:
        """Every variant of `name`, or of `{name: …, parameter: …}`."""
        entry = dict(given) if isinstance(given, dict) else {"name": given}
        names = entry.pop("name", None)
        variants = []
        for name in names if isinstance(names, list) and names else [names]:
            if not isinstance(name, str | Given):
                self._add(keys, "", f"expected the {kind}'s name, or {{name: …, parameter: …}}, not {given!r}")
                continue
            with self.document.problems.at(self.document.where((*keys, "name"))):
                for component in self._named(kind, name, entry, keys):
                    if self.for_workers:
                        self.registry.code_of(component)  # so that they are sent it
                    check_sources(component)
                    variants.append(component)
        return variants

    def _named(self, kind: str, name: str | Given, params: dict[str, Any], keys: KeyPath) -> list[Any]:
        if isinstance(name, str):
            found = self.registry.find(kind, name)
            return self.section(found.model, params, keys, found.name)
        adopted, params = self._adopter.entry(kind, name, params)
        return self.section(adopted, params, keys, repr(name)) if inspect.isclass(adopted) else [adopted]

    def _options(self, annotation: Any, value: Any, keys: KeyPath) -> list[tuple[Any, KeyPath]]:
        """The values that one field takes, each with its place in the document."""
        if not _is_sweep(annotation, value, keys):
            return [(variant, keys) for variant in self._variants(annotation, value, keys)]
        if not value:
            self._add(keys, str(keys[-1]), "an empty list sweeps nothing: give a value")
        options = []
        for index, item in enumerate(value):
            options += [(variant, (*keys, index)) for variant in self._variants(annotation, item, (*keys, index))]
        seen = set()
        for option, place in options:
            if (mark := repr(float(option) if type(option) is int and abs(option) < 2**53 else option)) in seen:
                self._add(place, str(keys[-1]), f"{value[place[-1]]!r} is in the sweep twice: list each value once")
            seen.add(mark)
        return options

    def _variants(self, annotation: Any, value: Any, keys: KeyPath) -> list[Any]:
        model, kinds = nested_model(annotation), list(alternatives(annotation))
        title = ".".join(key for key in keys if isinstance(key, str))
        if model in _KIND_OF:
            return self.components(_KIND_OF[model], value, keys)
        if (kind := kind_of_values(annotation)) and isinstance(value, dict):
            choices = [self._options(KINDS[kind], item, (*keys, key)) for key, item in value.items()]
            check_size(math.prod(map(len, choices)), self.document)
            return [dict(zip(value, (each for each, _ in row), strict=True)) for row in itertools.product(*choices)]
        if isinstance(value, Given) and Source in kinds:
            return [self._adopter.source(value)]
        if isinstance(value, str) and Source in kinds:
            with suppress(ValueError):  # validation reports it
                return [Source.parse(value, partial(self.document.locate, keys=keys), self.document.folder)]
        if model and not (value is None and types.NoneType in kinds):
            given = {SHORTHAND[title]: value} if isinstance(value, str) and title in SHORTHAND else value
            return self.section(model, {} if given is None else given, keys, title)
        if isinstance(value, str) and Path not in kinds:
            words = [choice for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
            return [next((choice for choice in words if _bare(str(choice)) == _bare(value)), value)]
        return [self._located(annotation, value, keys)]

    def _located(self, annotation: Any, value: Any, keys: KeyPath) -> Any:
        """The value with its paths starting from the recipe's folder, also those inside lists and mappings."""
        for kind in alternatives(annotation):
            arguments = [argument for argument in get_args(kind) if argument is not ...]
            if kind is Path and isinstance(value, str):
                return self.document.locate(value, keys)
            if isinstance(value, list) and takes_list(kind) and len(arguments) in (1, len(value)):
                return [self._located(of, item, keys) for of, item in zip(itertools.cycle(arguments), value)]
            if isinstance(value, dict) and (model := nested_model(kind)):
                fields = {name: field.annotation for name, field in model.model_fields.items()}
                return {key: self._located(fields.get(key), item, keys) for key, item in value.items()}
            if isinstance(value, dict) and len(arguments) == 2 and not takes_list(kind):
                return {key: self._located(arguments[1], item, keys) for key, item in value.items()}
        return value

    def _validate(
        self, model: type[Model], chosen: dict[str, tuple[Any, KeyPath]], failed: set[str], keys: KeyPath, title: str
    ) -> Model | None:
        try:
            variant = model.model_validate({key: value for key, (value, _) in chosen.items()})
        except ValidationError as error:
            for key, details in itertools.groupby(error.errors(), lambda detail: str((*detail["loc"], "")[0])):
                if key not in failed:
                    place = chosen[key][1] if key in chosen else keys
                    self._add(place, title, _explain(model, key, list(details)))
            return None
        for key, (value, place) in chosen.items():
            if isinstance(value, bool) and type(getattr(variant, key)) in (int, float):
                self._add(place, title, f"{key} = {str(value).lower()}: give a number")
        return variant

    def _add(self, keys: KeyPath, title: str, problem: str) -> None:
        self.document.problems.add(self.document.where(keys), f"{title}: {problem}" if title else problem)


def check_sources(component: BaseModel) -> None:
    for _, value in component:
        if isinstance(value, Source):
            value.load()


def _bare(word: str) -> str:
    return canonical(word).replace("-", "")


def _is_sweep(annotation: Any, value: Any, keys: KeyPath) -> bool:
    if not isinstance(value, list):
        return False
    if not takes_list(annotation):
        return True
    return any(isinstance(item, list) or (keys[-1] == "sites" and item in ("all", "last")) for item in value)


def _explain(model: type[BaseModel], key: str, details: list[ErrorDetails]) -> str:
    first = details[0]
    if first["type"] == "missing":
        return f"{key} is missing: add it"
    causes = [detail["msg"].removeprefix("Value error, ").removeprefix("Input ") for detail in details]
    cause = ", or ".join(dict.fromkeys(causes))
    if not key:
        return cause
    if first["type"] == "literal_error" and isinstance(first["input"], str):
        kinds = alternatives(model.model_fields[key].annotation)
        cause = suggestion(
            first["input"], [str(c) for kind in kinds if get_origin(kind) is Literal for c in get_args(kind)]
        )
    return f"{key} = {first['input']!r:.60}: {cause}"
