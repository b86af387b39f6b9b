"""The built-in operators."""

from poolbench.operators.identity import Identity
from poolbench.operators.standard import Alpha, Avg, AvgTopK, Max, TMaxAvg
from poolbench.plugin import Operator, hookimpl


@hookimpl
def poolbench_operators() -> list[type[Operator]]:
    return [Max, Avg, AvgTopK, TMaxAvg, Alpha, Identity]
