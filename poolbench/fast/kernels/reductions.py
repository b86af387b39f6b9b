"""torch's operations along one axis, on a list of terms, by ATen's names. Each returns a list for each result."""

import itertools
import math
from collections.abc import Callable
from typing import Any

from poolbench.fast.effects import Untraceable
from poolbench.fast.kernels.terms import Term, choose, exp, extreme, log, magnitude, power
from poolbench.fast.kernels.values import where

Line = list[Term]

MOST_SORTED = 25


def _total(line: Line) -> Term:
    return sum(line[1:], line[0])


def _ordered(line: Line, descending: bool, part: slice = slice(None)) -> list[Line]:
    """Values and their places. Neighbours swap only where out of order, so ties keep theirs; NaN counts as largest."""
    if len(line) > MOST_SORTED:
        raise Untraceable(f"it sorts more than {MOST_SORTED} values")
    values, places = list(line), [line[0].like(place) for place in range(len(line))]
    for settled in range(min(part.indices(len(line))[1], len(line))):
        for early, late in ((place - 1, place) for place in range(len(line) - 1, settled, -1)):
            high, low = (values[place].value for place in ((late, early) if descending else (early, late)))
            swap = where(high.equals(high), where(high > low, 1, 0), 1) > 0
            for row in (values, places):
                row[early], row[late] = choose(swap, row[late], row[early]), choose(swap, row[early], row[late])
    return [values[part], places[part]]


def _selected(line: Line, rank: int, descending: bool = False) -> list[Line]:
    """The value of one rank and its place, for the operations that give NaN if any value is NaN."""
    (value,), place = _ordered(line, descending, slice(rank, rank + 1))
    for term in line:
        value = choose(term.value.equals(term.value), value, Term(term.value))
    return [[value], place]


def _centred(line: Line) -> tuple[Term, Line]:
    peak = Term(extreme(line, largest=True).value)
    return peak, [term - peak for term in line]


def _softmax(line: Line, half_to_float: bool) -> list[Line]:
    weights = list(map(exp, _centred(line)[1]))
    scale = line[0].like(1) / _total(weights)
    return [[weight * scale for weight in weights]]


def _logsumexp(line: Line) -> Term:
    peak = extreme(line, largest=True).value
    shift = Term(where(peak.apply("abs") < math.inf, peak, 0))
    return log(_total([exp(term - shift) for term in line])) + shift


def _log_softmax(line: Line, half_to_float: bool) -> list[Line]:
    centred = _centred(line)[1]
    total = log(_total(list(map(exp, centred))))
    return [[term - total for term in centred]]


def _deviations(line: Line) -> Line:
    """From the mean. Taken relative to the first value, so that they are exactly 0 where all values are equal."""
    shifted = [x - Term(line[0].value) for x in line]
    mean = _total(shifted) / len(line)
    return [x - mean for x in shifted]


def _mean_square(deviations: Line, correction: float | None) -> Term:
    freedom = max(len(deviations) - (1 if correction is None else correction), 0)
    return _total([x * (x / freedom) for x in deviations])


def _standard_deviation(line: Line, correction: float | None) -> Term:
    """torch squares in double precision. Here the deviations are scaled, so that their squares stay in range."""
    deviations = _deviations(line)
    largest = extreme(list(map(magnitude, deviations)), largest=True).value
    scale = Term(where(largest > 0, largest, 1))
    return _root(_mean_square([x / scale for x in deviations], correction), 2) * scale


def _root(x: Term, degree: float) -> Term:
    """A root whose gradient is 0 at 0, as for torch's norms and deviations."""
    zero = x.value.equals(0)
    return choose(zero, 0, power(choose(zero, 1, x), x.like(1 / degree)))


def _norm(line: Line, ord: float) -> list[Line]:
    if not 1 <= ord < 64:
        raise Untraceable(f"it takes a norm of order {ord:g}")
    return [[_root(_total([power(magnitude(x), x.like(ord)) for x in line]), ord)]]


def _gather(line: Line, index: Line, sparse_grad: bool) -> list[Line]:
    picked = [line[0]] * len(index)
    for place, term in enumerate(line):
        picked = [choose(wanted.value.equals(place), term, held) for wanted, held in zip(index, picked, strict=True)]
    return [picked]


ALONG: dict[str, Callable[..., Any]] = {
    "sum": lambda line: [[_total(line)]],
    "mean": lambda line: [[_total(line) / len(line)]],
    "cumsum": lambda line: [list(itertools.accumulate(line))],
    "amax": lambda line: [[extreme(line, largest=True)]],
    "amin": lambda line: [[extreme(line, largest=False)]],
    "max": lambda line: _ordered(line, True, slice(1)),
    "argmax": lambda line: _ordered(line, True, slice(1))[1:],
    "min": lambda line: _selected(line, 0),
    "median": lambda line: _selected(line, (len(line) - 1) // 2),
    "kthvalue": lambda line, k: _ordered(line, False, slice(k - 1, k)),
    "topk": lambda line, k, largest, sorted: _ordered(line, largest, slice(k)),
    "sort": lambda line, descending, stable=True: _ordered(line, descending),
    "logsumexp": lambda line: [[_logsumexp(line)]],
    "var": lambda line, correction: [[_mean_square(_deviations(line), correction)]],
    "std": lambda line, correction: [[_standard_deviation(line, correction)]],
    **{"_softmax": _softmax, "_log_softmax": _log_softmax, "linalg_vector_norm": _norm, "gather": _gather},
}
