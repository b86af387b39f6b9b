"""Operators alone, forward and backward, on one thread or a GPU. Usage: alone.py top-k|heads|operators cpu|cuda."""

import itertools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from formulas import Formulas
from tabulate import tabulate
from torch import Tensor

from poolbench import InputError, create_operator
from poolbench.operators import poolbench_operators
from poolbench.study.stopwatch import seconds_of
from poolbench.study.timing import both_ways

DEVICE = torch.device(sys.argv[2])
TUNED, HELD_OUT = ((64, 64, 32, 32), (24, 40, 45, 37)) if DEVICE.type == "cpu" else ((256, 64, 96, 96), None)
CASES: dict[str, tuple[Sequence[int], dict[str, Any]]] = {
    "2×2": ((32, 64, 32, 32), {"size": 2}),
    "3×3, stride 2": ((32, 64, 32, 32), {"size": 3, "stride": 2}),
    "global 8×8": ((64, 256, 8, 8), {"output_size": 1}),
}
HEADS = (64, 512, 7, 7), (16, 384, 14, 14), (16, 384, 16, 16)
UNLIKE = {"stochastic", "s3pool", "fractional-max", "spectral"}
"""Random, or unlike at the highest frequency. Every other formula must give what the operator gives."""


def fastest(runs: Sequence[Callable[[], object]]) -> list[float]:
    """Taking turns, so that all meet the same load."""
    rounds, deadline = list[list[float]](), time.perf_counter() + 0.3
    while len(rounds) < 5 or time.perf_counter() < deadline:
        rounds.append([seconds_of(run, DEVICE) for run in runs])
    return [min(times) for times in zip(*rounds, strict=True)]


def maps(shape: Sequence[int]) -> Tensor:
    x = torch.randn(*shape, device=DEVICE).tanh()
    return x.contiguous(memory_format=torch.channels_last).requires_grad_()


def top_k() -> Iterator[list[object]]:
    cases = [(TUNED, "avg-topk"), (TUNED, "t-max-avg"), *([(HELD_OUT, "t-max-avg")] if HELD_OUT else [])]
    for (shape, name), size in itertools.product(cases, (2, 3, 4)):
        x, ours, formulas = maps(shape), create_operator(name, size=size), Formulas(shape[1], size, size)
        plain = formulas.named(name)
        assert plain
        torch.testing.assert_close(ours(x), plain(x))
        torch.compiler.reset()
        rival = torch.compile(plain, dynamic=False) if x.is_cpu else plain
        copy = partial(torch.empty_like(x).copy_, x.detach())
        pools = ours, torch.compile(ours, dynamic=False), rival, formulas.max
        own, compiled, slow, peak, copying = fastest([*(both_ways(pool, x, []) for pool in pools), copy])
        # Both passes must at least move the map and the pooled map once each; a copy moves the map twice.
        share = (1 + 1 / size**2) * copying / own
        title = "×".join(map(str, shape)) + ", held out" * (shape == HELD_OUT)
        yield [name, title, size, own * 1e3, slow / own, slow / compiled, own / peak, f"{share:.0%}"]


def heads() -> Iterator[list[object]]:
    for name in ("max", "avg", "avg-topk", "t-max-avg", "median", "rank-weighted"):
        yield [name, *(cell for shape in HEADS for cell in compared(name, shape, {"output_size": 1}))]


def operators() -> Iterator[list[object]]:
    for name in (each.name for each in poolbench_operators() if each.name != "identity"):
        if any(cells := [cell for case in CASES.values() for cell in compared(name, *case)]):
            yield [name, *cells]


def compared(name: str, shape: Sequence[int], geometry: dict[str, Any]) -> Sequence[float | None]:
    """An operator's speed over its plain formula's, and its time over max pooling's."""
    x, size = maps(shape), geometry.get("size", shape[2])
    formulas = Formulas(shape[1], size, geometry.get("stride", size)).to(DEVICE)
    try:
        ours, plain = create_operator(name, channels=shape[1], **geometry).to(DEVICE), formulas.named(name)
    except InputError:
        plain = None
    if not plain or (name == "spp" and "size" in geometry):
        return None, None
    if name not in UNLIKE:
        torch.testing.assert_close(ours(x), plain(x), rtol=1e-3, atol=1e-4)
    pools: list[Any] = [(ours, ours.parameters()), (plain, formulas.parameters()), (formulas.max, [])]
    own, slow, peak = fastest([both_ways(pool, x, list(weights)) for pool, weights in pools])
    return slow / own, own / peak


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if sys.argv[1] == "top-k":
        rival = "compiled " * (DEVICE.type == "cpu") + "unfold + topk"
        rows, headers = (
            top_k(),
            ["operator", "map", "window", "ms", f"× faster than {rival}", "when compiled", "× max", "bandwidth"],
        )
    elif sys.argv[1] == "heads":
        rows, headers = (
            heads(),
            ["operator", *(f"{s[2]}×{s[3]}: {each}" for s in HEADS for each in ("faster", "× max"))],
        )
    else:
        rows, headers = operators(), ["operator", *(f"{c}: {each}" for c in CASES for each in ("faster", "× max"))]
    table = []
    for cells in rows:  # each is shown as it comes, in case the run is cut short
        print(tabulate([cells], tablefmt="plain", floatfmt=".1f"), file=sys.stderr, flush=True)
        table.append(cells)
    print(tabulate(table, headers, "github", floatfmt=".1f"), end="\n\n")
