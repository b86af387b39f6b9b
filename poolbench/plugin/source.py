"""A parameter that names anyone's class: `file.py:Class` or `package.module:Class`."""

import inspect
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import InitVar, dataclass
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic_core import CoreSchema, core_schema
from torch import nn

from poolbench.errors import InputError, suggestion
from poolbench.plugin.local import import_code


@dataclass(frozen=True)
class Source:
    """A class, or a function that returns a module. In a recipe, its file is taken relative to the recipe."""

    code: Path | str
    """An absolute path, or an import path."""
    attribute: str
    folder: InitVar[Path | None] = None
    """Reports show the file's path from here. It is no field, so that it is in no key."""

    def __post_init__(self, folder: Path | None) -> None:
        vars(self)["folder"] = folder or Path.cwd()

    @classmethod
    def parse(cls, text: str, locate: Callable[[str], Path] = Path, folder: Path | None = None) -> "Source":
        code, _, attribute = (part.strip() for part in text.rpartition(":"))
        if not code and not attribute.endswith(".py"):  # as Python writes it: package.module.Class
            code, _, attribute = attribute.rpartition(".")
        if not (code and all(part.isidentifier() for part in attribute.split("."))):
            raise ValueError("write file.py:Class or package.module:Class")
        return cls(locate(code).expanduser().resolve() if code.endswith(".py") else code, attribute, folder)

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(
            lambda given: given if isinstance(given, cls) else cls.parse(str(given)),
            json_schema_input_schema=core_schema.str_schema(),
            serialization=core_schema.to_string_ser_schema(when_used="always"),
        )

    def __str__(self) -> str:
        if isinstance(self.code, str):
            return f"{self.code}:{self.attribute}"
        return f"{Path(os.path.relpath(self.code, vars(self)['folder'])).as_posix()}:{self.attribute}"

    def load(self) -> Callable[..., Any]:
        module = import_code(self.code)
        try:
            found = reduce(getattr, self.attribute.split("."), module)
        except AttributeError:
            classes = [
                name for name, each in vars(module).items() if inspect.isclass(each) and issubclass(each, nn.Module)
            ]
            raise InputError(f"there is no {self}: {suggestion(self.attribute, classes)}") from None
        if isinstance(found, nn.Module) or not callable(found):
            raise InputError(f"{self} is a {type(found).__name__}: name a class, or a function that returns a module")
        return found

    def parameters(self) -> dict[str, inspect.Parameter]:
        """The constructor's named parameters. A subclass that hands on `**kwargs` also has those of its base."""
        factory = self.load()
        found: dict[str, inspect.Parameter] = {}
        if not inspect.isclass(factory):
            return _named(inspect.signature(factory).parameters.values())
        for base in factory.__mro__:
            if base is not nn.Module and "__init__" in vars(base):
                own = list(inspect.signature(base.__init__).parameters.values())[1:]  # type: ignore[misc]
                found = _named(own) | found
                if not any(each.kind is each.VAR_KEYWORD for each in own):
                    break
        return found

    def usual_arguments(self, usual: Mapping[str, str], if_required: Mapping[str, str]) -> dict[str, str]:
        """What each of the constructor's parameters stands for, going by its name.

        The names in `if_required` have other meanings too, so a default of theirs is left alone.
        """
        meanings = {}
        for name, parameter in self.parameters().items():
            known = {**usual, **if_required} if parameter.default is parameter.empty else usual
            if name in known:
                meanings[name] = known[name]
        return meanings

    def construct(self, arguments: Mapping[str, Any], advice: str) -> nn.Module:
        """`advice` says how to supply an argument that is missing."""
        factory, parameters = self.load(), self.parameters()
        own = inspect.signature(factory).parameters.values()
        required = [each.name for each in _named(own).values() if each.default is each.empty]
        if missing := [name for name in required if name not in arguments]:
            raise InputError(f"{self} needs the argument {' and '.join(missing)}: {advice}")
        unknown = [name for name in arguments if name not in parameters]
        if unknown and not any(each.kind is each.VAR_KEYWORD for each in own):
            raise InputError(f"{self} has no argument {unknown[0]!r}: {suggestion(unknown[0], parameters)}")
        module = factory(**arguments)
        if not isinstance(module, nn.Module):
            raise InputError(f"{self} makes a {type(module).__name__}, not an nn.Module")
        return module


def _named(parameters: Collection[inspect.Parameter]) -> dict[str, inspect.Parameter]:
    return {each.name: each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
