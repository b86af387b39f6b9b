"""Turns the objects in a recipe into components that a study can key, name and send to its workers."""

import copy
import inspect
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError
from torch import nn

from poolbench.datasets.in_memory import dataset_of, staying_here
from poolbench.errors import InputError
from poolbench.plugin import Source
from poolbench.plugin.captured import capture, identify
from poolbench.plugin.component import Component, canonical
from poolbench.plugin.registry import KINDS, Registry
from poolbench.recipe.given import Given, is_code


class GivenSource(Source):
    """A class or function that was given as an object. It is shown by its name alone."""

    def __str__(self) -> str:
        return self.attribute


@dataclass(frozen=True)
class _LiveSource(GivenSource):
    factory: Callable[..., Any] = field(kw_only=True)

    def load(self) -> Callable[..., Any]:
        return self.factory


class _Copies:
    """Makes a copy of one module for each site and trial."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __call__(self) -> nn.Module:
        return copy.deepcopy(self._module)


class Adopter:
    def __init__(self, registry: Registry, for_workers: bool) -> None:
        self._registry, self._for_workers = registry, for_workers
        self._titles: dict[int, tuple[object, str]] = {}

    def entry(self, kind: str, given: Given, params: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """A component or its class, and the parameters to make it with."""
        thing = given.value
        model = thing if inspect.isclass(thing) else type(thing)
        if issubclass(model, KINDS[kind]):
            if params and model is not thing:
                raise InputError(f"{given!r} is an instance, which has its parameters: to set more, give its class")
            return self._component(kind, given, model), dict(params)
        if kind == "dataset" and not is_code(thing):
            arrays = dataset_of(thing, self._title(given))
            self._registry.adopt(kind, arrays)
            return arrays, dict(params)
        if kind == "dataset" or issubclass(model, BaseModel) or (model is thing and not issubclass(model, nn.Module)):
            other = "arrays or an instance of a torch Dataset" if kind == "dataset" else "an nn.Module"
            raise InputError(f"{given!r} is no {kind}: give a name, a poolbench.plugin.{kind.title()}, or {other}")
        wrapper = self._registry.find(kind, "module").model
        own = {key: value for key, value in params.items() if key in wrapper.model_fields}
        # Any other key is an argument of the constructor, and a list sweeps it.
        if others := {
            key: each if isinstance(each, list) else [each] for key, each in params.items() if key not in own
        }:
            if "args" in own:
                raise InputError(f"{given!r}: put {next(iter(others))} under args with the other arguments")
            own["args"] = [dict(zip(others, row, strict=True)) for row in itertools.product(*others.values())]
        return wrapper, own | {"source": given}

    def source(self, given: Given) -> Source:
        factory: Callable[..., Any] = _Copies(given.value) if isinstance(given.value, nn.Module) else given.value
        if not self._for_workers:
            return _LiveSource("", self._title(given), factory=factory)
        code, _ = capture(factory, self._title(given))
        return GivenSource(code.name, code.title)

    def _component(self, kind: str, given: Given, model: type[Component]) -> Any:
        thing = given.value
        if model is not thing:
            try:
                thing.params()
            except PydanticSerializationError as error:
                raise InputError(
                    f"{given!r}: a report cannot hold its parameters ({error}): use plain values"
                ) from None
        if any(each.model is model and not each.origin.local for each in self._registry.registrations(kind)):
            return thing
        if inspect.isabstract(model):
            raise InputError(f"{given!r} does not define {', '.join(sorted(model.__abstractmethods__))}")
        if not self._for_workers:
            return thing
        name = vars(model).get("name") or self._title(Given(model))
        if any(each.name == canonical(name) for each in self._registry.registrations(kind)):
            raise InputError(f"the {kind} name {name} is taken: give {model.__name__} another, with name = ...")
        if kind == "dataset":
            code, _ = identify(thing, name)
            thing = _as(thing, staying_here(model, name))  # type: ignore[type-var]
        else:
            if "name" not in vars(model):
                thing = _as(thing, type(name, (model,), {"name": name, "__module__": "__main__"}))
            code, thing = capture(thing, name)
        adopted: Any = thing if inspect.isclass(thing) else type(thing)
        self._registry.adopt(kind, adopted, code)
        return thing

    def _title(self, given: Given) -> str:
        """Its name, with a number if another object has that name too."""
        if id(given.value) not in self._titles:
            taken = {title for _, title in self._titles.values()}
            names = itertools.chain([repr(given)], (f"{given!r}-{number}" for number in itertools.count(2)))
            self._titles[id(given.value)] = given.value, next(name for name in names if name not in taken)
        return self._titles[id(given.value)][1]


def _as(thing: Any, subclass: type) -> Any:
    """For a class, the subclass. For an instance, a copy that is of the subclass."""
    if inspect.isclass(thing):
        return subclass
    twin = thing.model_copy()
    object.__setattr__(twin, "__class__", subclass)
    return twin
