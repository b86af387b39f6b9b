"""What operators, architectures and datasets have in common."""

import re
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

    def params(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def entry(self) -> dict[str, Any]:
        """As written in a recipe, with every default filled in."""
        return {"name": self.name, **self.params()}

    @classmethod
    def summary(cls) -> str:
        return (cls.__doc__ or "").strip().partition("\n")[0]


def canonical(name: str) -> str:
    """`T_Max Avg` → `t-max-avg`."""
    return re.sub(r"[\s_]+", "-", name.strip().lower())
