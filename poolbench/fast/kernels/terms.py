"""Values that know their derivatives, and torch's element-wise operations on them, by ATen's names.

Each rule has torch's gradient, also at ties and corners. Booleans and whole numbers are held as floats.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, Union

import torch

from poolbench.fast.effects import Untraceable
from poolbench.fast.kernels.values import Number, Value, where

Operand = Union["Term", float]
Source = tuple[Operand, Callable[[Value], Value]]
"""An input, and what turns the term's gradient into that input's."""

_creation_order = itertools.count()


@cache
def _grad_at_a_bound(is_tensor: bool) -> float:
    """The gradient of `clamp` at its bound. It differs between versions of torch, so torch is asked."""
    x = torch.zeros((), requires_grad=True)
    return torch.autograd.grad(x.clamp(min=x.detach()) if is_tensor else x.clamp(min=0), x)[0].item()


class Term:
    def __init__(self, value: Value, *sources: Source, varies: bool = False) -> None:
        self.value, self.order = value, next(_creation_order)
        self.sources = [(term, rule) for term, rule in sources if isinstance(term, Term) and term.varies]
        self.varies: bool = varies or bool(self.sources)

    def like(self, other: Operand) -> "Term":
        return other if isinstance(other, Term) else Term(self.value.listing.value(other))

    def __add__(self, other: Operand) -> "Term":
        return Term(self.value + _value(other), (self, lambda g: g), (other, lambda g: g))

    def __sub__(self, other: Operand) -> "Term":
        return Term(self.value - _value(other), (self, lambda g: g), (other, lambda g: 0 - g))

    def __mul__(self, other: Operand) -> "Term":
        a, b = self.value, _value(other)
        return Term(a * b, (self, lambda g: g * b), (other, lambda g: g * a))

    def __truediv__(self, other: Operand) -> "Term":
        b = _value(other)
        y = self.value / b
        return Term(y, (self, lambda g: g / b), (other, lambda g: 0 - g * (y / b)))

    __radd__ = __add__


def _value(operand: Operand) -> Number:
    return operand.value if isinstance(operand, Term) else operand


def gradients(result: Term, inputs: Sequence[Term]) -> list[Value]:
    reached, waiting = {result}, [result]
    while waiting:
        fresh = {term for term, _ in waiting.pop().sources} - reached
        reached |= fresh
        waiting += fresh
    zero = result.like(0).value
    totals = {result: zero + 1}
    for term in sorted(reached, key=lambda each: -each.order):
        for source, rule in term.sources:
            totals[source] = totals.get(source, zero) + rule(totals[term])
    return [totals.get(term, zero) for term in inputs]


def choose(truth: Value, yes: Operand, no: Operand) -> Term:
    value = where(truth, _value(yes), _value(no))
    return Term(value, (yes, lambda g: where(truth, g, 0)), (no, lambda g: where(truth, 0, g)))


def flag(truth: Value) -> Term:
    return choose(truth, 1, 0)


def nonzero(x: Term) -> Value:
    truth = x.value.truth
    return where(x.value.equals(0), 0, 1) > 0 if truth is None else truth


def exp(x: Term) -> Term:
    y = x.value.apply("exp")
    return Term(y, (x, lambda g: g * y))


def log(x: Term) -> Term:
    return Term(x.value.apply("log"), (x, lambda g: g / x.value))


def sqrt(x: Term) -> Term:
    y = x.value.apply("sqrt")
    return Term(y, (x, lambda g: g / (y * 2)))


def tanh(x: Term) -> Term:
    y = x.value.apply("tanh")
    return Term(y, (x, lambda g: g * (1 - y * y)))


def sigmoid(x: Term) -> Term:
    y = 1 / (1 + (0 - x.value).apply("exp"))
    return Term(y, (x, lambda g: g * (1 - y) * y))


def relu(x: Term) -> Term:
    return Term(where(x.value < 0, 0, x.value), (x, lambda g: where(x.value > 0, g, 0)))


def sign(x: Term) -> Term:
    return Term(where(x.value > 0, 1, where(x.value < 0, -1, 0)))


def magnitude(x: Term) -> Term:
    return Term(x.value.apply("abs"), (x, lambda g: g * sign(x).value))


def _raised(x: Value, p: Value) -> Value:
    if p.constant in range(9):
        return math.prod([x] * int(p.constant or 0), start=x.listing.value(1))
    if p.constant == 0.5:
        return x.apply("sqrt")
    if p.constant in (-0.5, -1, -2):
        return 1 / _raised(x, 0 - p)
    size = where(p.equals(0), 1, (p * x.apply("abs").apply("log")).apply("exp"))
    odd = p - 2 * (p * 0.5).apply("floor")
    return size * where(x < 0, where(odd.equals(0), 1, where(odd.equals(1), -1, math.nan)), 1)


def power(base: Term, exponent: Term) -> Term:
    x, p = base.value, exponent.value
    y = _raised(x, p)
    flat = where(p >= 0, x, 1).equals(0)
    return Term(
        y,
        (base, lambda g: where(p.equals(0), 0, g * p * _raised(x, p - 1))),
        (exponent, lambda g: where(flat, 0, g * y * where(x < 0, math.nan, x.apply("abs").apply("log")))),
    )


def extreme(terms: Sequence[Term], largest: bool) -> Term:
    """Ties share the gradient."""
    y = terms[0].value
    for x in (term.value for term in terms[1:]):
        y = where(x.equals(x), where(x > y if largest else x < y, x, y), x)
    count = sum(where(term.value.equals(y), 1, 0) for term in terms)

    def source(term: Term) -> Source:
        return term, lambda g: where(term.value.equals(y), g / count, 0)

    return Term(y, *map(source, terms))


def _clamp(x: Term, low: Term | None = None, high: Term | None = None) -> Term:
    x = x if low is None else _bounded(x, low, x.value < low.value)
    return x if high is None else _bounded(x, high, x.value > high.value)


def _bounded(x: Term, bound: Term, beyond: Value) -> Term:
    def own(g: Value) -> Value:
        return where(x.value.equals(bound.value), g * _grad_at_a_bound(bound.value.constant is None), g)

    return Term(
        where(beyond, bound.value, x.value),
        (x, lambda g: where(beyond, 0, own(g))),
        (bound, lambda g: where(beyond, g, g - own(g))),
    )


def _lerp(start: Term, end: Term, weight: Term) -> Term:
    """As torch does, it starts from the nearer end, so that weights of 0 and 1 give that end exactly."""
    a, b, w = start.value, end.value, weight.value
    y = where(w.apply("abs") < 0.5, a + (b - a) * w, b - (b - a) * (1 - w))
    return Term(y, (start, lambda g: g * (1 - w)), (end, lambda g: g * w), (weight, lambda g: g * (b - a)))


def _log_of_one_plus(x: Value) -> Value:
    """Kahan's form, in which the rounding of 1 + x cancels."""
    rounded = x + 1
    corrected = where(rounded < math.inf, rounded.apply("log") * (x / (rounded - 1)), rounded)
    return where(rounded.equals(1), x, corrected)


