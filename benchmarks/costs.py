"""How a report's costs hold up under load: python benchmarks/costs.py [BUSY_PROCESSES [REPEATS]]."""

import subprocess
import sys
from collections import defaultdict
from contextlib import ExitStack

import torch
from tabulate import tabulate

from poolbench.architectures.lenet import LeNet5
from poolbench.network.assembly import NetworkSpec, assemble
from poolbench.plugin.registry import Registry
from poolbench.recipe.sections import Pool
from poolbench.study.latency import time_networks
from poolbench.study.timing import Placed, relative_costs
from poolbench.training.cohort import WorkerContext

OPERATORS = ["max", "avg", "t-max-avg", "alpha", "softpool"]


def main(busy_processes: int = 4, repeats: int = 10) -> None:
    registry, context = Registry(), WorkerContext(torch.device("cpu"))
    operators = {name: registry.find("operator", name).model() for name in OPERATORS}
    specs = {name: NetworkSpec(LeNet5(), Pool(), each, (3, 32, 32), 10) for name, each in operators.items()}
    placed = {name: Placed(spec.operator, assemble(spec, 0).swaps) for name, spec in specs.items()}
    costs, latencies = defaultdict[str, list[float]](list), defaultdict[str, list[float]](list)
    with ExitStack() as stack:
        for _ in range(busy_processes):
            stack.callback(subprocess.Popen([sys.executable, "-c", "while True: bytes(2**23).count(1)"]).kill)
        for _ in range(repeats):
            for name, figure in relative_costs(placed, 16, context).items():
                costs[name] += [figure.value] * figure.is_steady
            for name, network in time_networks(specs, context).items():
                latencies[name] += [network.seconds.value * 1e3] if network.seconds else []
    rows = [[name, summary(costs[name]), summary(latencies[name])] for name in OPERATORS]
    print(tabulate(rows, ["operator", "cost (steady figures)", "latency, ms (steady figures)"], "github"))


def summary(values: list[float]) -> str:
    return f"{min(values):.2f} to {max(values):.2f} ({len(values)})" if values else "none"


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
