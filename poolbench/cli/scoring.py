"""The options by which a report can be judged afresh."""

import math
from typing import Annotated

from typer import BadParameter, Option

from poolbench.results.metrics import MetricName


def _usable(margin: float | None) -> float | None:
    if margin is not None and not 0 <= margin < math.inf:
        raise BadParameter("give a number that is not negative, such as 0.005 for half a point")
    return margin


Metric = Annotated[
    MetricName | None, Option(help="Rank and compare by this.", show_default="the recipe's", metavar="NAME")
]
Margin = Annotated[
    float | None,
    Option(
        help="Smaller differences do not matter; 0.005 is half a point.", show_default="the recipe's", callback=_usable
    ),
]
