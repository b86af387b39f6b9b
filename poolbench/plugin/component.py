"""What operators, architectures and datasets have in common."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from pathlib import Path
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    """A part of a recipe."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True
    )


class Component(Section):
    """A named part of a recipe that a plugin provides. Its fields are its parameters."""

    name: ClassVar[str]
    citation: ClassVar[str] = ""
    bibtex: ClassVar[str] = ""
    """For an operator: the entries that `report --format bibtex` gives. Without it, one is made from `citation`."""

    def params(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def entry(self) -> dict[str, Any]:
        """As written in a recipe, with every default filled in."""
        return {"name": self.name, **self.params()}

    def user_code(self) -> Sequence[Path | str]:
        """The files and import paths that it loads with `import_code`. They travel to workers and are in its key."""
        return ()

    def fingerprint(self) -> object:
        """A JSON-like value for whatever else decides its results, such as downloaded weights. It is in the key."""
        return None

    @classmethod
    def summary(cls) -> str:
        return (cls.__doc__ or "").strip().partition("\n")[0]


def parts_of(value: object) -> dict[Any, Any]:
    """What a model, a dataclass or a container holds, by name or position. Any other value has no parts."""
    if isinstance(value, BaseModel | Mapping):
        return dict(value)
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, set | frozenset):
        value = sorted(value, key=repr)
    return dict(enumerate(value)) if isinstance(value, list | tuple) else {}


def nested_values(value: object) -> Iterator[Any]:
    """A value and all that it holds, at any depth."""
    yield value
    for part in parts_of(value).values():
        yield from nested_values(part)


def canonical(name: str) -> str:
    """`T_Max Avg` → `t-max-avg`."""
    return re.sub(r"[\s_]+", "-", name.strip().lower())