def _log1p(x: Term) -> Term:
    return Term(_log_of_one_plus(x.value), (x, lambda g: g / (x.value + 1)))


def _softplus(x: Term, beta: Operand = 1, threshold: Operand = 20) -> Term:
    scaled = x.value * _value(beta)
    is_linear, rise = scaled > _value(threshold), scaled.apply("exp")
    y = where(is_linear, x.value, _log_of_one_plus(rise) / _value(beta))
    return Term(y, (x, lambda g: where(is_linear, g, g * rise / (rise + 1))))


def _remainder(a: Term, b: Term) -> Term:
    if not b.value.constant or abs(math.frexp(b.value.constant)[0]) != 0.5:
        raise Untraceable("it takes a remainder, which a kernel computes exactly only for a power of 2")
    return a - b * Term((a.value / b.value).apply("floor"))


ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": lambda a, b, alpha=1: a + b * alpha,
    "sub": lambda a, b, alpha=1: a - b * alpha,
    "rsub": lambda a, b, alpha=1: b - a * alpha,
    "mul": lambda a, b: a * b,
    "div": lambda a, b: a / b,
    "remainder": _remainder,
    "log1p": _log1p,
    "neg": lambda x: x * -1,
    "reciprocal": lambda x: x.like(1) / x,
    "rsqrt": lambda x: x.like(1) / sqrt(x),
    "silu": lambda x: x * sigmoid(x),
    "leaky_relu": lambda x, grad=0.01: choose(x.value > 0, x, x * grad),
    **{"abs": magnitude, "sign": sign, "sgn": sign, "sqrt": sqrt, "pow": power, "exp": exp, "log": log},
    **{"tanh": tanh, "sigmoid": sigmoid, "relu": relu, "softplus": _softplus, "lerp": _lerp},
    **{"clamp": _clamp, "clamp_min": _clamp, "clamp_max": lambda x, high: _clamp(x, None, high)},
    "maximum": lambda a, b: extreme([a, b], largest=True),
    "minimum": lambda a, b: extreme([a, b], largest=False),
    "where": lambda test, a, b: choose(nonzero(test), a, b),
    "masked_fill": lambda x, test, value: choose(nonzero(test), value, x),
    "gt": lambda a, b: flag(a.value > b.value),
    "ge": lambda a, b: flag(a.value >= b.value),
    "lt": lambda a, b: flag(b.value > a.value),
    "le": lambda a, b: flag(b.value >= a.value),
    "eq": lambda a, b: flag(a.value.equals(b.value)),
    "ne": lambda a, b: choose(a.value.equals(b.value), 0, 1),
    **dict.fromkeys(["logical_not", "bitwise_not"], lambda x: choose(nonzero(x), 0, 1)),
    **dict.fromkeys(["logical_and", "bitwise_and"], lambda a, b: choose(nonzero(a), b, 0)),
    **dict.fromkeys(["logical_or", "bitwise_or"], lambda a, b: choose(nonzero(a), 1, b)),
    **dict.fromkeys(["clone", "alias", "_to_copy"], lambda x: x),
    "detach": lambda x: Term(x.value),
    "zeros_like": lambda x: x.like(0),
    "ones_like": lambda x: x.like(1),
    "full_like": lambda x, value: value,
}
