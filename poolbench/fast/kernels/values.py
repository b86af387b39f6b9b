"""Arithmetic that is recorded as a straight line of instructions, for a backend to translate."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Union

import numpy as np

MEANINGS: dict[str, Callable[..., Any]] = {
    **{"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide},
    **{">": np.greater, ">=": np.greater_equal, "==": np.equal, "where": np.where},
    **{"abs": np.abs, "floor": np.floor, "sqrt": np.sqrt, "exp": np.exp, "log": np.log, "tanh": np.tanh},
}

ARITHMETIC = ("+", "-", "*", "/")
UNFUSED = "unfused"
"""The detail of arithmetic that must round by itself, as torch's does. Fused, x·x − x·x could be negative."""

Number = Union["Value", float]


class Instruction(NamedTuple):
    name: str
    inputs: tuple[int, ...]
    """The numbers of earlier instructions."""
    detail: Any = None


class Listing:
    """Equal instructions are recorded once, and those on constants are worked out at once."""

    def __init__(self, is_double: bool) -> None:
        self.is_double, self.instructions = is_double, list[Instruction]()
        self.format = (64, 52, 1023) if is_double else (32, 23, 127)
        """The bits of a number, those of its fraction, and its exponent's bias."""
        self._numbers: dict[Instruction, int] = {}

    def add(self, name: str, *inputs: Number, detail: Any = None) -> "Value":
        values = [self.value(each) for each in inputs]
        known = [each.constant for each in values]
        if name in MEANINGS and None not in known:
            with np.errstate(all="ignore"):
                return self.value(MEANINGS[name](*known))
        if name == "where" and known[0] is not None:
            return values[1] if known[0] else values[2]
        if name == "where" and values[1].number == values[2].number:
            return values[1]
        if (name, known[-1:]) in (("+", [0]), ("-", [0]), ("*", [1]), ("/", [1])):
            return values[0]
        if (name, known[:1]) in (("+", [0]), ("*", [1])):
            return values[1]
        instruction = Instruction(name, tuple(each.number for each in values), detail)
        if instruction not in self._numbers:
            self._numbers[instruction] = len(self.instructions)
            self.instructions.append(instruction)
        return Value(self, self._numbers[instruction])

    def value(self, number: Number) -> "Value":
        return number if isinstance(number, Value) else self.add("constant", detail=float(number))


@dataclass(frozen=True, eq=False)
class Value:
    """A number for each channel, or the result of a comparison, which only `where` can take."""

    listing: Listing
    number: int

    @property
    def constant(self) -> float | None:
        instruction = self.listing.instructions[self.number]
        return instruction.detail if instruction.name == "constant" else None

    @property
    def truth(self) -> "Value | None":
        """If this value is `where(comparison, 1, 0)`, that comparison."""
        instruction = self.listing.instructions[self.number]
        inputs = [Value(self.listing, number) for number in instruction.inputs]
        return inputs[0] if instruction.name == "where" and [each.constant for each in inputs[1:]] == [1, 0] else None

    def apply(self, name: str, *others: Number) -> "Value":
        return self.listing.add(name, self, *others)

    def __add__(self, other: Number) -> "Value":
        if isinstance(other, Value) and (truth := other.truth) is not None:  # one masked addition
            return where(truth, self + 1, self)
        return self.apply("+", other)

    def __sub__(self, other: Number) -> "Value":
        return self.apply("-", other)

    def __mul__(self, other: Number) -> "Value":
        return self.apply("*", other)

    def __truediv__(self, other: Number) -> "Value":
        return self.apply("/", other)

    def __gt__(self, other: Number) -> "Value":
        return self.apply(">", other)

    def __ge__(self, other: Number) -> "Value":
        return self.apply(">=", other)

    def __lt__(self, other: Number) -> "Value":
        return self.listing.add(">", other, self)

    def __rsub__(self, other: float) -> "Value":
        return self.listing.add("-", other, self)

    def __rtruediv__(self, other: float) -> "Value":
        return self.listing.add("/", other, self)

    __radd__, __rmul__ = __add__, __mul__

    def equals(self, other: Number) -> "Value":
        return self.apply("==", other)

    def __bool__(self) -> bool:
        raise TypeError("a kernel cannot branch on a value: use `where`")


def where(truth: Value, yes: Number, no: Number) -> Value:
    return truth.apply("where", yes, no)
