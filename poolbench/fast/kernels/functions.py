"""exp, log and tanh from plain arithmetic, since a call into the C library would take one channel at a time."""

import math
from collections.abc import Sequence

from numpy.polynomial import Polynomial

from poolbench.fast.kernels.values import Value, where

_LN2_HEAD = 0.693359375
"""So few bits of ln 2 that its whole multiples are exact."""
_LN2_TAIL = -2.1219444005469057e-4
_SATURATED = 20
"""By here, the continued fraction for tanh has risen above 1, so that clamping it gives exactly 1."""


def _polynomial(terms: Sequence[float], x: Value) -> Value:
    total = x.listing.value(terms[-1])
    for term in reversed(terms[:-1]):
        total = total * x + term
    return total


def _within(x: Value, reach: float) -> Value:
    x = where(x > reach, reach, x)
    return where(x < -reach, -reach, x)


def _scaled(x: Value, power: Value) -> Value:
    """x·2^power, in two halves so that it can overflow and underflow."""
    power = where(power.equals(power), power, 0)
    half = (power * 0.5).apply("floor")
    return x * half.apply("two to the") * (power - half).apply("two to the")


def exp(x: Value) -> Value:
    x = _within(x, x.listing.format[2])
    power = (x * math.log2(math.e) + 0.5).apply("floor")
    rest = x - power * _LN2_HEAD - power * _LN2_TAIL
    return _scaled(_polynomial([1 / math.factorial(n) for n in range(14 if x.listing.is_double else 8)], rest), power)


def log(x: Value) -> Value:
    _, fraction, bias = x.listing.format
    tiny = x < 2.0 ** (1 - bias)
    normal = where(tiny, x * 2.0**fraction, x).apply("abs")
    power = (normal * math.sqrt(2)).apply("exponent")
    rest = _scaled(normal, 0 - power)
    ratio = (rest - 1) / (rest + 1)
    series = _polynomial([2 / odd for odd in range(1, 22 if x.listing.is_double else 10, 2)], ratio * ratio)
    y = ratio * series + where(tiny, power - fraction, power) * math.log(2)
    return where(x > 0, where(x < math.inf, y, x), where(x.equals(0), -math.inf, math.nan))


def _lambert(depth: int) -> list[list[float]]:
    """P and Q such that x·P(x²)/Q(x²) is Lambert's continued fraction for tanh x."""
    above, below = Polynomial([0]), Polynomial([1])
    for odd in range(2 * depth - 1, 0, -2):
        above, below = below, odd * below + Polynomial([0, 1]) * above
    return [(each.coef / below.coef[0]).tolist() for each in (above, below)]


_ABOVE, _BELOW = _lambert(15)


def tanh(x: Value) -> Value:
    near = _within(x, _SATURATED)
    fraction = near * _polynomial(_ABOVE, near * near) / _polynomial(_BELOW, near * near)
    if x.listing.is_double:  # the fraction is exact only near 0, which is where the other form loses its digits
        return where(x.apply("abs") < 1, fraction, 1 - 2 / (exp(x * 2) + 1))
    return _within(fraction, 1)


FUNCTIONS = {"exp": exp, "log": log, "tanh": tanh}
